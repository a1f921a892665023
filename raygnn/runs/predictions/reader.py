"""Read predictions: Parquet files with the user's ids, in the order of the input."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from raygnn.runs.predictions.destination import EMBEDDINGS, PREDICTION_FILE
from raygnn.spec.errors import InputError
from raygnn.storage.folders import Location
from raygnn.storage.locations import open_folder

if TYPE_CHECKING:
    import pandas

CLASSES_KEY, POSITIVE_KEY = b"raygnn.classes", b"raygnn.positive"


class PredictionFiles:
    """A folder of predictions in Parquet. `raygnn.jobs.saved.predictions` adds what needs Ray."""

    def __init__(self, path: Location) -> None:
        self.path = path

    @cached_property
    def classes(self) -> list[Any]:
        """The class that each entry of the `scores` column stands for."""
        classes: list[Any] = json.loads(next(self._files()).schema_arrow.metadata[CLASSES_KEY])
        return classes

    @cached_property
    def positive(self) -> Any:
        """The positive class, whose probability is the `score` column. None unless there are two classes."""
        return json.loads(next(self._files()).schema_arrow.metadata.get(POSITIVE_KEY, "null"))

    @cached_property
    def embeddings(self) -> dict[str, Self]:
        """The nodes' embeddings by node type, as the columns `id` and `embedding`, if a task on edges wrote them."""
        folder = open_folder(self.path) / EMBEDDINGS
        types = {
            name.partition("/")[0] for name in folder.sizes() if re.fullmatch(PREDICTION_FILE, f"{EMBEDDINGS}/{name}")
        }
        return {unquote(name): type(self)((folder / name).location) for name in sorted(types)}

    def to_arrow(self) -> pa.Table:
        return pa.concat_tables(file.read() for file in self._files())

    def to_pandas(self) -> "pandas.DataFrame":
        return self.to_arrow().to_pandas()

    def __len__(self) -> int:
        return sum(file.metadata.num_rows for file in self._files())

    def __repr__(self) -> str:
        return f"Predictions({str(self.path)!r})"

    def _row_groups(self) -> Iterator[pa.Table]:
        """Yield the rows in parts of a few megabytes. A file without rows gives an empty table, with its columns."""
        for file in self._files():
            yield from map(file.read_row_group, range(file.num_row_groups)) if file.num_row_groups else [file.read()]

    def _files(self) -> Iterator[pq.ParquetFile]:
        folder = open_folder(self.path)
        names = [name for name in folder.names() if re.fullmatch(PREDICTION_FILE, name)]
        if not names:
            raise InputError(f"{folder} has no Parquet files. Run the job again with --overwrite")
        for name in names:
            with folder.open(name) as file:
                yield pq.ParquetFile(file)
