"""What every source offers, and the choice of one from the spec."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from raygnn.graph.chunks import GraphInput
from raygnn.graph.purpose import Purpose
from raygnn.graph.schema import EdgeName
from raygnn.sources.directions import WithDirections
from raygnn.spec.errors import InputError, suggest
from raygnn.spec.graph import Graph

if TYPE_CHECKING:
    from raygnn.sources.tables.staging import Stager


class Source(Protocol):
    def fingerprint(self) -> Any:
        """Return values that change whenever the graph does, but not when its files are only moved.

        They are plain values and `InputFile`s. Runs record their hash, so for one input they must never change.
        """

    def open(self, scratch: Path) -> AbstractContextManager[GraphInput]:
        """`scratch` is a folder for temporary files, which outlives the block."""


def choose_source(
    graph: Graph,
    purpose: Purpose,
    data: Any = None,
    stager: "Stager | None" = None,
    trained_edges: Collection[EdgeName] | None = None,
) -> Source:
    """With the `trained_edges` of an earlier model, the graph gets that model's relations and reverse types."""
    if trained_edges is not None and not graph.edge_tables and not any(name.table for name in trained_edges):
        graph = graph.model_copy(update={"ignore": [*graph.ignore, "edge_type"]})
    return WithDirections(_reader(graph, purpose, data, stager), graph, trained_edges)


def _reader(graph: Graph, purpose: Purpose, data: Any, stager: "Stager | None") -> Source:
    """Each source is imported only when it is used: PyG alone takes seconds."""
    if data is not None or graph.pyg is not None:
        from raygnn.sources import pyg

        return pyg.from_data(data, graph, purpose) if graph.pyg is None else pyg.from_dataset(graph.pyg, graph, purpose)
    if graph.arrays is not None:
        from raygnn.sources.array_files import ArrayFiles

        return ArrayFiles(graph.arrays, graph, purpose)
    if graph.ogb is not None:
        from raygnn.sources.ogb import OgbFolder

        return OgbFolder(graph.ogb, graph, purpose)
    if graph.synthetic is not None:
        from raygnn.sources.synthetic import SyntheticGraph

        return SyntheticGraph(graph.synthetic, purpose.task)
    from raygnn.sources.tables.graph import Tables

    return Tables(graph, purpose, stager)


def require_file(path: Path, key: str) -> Path:
    if path.is_dir():
        raise InputError(f"{key}: {path} is a folder. Give one file")
    try:
        path.open("rb").close()
    except FileNotFoundError:
        beside = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = suggest(path.name, sorted(beside)) if beside else "Paths are relative to the job file."
        raise InputError(f"{key}: there is no file {path}. {hint}") from None
    except OSError as error:
        raise InputError(f"{key}: cannot read {path}: {error.strerror}") from None
    return path
