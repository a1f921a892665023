"""Give all of a graph's times one encoding, so that they can be compared."""

from dataclasses import replace
from functools import partial

import numpy as np

from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.format.chunks import EdgeChunk, GraphInput, Times
from raygnn.graph.format.schema import TimeKind
from raygnn.graph.format.times import AS_BITS, are_dates, convert
from raygnn.spec.errors import InputError


def with_one_kind(graph: GraphInput) -> GraphInput:
    """Convert all of a graph's times to one comparable encoding. Raise if it mixes dates and numbers."""
    kinds = {f"the edges {each.name.relation}": each.columns.time for each in graph.edges if each.columns.time}
    kinds |= {f"the type {each.name}": each.time.kind for each in graph.nodes if each.time}
    kinds |= {graph.labels.origin: graph.labels.time.kind} if graph.labels.time else {}
    dates, numbers = ([name for name, kind in kinds.items() if are_dates(kind) == each] for each in (True, False))
    if dates and numbers:
        raise InputError(
            f"The times of {dates[0]} are dates, and those of {numbers[0]} are numbers. Give all in one form, or "
            "list a column that is not to be a time under graph.ignore"
        )
    if (finest := next((kind for kind in kinds.values() if kind in AS_BITS), None)) is None:
        return graph

    def converted(times: Times | None) -> Times | None:
        if times is None:
            return None
        values = StoredArray.of(times.values).map(partial(convert, kind=times.kind, wanted=finest), np.float64)
        return Times(values, finest)

    return replace(
        graph,
        nodes=[replace(each, time=converted(each.time)) for each in graph.nodes],
        edges=[
            each.mapped(
                partial(_converted_edges, each.columns.time, finest),
                columns=replace(each.columns, time=each.columns.time and finest),
            )
            for each in graph.edges
        ],
        labels=replace(graph.labels, time=converted(graph.labels.time)),
    )


def _converted_edges(kind: TimeKind | None, wanted: TimeKind, chunk: EdgeChunk) -> EdgeChunk:
    return replace(chunk, time=convert(chunk.time, kind, wanted)) if kind and chunk.time is not None else chunk
