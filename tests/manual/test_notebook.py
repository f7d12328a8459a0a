"""The example notebook runs from top to bottom in a real kernel."""

import os
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[2] / "examples/quantize.ipynb"


def test_the_notebook_goes_from_the_hub_to_a_chat(hub, tmp_path):
    notebook = nbformat.reads(NOTEBOOK.read_text().replace("REPO = None", "REPO = 'me/smol'"), as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    client = NotebookClient(notebook, resources={"metadata": {"path": tmp_path}})
    client.execute(env=os.environ | hub.environment(tmp_path / "home"))

    def shown(call):
        (cell,) = (cell for cell in notebook.cells if cell.cell_type == "code" and call in cell.source)
        return cell.outputs[-1]

    assert "down_proj" in shown("nybble.sensitivity(").data["text/html"]
    assert "hqq" in shown("nybble.compare(").data["text/html"]
    assert "nybble.json" in hub.repos["me/smol"].files
    assert (tmp_path / "nybble-example/smol-awq/config.json").is_file()
    assert shown("llm.chat(").text
