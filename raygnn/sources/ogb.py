"""`graph.ogb`: the folder of an OGB node data set with one type of node, as its download unpacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from raygnn.graph.chunks import GraphInput
from raygnn.sources.array_files import map_checked, unpack
from raygnn.sources.arrays import read_arrays
from raygnn.sources.source import require_file
from raygnn.spec.errors import InputError, listing
from raygnn.spec.graph import Graph
from raygnn.spec.units import MB
from raygnn.storage import fingerprints
from raygnn.storage.npy import NpyAppender

_TEXT = {"edge_index": "edge.csv.gz", "x": "node-feat.csv.gz", "y": "node-label.csv.gz"}
_BINARY = {"edge_index": "data.npz", "x": "data.npz", "y": "node-label.npz"}
_MEMBERS = {"edge_index": "edge_index", "x": "node_feat", "y": "node_label"}
_DTYPES = {"x": "float32", "y": "float64"}


class OgbFolder:
    def __init__(self, path: Path, graph: Graph) -> None:
        self._path, self._graph = path, graph
        if not (path / "raw").is_dir():
            raise InputError(f"graph.ogb: there is no folder {path / 'raw'}. Give the one that holds raw/ and split/")
        names = _BINARY if (path / "raw/data.npz").exists() else _TEXT
        files = {array: path / "raw" / name for array, name in names.items() if graph.reads_labels or array != "y"}
        if graph.split is None and graph.reads_labels:
            splits = sorted(each.parent for each in path.glob("split/*/train.csv.gz"))
            if len(splits) != 1:
                found = listing(each.name for each in splits)
                raise InputError(
                    f"graph.ogb: {path / 'split'} must hold one split, and has: {found}. "
                    "Keep one, or give fractions in graph.split"
                )
            files |= {f"{name}_idx": splits[0] / f"{name}.csv.gz" for name in ("train", "valid", "test")}
        self._files = {array: require_file(file, "graph.ogb") for array, file in files.items()}

    def fingerprint(self) -> Any:
        return {array: fingerprints.of_file(file) for array, file in self._files.items()}

    @contextmanager
    def open(self, scratch: Path) -> Iterator[GraphInput]:
        openers = {}
        for array, file in self._files.items():
            if file.suffix == ".npz":
                unpack(file, {_MEMBERS[array]: array}, scratch)
            else:
                _convert(file, scratch / f"{array}.npy", _DTYPES.get(array, "int64"), by_column=array == "edge_index")
            if (scratch / f"{array}.npy").exists():
                openers[array] = partial(map_checked, scratch / f"{array}.npy", file)
        graph = read_arrays(openers, str(self._path), self._graph)
        if not self._graph.undirected:
            note = (
                "The edges count in one direction. For ogbn-products, set graph.undirected, as OGB's own loader does."
            )
            graph = replace(graph, notes=[*graph.notes, note])
        yield graph


def _convert(file: Path, target: Path, dtype: str, *, by_column: bool) -> None:
    """Two rows of two edges would be taken for two columns, so a list that short is saved `by_column`."""
    layout = pyarrow.csv.ReadOptions(autogenerate_column_names=True, block_size=8 * MB)
    try:
        with pyarrow.csv.open_csv(file, layout) as reader:
            types = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(reader.schema.names, dtype))
        with pyarrow.csv.open_csv(file, layout, convert_options=types) as reader:
            saved = NpyAppender(target, dtype, (len(reader.schema),))
            for batch in reader:
                if dtype == "int64" and any(column.null_count for column in batch.columns):
                    raise pa.ArrowInvalid("a node's number is missing")
                saved.append(np.column_stack([column.to_numpy(zero_copy_only=False) for column in batch.columns]))
    except (pa.ArrowInvalid, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise InputError(f"{file} is not gzipped rows of numbers: {error}. Download the data set again") from None
    if by_column and saved.rows == 2:
        np.save(target, np.load(target).T)
