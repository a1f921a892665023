"""Adapt a new graph to a trained model, so that it has the model's types, feature columns and classes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import csr_array

from raygnn.graph.build.targets.withholding import is_cut_from
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import spans, task
from raygnn.graph.format import chunks
from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.chunks import EdgeChunk, EdgeSet, GraphInput, Labels, NodeSet
from raygnn.graph.format.manifest import Targets
from raygnn.graph.format.schema import EdgeColumns, FeatureGroup, TimeKind
from raygnn.graph.format.times import are_dates
from raygnn.sources.readers import choose_source
from raygnn.sources.trained import TRAINED_SCHEMA, TrainedGraph, by_name, check_columns, check_types
from raygnn.spec.errors import InputError, listing
from raygnn.spec.graph import NODE_TYPE, Graph
from raygnn.spec.tables import NodeTable

if TYPE_CHECKING:
    from raygnn.sources.tables.files.saved_table import ReadDataset


class ConformingSource:
    """A `Source` that reads a graph and rearranges it to match `trained`, or raises if it cannot match."""

    def __init__(
        self,
        graph: Graph,
        build_config: BuildConfig,
        data: Any,
        trained: TrainedGraph,
        read_dataset: "ReadDataset | None" = None,
    ) -> None:
        if graph.nodes is not None:
            graph = graph.model_copy(update={"nodes": _as_wide(graph.nodes, trained.features.get(NODE_TYPE, []))})
        elif graph.node_types:
            tables = {name: _as_wide(each, trained.features.get(name, [])) for name, each in graph.node_types.items()}
            graph = graph.model_copy(update={"node_types": tables})
        trained.check_layout(graph.relations)
        self._node_type = list(trained.features)[trained.targets.node_type]
        task = build_config.task.model_copy(
            update={"target": build_config.task.target if build_config.task.on_edges else self._node_type}
        )
        by_table = {name.table or name.relation: columns.features for name, columns in trained.edges}
        build_config = replace(
            build_config,
            task=task,
            node_features=trained.features,
            edge_features=by_table,
            timed=bool(trained.targets.time),
            relation_columns=frozenset(name.relation for name, columns in trained.edges if columns.relations),
        )
        self._source = choose_source(graph, build_config, data, [name for name, _ in trained.edges], read_dataset)
        self._trained, self._learns, self._is_static = trained, build_config.learns, graph.static

    @property
    def has_relations(self) -> bool:
        return False  # The model decides how they are stored.

    def fingerprint(self) -> Any:
        return [self._source.fingerprint(), TRAINED_SCHEMA.dump(self._trained)]

    @contextmanager
    def open(self, steps: Steps) -> Iterator[GraphInput]:
        with self._source.open(steps) as graph:
            trained, notes, given = self._trained, list(graph.notes), {each.name: each for each in graph.nodes}
            check_types("node", list(given), list(trained.features), ordered=False)
            nodes = [_conformed_nodes(given[name], groups, notes) for name, groups in trained.features.items()]
            labels = conformed_labels(steps, graph.labels, trained.targets, learns=self._learns)
            labels = replace(labels, node_type=self._node_type)
            is_forecast = trained.is_timed and trained.targets.has_label_times and not self._learns
            if is_forecast and labels.node is None and (labels.time is not None or not self._is_static):
                labels = replace(labels, time=None, as_of_last_edge=True)
                notes.append("No task.labels gives the seeds times, so each is predicted as of the graph's last edge.")
            if (seeds := trained.targets.edges) is not None:
                predicted = dict.fromkeys(trained.target_relations)
                if others := [name for name in graph.labels.edges if name not in predicted]:
                    raise InputError(
                        f"training.init_from: that model predicts {listing(predicted, 5)}, and not "
                        f"{listing(others, 5)}. Leave those edges out, or train from the start"
                    )
                own = trained.edges[seeds.types[0]][1].features
                withhold = {group.name: group not in seeds.features for group in own}
                hidden = [name for name, is_hidden in withhold.items() if is_hidden]
                labels = replace(labels, edges=list(predicted), columns=hidden, withhold=withhold)
            yield GraphInput(nodes, self._edges(steps, graph.edges, labels, notes), labels, notes, graph.conventions)

    def _edges(self, steps: Steps, edge_sets: list[EdgeSet], labels: Labels, notes: list[str]) -> list[EdgeSet]:
        """Return the edge sets in the model's order.

        The relations in one table may differ between graphs. A new one is dropped, and a missing one gets no edges.
        """
        given, known, result = {each.name: each for each in edge_sets}, dict(self._trained.edges), []
        tables = {name.table for name in given} & {name.table for name in known} - {""}
        new, missing = [name for name in given if name not in known], [name for name in known if name not in given]
        if any(name.table not in tables for name in (*new, *missing)):
            check_types("edge", list(map(str, given)), list(map(str, known)), ordered=False)
        for table in sorted({name.table for name in new} - {name.table for name in given if name in known}):
            raise _none_known(*([name.relation for name in names if name.table == table] for names in (new, known)))
        if new:
            notes.append(f"Not used, since the model has not seen them: the edges of {listing(new, 5)}.")
        for name, columns in known.items():
            if name in given:
                _check_times(steps, given[name], columns.time, labels)
                edges = _with_relations(_without_other_columns(given[name], columns, notes), columns.relations, notes)
                result.append(_conformed_edges(edges, columns.features, notes))
            else:
                result.append(EdgeSet(name, [], columns=columns))
        return result


def _none_known(found: list[str], wanted: list[str]) -> InputError:
    return InputError(
        f"graph: the model knows none of the relations {listing(found, 5)}. Write them as it was trained on them: "
        f"{listing(wanted, 5)}"
    )


def _with_relations(edges: EdgeSet, trained: list[str], notes: list[str]) -> EdgeSet:
    """Number the values of a relation column as the model does, and drop the edges of those that it has not seen."""
    if (given := edges.columns.relations) == trained:
        return edges
    if not given:
        raise InputError(f"graph: the edges {edges.name} have no relation, and the model was trained with one. Name it")
    index = {name: at for at, name in enumerate(trained)}
    values = np.array([index.get(name, -1) for name in given], np.int16)
    if (values < 0).all():
        raise _none_known(given, trained)
    if new := [name for name, value in zip(edges.relation_names, values, strict=True) if value < 0]:
        notes.append(f"Not used, since the model has not seen them: the edges of {listing(new, 5)}.")
    return edges.mapped(partial(_renumbered, values), columns=replace(edges.columns, relations=trained))


def _renumbered(values: np.ndarray, chunk: EdgeChunk) -> EdgeChunk:
    chunk = chunks.of_relations(values >= 0, chunk)
    return replace(chunk, relation=values[chunk.relation])


def _check_times(steps: Steps, edges: EdgeSet, trained: TimeKind | None, labels: Labels) -> None:
    """Refuse edge times that the model cannot use, or that are dates where it had numbers, or the reverse."""
    if edges.columns.time and labels.time is not None and not trained:
        raise InputError(
            f"graph: {labels.origin} and the edges {edges.name} have times, and the model was trained on edges without "
            "them. Leave the labels' times out, or train from the start"
        )
    differ = trained and edges.columns.time and are_dates(edges.columns.time) != are_dates(trained)
    if differ and any(steps.map("counting the edges", [block.task(0, _has_edges) for block in edges.blocks])):
        form = "dates" if are_dates(trained) else "numbers"
        raise InputError(f"graph: the model's times of the edges {edges.name} are {form}. Give them as such")


def _has_edges(edge_chunks: Iterable[EdgeChunk]) -> bool:
    return any(len(chunk.source) for chunk in edge_chunks)


def _without_other_columns(edges: EdgeSet, trained: EdgeColumns, notes: list[str]) -> EdgeSet:
    """Drop a weight or a time that the model's edges did not have."""
    dropped: dict[str, Any] = {
        key: None for key in ("weight", "time") if getattr(edges.columns, key) and not getattr(trained, key)
    }
    if not dropped:
        return edges
    note = f"Not used, since the model was trained without: the edges' {' and '.join(dropped)}."
    notes += [note] * (note not in notes)
    time, weight = trained.time and edges.columns.time, trained.weight and edges.columns.weight
    return edges.mapped(partial(replace, **dropped), columns=replace(edges.columns, time=time, weight=weight))


def conformed_labels(steps: Steps, labels: Labels, trained: Targets, *, learns: bool) -> Labels:
    """Return the labels with a model's classes and scales. A job that only predicts gets no `y`."""
    y = _conformed_y(steps, labels, trained) if learns else None
    return replace(labels, classes=trained.classes, y=y, scaled_as=trained if trained.has_numeric_labels else None)


def _conformed_y(steps: Steps, labels: Labels, trained: Targets) -> StoredArray | None:
    """Return the labels as indices of the model's classes.

    A class that no longer occurs keeps its output. A new class has no output, and is refused.
    """
    if labels.y is None:
        return None
    y = StoredArray.of(labels.y)
    case_counts = any(
        len({str(name).lower() for name in each}) < len(each) for each in (labels.classes, trained.classes)
    )

    def key(name: Any) -> str:
        return str(name) if case_counts else str(name).lower()

    known = {key(name): at for at, name in enumerate(trained.classes)}
    occurring = _occurring(steps, y) if y.ndim == 1 else range(len(labels.classes))
    new = [labels.classes[at] for at in occurring if key(labels.classes[at]) not in known]
    is_other = (y.ndim == 1) != (trained.kind == "class") or (trained.has_numeric_labels and y.shape[1] != len(known))
    if is_other or (new and not trained.has_numeric_labels):
        raise InputError(
            f"training.init_from: {labels.origin} has the labels {listing(new or labels.classes, 5)}, and that model "
            f"predicts {listing(trained.classes, 10)}. List new ones under unlabelled, or train from the start"
        )
    places = np.array([*(known.get(key(name), -1) for name in labels.classes), -1], np.int32)
    if y.ndim == 1 or new:
        return y.map(places.__getitem__, np.int32) if y.ndim == 1 else y
    return y.map(partial(_moved, places[:-1], len(known), len(labels.columns) > 1), y.dtype, [len(known)])


def _occurring(steps: Steps, y: StoredArray) -> list[int]:
    """Return the classes that some row has."""
    tasks = [
        task(16 * (stop - start), _classes, y.view(start, stop))
        for start, stop in spans(len(y), chunks.nodes_per_task())
    ]
    return sorted({each for found in steps.map("checking the labels", tasks) for each in found})


def _classes(y: StoredArray) -> list[int]:
    return [each for each in np.unique(y.read()).tolist() if each >= 0]


def _moved(places: np.ndarray, width: int, has_columns: bool, y: np.ndarray) -> np.ndarray:
    """Put each column of `y` in its place. If each label has a column of its own, a missing one is unknown, not 0."""
    is_unknown = (y == -1).all(axis=1, keepdims=True) | has_columns
    result = np.repeat(np.where(is_unknown, -1, 0), width, axis=1).astype(y.dtype)
    result[:, places] = y
    return result


def _as_wide(table: NodeTable, trained: list[FeatureGroup]) -> NodeTable:
    """Give each JSON file of feature indices the width that it had in training, whichever indices occur in it now."""
    widths = (group.width for (name, _), group in by_name(trained).items() if name == ".json")
    items = [(item, next(widths, None) if item.path and item.is_json else None) for item in table.features]
    return table.model_copy(
        update={"features": [item.model_copy(update={"width": item.width or w}) for item, w in items]}
    )


def _places(groups: list[FeatureGroup], trained: list[FeatureGroup], notes: list[str]) -> tuple[list[int], csr_array]:
    """Return each feature column's index among the model's, or -1, and the sparse matrix that moves it there."""
    check_columns(groups, trained)
    want, places = by_name(trained), list[int]()
    starts = dict(zip(want, np.cumsum([0, *(group.width for group in trained)]).tolist(), strict=False))
    for name, group in by_name(groups).items():
        if group.categories is None:
            places += range(starts[name], starts[name] + group.width)
            continue
        known = {value: starts[name] + index for index, value in enumerate(want[name].categories or ())}
        places += [known.get(value, -1) for value in group.categories]
        new = [repr(value) for value in group.categories if value not in known]
        if known and new and len(new) == len(group.categories):
            raise InputError(
                f"graph: the model has seen none of the values of {group.name}, such as {listing(new, 3)}. Write them "
                f"as they were when it was trained, such as {listing(map(repr, known), 3)}, or train on this graph"
            )
        note = f"The model has not seen {group.name} be {listing(new, 5)}. That counts as an empty value."
        notes += [note] if new and note not in notes else []
    kept = np.flatnonzero(np.array(places) >= 0)
    shape = len(places), sum(group.width for group in trained)
    return places, csr_array((np.ones(len(kept), np.float32), (kept, np.array(places)[kept])), shape=shape)


def _conformed_nodes(nodes: NodeSet, trained: list[FeatureGroup], notes: list[str]) -> NodeSet:
    if nodes.groups == trained:
        return nodes
    places, moving = _places(nodes.groups, trained, notes)
    if places == list(range(moving.shape[1])):
        return replace(nodes, groups=trained)
    return nodes.mapped(
        lambda chunk: csr_array(chunk) @ moving,
        groups=trained,
        locate=lambda row, at: nodes.locate(row, places.index(at)),
    )


def _conformed_edges(edges: EdgeSet, trained: list[FeatureGroup], notes: list[str]) -> EdgeSet:
    if edges.columns.features == trained:
        return edges
    if is_cut_from(trained, edges.columns.features):
        return replace(edges, columns=replace(edges.columns, features=trained))
    moving = _places(edges.columns.features, trained, notes)[1]
    columns = replace(edges.columns, features=trained)
    return edges.mapped(lambda chunk: replace(chunk, x=chunk.x @ moving), columns=columns)
