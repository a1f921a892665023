"""Choose the `Source` that reads a job's graph."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.schema import EdgeName
from raygnn.sources.directions import WithDirections
from raygnn.sources.source import Source
from raygnn.spec.graph import Graph

if TYPE_CHECKING:
    from raygnn.sources.tables.files.saved_table import ReadDataset


def choose_source(
    graph: Graph,
    build_config: BuildConfig,
    data: Any = None,
    trained_edges: Collection[EdgeName] | None = None,
    read_dataset: "ReadDataset | None" = None,
) -> Source:
    """Return the `Source` for a job's `graph` section, or for `data`, a PyG object.

    Given the `trained_edges` of an earlier model, the graph gets that model's relations and reverse types.
    """
    had_relations = build_config.relation_columns or any(name.table for name in trained_edges or ())
    if trained_edges is not None and not graph.has_tables and not had_relations:
        graph = graph.model_copy(update={"ignore": [*graph.ignore, "edge_type"]})
    return WithDirections(_reader(graph, build_config, data, read_dataset), graph, trained_edges)


def _reader(graph: Graph, build_config: BuildConfig, data: Any, read_dataset: "ReadDataset | None") -> Source:
    """Return the reader for the input's format. Each is imported only when used, since importing PyG takes seconds."""
    if data is not None or graph.pyg is not None:
        from raygnn.sources.arrays import pyg

        return (
            pyg.from_data(data, graph, build_config)
            if graph.pyg is None
            else pyg.from_dataset(graph.pyg, graph, build_config)
        )
    if graph.arrays is not None:
        from raygnn.sources.arrays.files import ArrayFiles

        return ArrayFiles(graph.arrays, graph, build_config)
    if graph.ogb is not None:
        from raygnn.sources.arrays.ogb import OgbFolder

        return OgbFolder(graph.ogb, graph, build_config)
    if graph.synthetic is not None:
        from raygnn.sources.synthetic import SyntheticGraph

        return SyntheticGraph(graph.synthetic, build_config.task)
    if graph.database is not None:
        from raygnn.sources.database.source import DatabaseSource

        return DatabaseSource(graph, build_config, read_dataset)
    from raygnn.sources.tables.graph import Tables

    return Tables(graph, build_config, read_dataset)
