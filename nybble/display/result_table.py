"""What the results of `compare` and `sensitivity` have in common."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from nybble.display.tables import printable, write_csv
from nybble_model.errors import check_path
from nybble_model.storage.file_errors import writing
from nybble_model.textfiles import write_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RowT = TypeVar("RowT", bound=Mapping[str, Any])


class ResultTable(Sequence[RowT], Generic[RowT]):
    """A sequence of rows, each a dict, so `pandas.DataFrame(table)` takes it as it is."""

    def __init__(self, rows: list[RowT], conditions: Mapping[str, Any]) -> None:
        """`conditions` is what all the rows have in common, such as the "model"."""
        self.rows = rows
        self.conditions = conditions

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> RowT: ...

    @overload
    def __getitem__(self, index: slice) -> list[RowT]: ...

    def __getitem__(self, index: int | slice) -> RowT | list[RowT]:
        return self.rows[index]

    def to_dict(self) -> dict[str, Any]:
        """The conditions, and the rows under "rows"."""
        return {**self.conditions, "rows": self.rows}

    def to_json(self, path: str | Path) -> None:
        """Write `to_dict` as JSON."""
        path = _as_path(path)
        with writing(path):
            write_json(path, self.to_dict())

    def to_csv(self, path: str | Path) -> None:
        """Write the rows, with their keys as the header."""
        write_csv(_as_path(path), self.rows)

    def plot(self, path: str | Path | None = None) -> "Figure":
        """The table as a matplotlib figure. With `path`, it is saved in the format of its suffix."""
        from nybble.display.figures import save_figure  # imports matplotlib

        model = Path(self.conditions["model"]).resolve().name  # the folder may have been given as "."
        figure = self._draw(printable(model))
        if path is not None:
            save_figure(figure, _as_path(path))
        return figure

    @abstractmethod
    def _draw(self, model: str) -> "Figure":
        """The figure, with the model's short name in its title."""


def _as_path(path: str | Path) -> Path:
    return Path(check_path("path", path)).expanduser()
