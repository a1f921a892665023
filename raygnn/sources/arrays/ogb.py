"""`graph.ogb`: the folder of an OGB node data set, as its download unpacks."""

import csv
import gzip
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.chunks import GraphInput
from raygnn.graph.format.schema import EdgeName
from raygnn.sources.arrays.files import map_checked, unpack
from raygnn.sources.arrays.graph import TypedArrays, read_arrays
from raygnn.sources.arrays.labels import Arrays
from raygnn.sources.arrays.names import is_read
from raygnn.sources.limits import MOST_COLUMNS
from raygnn.sources.source import require_file
from raygnn.spec.errors import InputError, excerpt, listing
from raygnn.spec.graph import EDGE_TYPE, NODE_TYPE, Graph
from raygnn.spec.units import MB
from raygnn.storage import fingerprints
from raygnn.storage.npy import NpyAppender

_TEXT = {"edge_index": "edge", "edge_attr": "edge-feat", "x": "node-feat", "y": "node-label", "time": "node_year"}
_BINARY = {"edge_index": "data", "edge_attr": "data", "x": "data", "y": "node-label", "time": "data"}
_MEMBERS = {
    "edge_index": "edge_index",
    "edge_attr": "edge_feat",
    "x": "node_feat",
    "y": "node_label",
    "time": "node_year",
}
_DTYPES = {"x": "float32", "edge_attr": "float32", "y": "float64"}
_STORED_ONE_WAY = {
    "ogbn-products": "split/sales_ranking",
    "ogbn-proteins": "split/species",
    "ogbl-ppa": "split/throughput",
    "ogbl-collab": "raw/edge_year.csv.gz",
}
"""The data sets whose inverse edges OGB's reader adds, each with a path that only its folder has."""
_LONGEST_ROW, _LONGEST_LIST = 8 * MB, MB
_Files = dict[str, Path]


class OgbFolder:
    """The `Source` for `graph.ogb`. It converts OGB's raw files to `.npy` files, and reads those as arrays."""

    def __init__(self, path: Path, graph: Graph, build_config: BuildConfig) -> None:
        self._path, self._raw, self._graph, self._build_config = path, path / "raw", graph, build_config
        if not self._raw.is_dir():
            raise InputError(f"graph.ogb: there is no folder {self._raw}. Give the one that holds raw/ and split/")
        self._counts: dict[str, int] = {}
        self._is_typed = (self._raw / "triplet-type-list.csv.gz").exists()
        self._nodes, self._edges = self._typed_files() if self._is_typed else self._plain_files()
        self._nodes = {name: self._wanted(files) for name, files in self._nodes.items()}
        self._edges = {name: self._wanted(files) for name, files in self._edges.items()}
        self._inverse_of = None if self._is_typed or graph.undirected is not None else self._undirected_data_set()
        if (
            build_config.task.holds_out_edges
            and build_config.learns
            and build_config.split is None
            and any(path.glob("split/*/*.pt"))
        ):
            raise InputError(
                f"graph.ogb: the split in {path / 'split'} is pickled, and so is never loaded. Give its links as a "
                "table with a split column, or give fractions in graph.split to hold out some of the training links"
            )
        for files in (*self._nodes.values(), *self._edges.values()):
            for file in files.values():
                require_file(file, "graph.ogb")

    @property
    def has_relations(self) -> bool:
        return False

    def fingerprint(self) -> Any:
        types = [*self._nodes.items(), *self._edges.items()]
        files = [[str(key), {name: fingerprints.of_file(file) for name, file in each.items()}] for key, each in types]
        return [files, self._counts, *["inverse edges"] * bool(self._inverse_of)]

    @contextmanager
    def open(self, steps: Steps) -> Iterator[GraphInput]:
        nodes = {name: _opened(files, steps.scratch) for name, files in self._nodes.items()}
        edges = {name: _opened(files, steps.scratch) for name, files in self._edges.items()}
        arrays = TypedArrays(nodes, edges, self._counts)
        graph = read_arrays(arrays, str(self._path), self._graph, self._build_config)
        if self._inverse_of:
            graph.notes.append(
                f"Added each edge's inverse, as OGB's reader does for {self._inverse_of}. "
                "graph.undirected: false leaves them out."
            )
            graph = replace(graph, edges=[replace(each, undirected=True, repeats="keep") for each in graph.edges])
        yield graph

    def _undirected_data_set(self) -> str | None:
        own = self._path.name.lower().replace("_", "-")
        return next(
            (name for name, mark in _STORED_ONE_WAY.items() if name == own or (self._path / mark).exists()), None
        )

    def _wanted(self, files: _Files) -> _Files:
        """Return the files to read.

        Years are read as times only for a split by time, since OGB's own protocol lets every node see the whole graph.
        """
        split = self._build_config.split
        by_time = split is not None and (split.by == "time" or split.starts is not None)
        return {
            name: file for name, file in files.items() if is_read(name, self._graph) and (by_time or name != "time")
        }

    def _plain_files(self) -> tuple[dict[str, _Files], dict[EdgeName, _Files]]:
        names, ending = (_BINARY, ".npz") if (self._raw / "data.npz").exists() else (_TEXT, ".csv.gz")
        files = {array: self._raw / f"{name}{ending}" for array, name in names.items()}
        if (count := self._raw / "num-node-list.csv.gz").exists():
            self._counts = {NODE_TYPE: _whole_number(_rows(count)[0][0], count)}
        nodes = _present({"x": files["x"], "time": files["time"]}) | self._labels(files["y"], "")
        edges = {"edge_index": files["edge_index"]} | _present({"edge_attr": files["edge_attr"]})
        return {NODE_TYPE: nodes}, {EdgeName(NODE_TYPE, EDGE_TYPE, NODE_TYPE): edges}

    def _typed_files(self) -> tuple[dict[str, _Files], dict[EdgeName, _Files]]:
        counts, triples = self._raw / "num-node-dict.csv.gz", self._raw / "triplet-type-list.csv.gz"
        names, numbers, *_ = *_rows(counts), []
        if len(names) != len(numbers) or any(len(row) != 3 or {row[0], row[2]} - {*names} for row in _rows(triples)):
            raise InputError(f"{triples} and {counts.name} do not agree. Download the data set again")
        self._counts = {name: _whole_number(number, counts) for name, number in zip(names, numbers, strict=True)}
        nodes, edges = {}, {}
        for name in names:
            labels = self._raw / "node-label" / name / "node-label.csv.gz"
            folder = self._raw / "node-feat" / name
            nodes[name] = _present({"x": folder / "node-feat.csv.gz", "time": folder / "node_year.csv.gz"})
            nodes[name] |= self._labels(labels, f"{name}/") if labels.exists() else {}
        for triple in _rows(triples):
            folder = self._raw / "relations" / "___".join(triple)
            features = _present({"edge_attr": folder / "edge-feat.csv.gz"})
            edges[EdgeName(*triple)] = {"edge_index": folder / "edge.csv.gz"} | features
        return nodes, edges

    def _labels(self, file: Path, inside_split: str) -> _Files:
        if not self._build_config.learns or self._build_config.task.on_edges:
            return {}
        if self._build_config.split is not None:
            return {"y": file}
        splits = sorted(each.parent for each in self._path.glob(f"split/*/{inside_split}train.csv.gz"))
        if len(splits) != 1:
            found = listing(each.relative_to(self._path / "split") for each in splits)
            raise InputError(
                f"graph.ogb: {self._path / 'split'} must hold one split, and has: {found}. "
                "Keep one, or give fractions in graph.split"
            )
        return {"y": file} | {f"{name}_idx": splits[0] / f"{name}.csv.gz" for name in ("train", "valid", "test")}


def _present(files: _Files) -> _Files:
    return {array: file for array, file in files.items() if file.exists()}


def _rows(file: Path) -> list[list[str]]:
    require_file(file, "graph.ogb")
    with suppress(OSError, EOFError, UnicodeError, zlib.error, csv.Error), gzip.open(file, "rt") as opened:
        if len(text := opened.read(_LONGEST_LIST + 1)) > _LONGEST_LIST:
            raise InputError(
                f"{file} unpacks to more than the limit of {_LONGEST_LIST // MB}MB. Download the data set again"
            )
        if rows := list(filter(None, csv.reader(text.split("\n")))):
            return rows
    raise InputError(f"{file} is not gzipped rows of text. Download the data set again")


def _whole_number(text: str, file: Path) -> int:
    if not re.fullmatch(r"\d{1,40}", text.strip()):
        raise InputError(f"{file} has {text[:40]!r} for a number of nodes. Download the data set again")
    return int(text)


def _opened(files: _Files, scratch: Path) -> Arrays:
    folder, openers = Path(tempfile.mkdtemp(dir=scratch)), {}
    for array, file in files.items():
        if file.suffix == ".npz":
            unpack(file, {_MEMBERS[array]: array}, folder)
        else:
            _convert(file, folder / f"{array}.npy", _DTYPES.get(array, "int64"), by_column=array == "edge_index")
        if (folder / f"{array}.npy").exists():
            openers[array] = partial(map_checked, folder / f"{array}.npy", file)
    return openers


def _check_width(file: Path) -> None:
    with pa.input_stream(file) as stream:
        first_row = re.split(rb"[\r\n]", stream.read(_LONGEST_ROW), maxsplit=1)[0]
    if (columns := first_row.count(b",") + 1) > MOST_COLUMNS:
        raise InputError(
            f"{file} has {columns:,} columns, and the limit is {MOST_COLUMNS:,}. Give the graph as graph.arrays"
        )


def _convert(file: Path, target: Path, dtype: str, *, by_column: bool) -> None:
    """Convert a gzipped CSV file of numbers to a `.npy` file.

    `by_column` marks an edge list. One of exactly two edges is saved transposed, since its shape of [2, 2] would be
    read as [2, edges].
    """
    layout = pyarrow.csv.ReadOptions(autogenerate_column_names=True, block_size=_LONGEST_ROW)
    try:
        _check_width(file)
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
        raise InputError(
            f"{file} is not gzipped rows of numbers, of {_LONGEST_ROW // MB}MB at most: {excerpt(error, 200)}. "
            "Download the data set again"
        ) from None
    if by_column and saved.rows == 2:
        np.save(target, np.load(target).T)
