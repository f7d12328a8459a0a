"""Draws docs/quality.svg from the table of the 1.7B model in docs/performance.md.

python benchmarks/quality_chart.py
"""

from pathlib import Path

from charts import drawing

DOCS = Path(__file__).resolve().parent.parent / "docs"
HEADER = "| Made by | Calibration | MB | KL, prose | KL, code |"


def read_table() -> list[list[str]]:
    """The cells of each row, without their Markdown."""
    text = (DOCS / "performance.md").read_text(encoding="utf-8")
    table = text[text.index(HEADER) :].split("\n\n")[0]
    rows = table.replace("`", "").replace("*", "").splitlines()[2:]
    return [[cell.strip() for cell in row.strip("|").split("|")] for row in rows]


def main() -> None:
    rows = read_table()[::-1]  # bars are drawn from the bottom up
    labels = [f"{name}, {'no text' if text == 'none' else 'calibrated'}" for name, text, *_ in rows]
    colors = ["tab:blue" if name.startswith("nybble") else "darkgray" for name, *_ in rows]
    with drawing(DOCS / "quality.svg", size=(9, 3.2), columns=2) as panels:
        for axes, title, column in zip(panels, ("Prose", "Code"), (3, 4), strict=True):
            bars = axes.barh(labels, [float(row[column]) for row in rows], color=colors)
            axes.bar_label(bars, fmt="%.3f", padding=3)
            axes.margins(x=0.15)
            axes.set(title=title, xlabel="KL divergence (less is better)")


if __name__ == "__main__":
    main()
