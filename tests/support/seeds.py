"""Random inputs with every kind of seed, split and leak, and what the build makes of their targets."""

import io
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from raygnn import InputError
from raygnn.graph.build.numbering import number_nodes
from raygnn.graph.build.rules import with_rules
from raygnn.graph.build.targets.files import target_files
from raygnn.graph.build.targets.rows import find_targets
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.tasks import Block, spans
from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.chunks import EdgeChunk, EdgeSet, GraphInput, Labels, NodeSet, Times, add_reverses
from raygnn.graph.format.schema import EdgeColumns, EdgeName, FeatureGroup, Rule
from raygnn.spec.graph import Split
from raygnn.spec.task import Task

TASKS = ["link_prediction"] * 3 + ["edge_classification", "edge_regression", "node_classification", "node_regression"]


class RandomInput:
    """The input of a `seed`. Its values do not depend on `block_rows`, which only says how they are cut."""

    def __init__(self, seed, block_rows, most_rows=200):
        self._random, self._block_rows = np.random.default_rng(seed), block_rows
        self._rows, self._timed = self._pick(1, 6, most_rows // 3, most_rows, most_rows), self._chance(0.4)
        name, learns = self._pick(*TASKS), self._chance(0.95)
        self._is_numeric, self._counts = "regression" in name, {"a": self._pick(5, 40, most_rows), "b": 30}
        edges, labels = self._edge_task(name) if not name.startswith("node") else self._node_task()
        nodes = [self._nodes(each, labels) for each in self._counts]
        keys = {"transform": self._pick(None, None, "log1p", "log")} if self._is_numeric else {}
        if name == "link_prediction" and self._chance(0.2):
            keys["rev_edge_types"] = self._pick([], [edges[-1].name.relation])
        self.graph = GraphInput(nodes, edges, labels if learns else replace(labels, y=None), [])
        self.config = BuildConfig(Task(name=name, **keys), self._split() if learns else None, learns)

    def _pick(self, *choices):
        return choices[self._random.integers(len(choices))]

    def _chance(self, share):
        return bool(self._random.random() < share)

    def _blocks(self, rows, chunk):
        cuts = spans(rows, self._block_rows) if rows else []
        return [Block(partial(iter, [chunk(slice(start, stop))]), stop - start) for start, stop in cuts]

    def _times(self, rows):
        return self._random.integers(self._pick(1, 4, 10, 10**6), size=rows) - 2.0

    def _split(self):
        fractions = self._pick({"val": 0.2, "test": 0.3}, {"train": 0.01, "val": 0.5}, {"train": 1.0})
        by = self._pick("auto", "random", *["time"] * self._timed)
        by_fractions = Split(**fractions, seed=self._pick(0, 7), by=by)
        return self._pick(None, None, by_fractions, *[Split(val_from=self._pick(-5, 0), test_from=1)] * self._timed)

    def _given(self, rows):
        return self._random.choice(4, rows, p=[0.7, 0.1, 0.1, 0.1]).astype(np.int8) if self._chance(0.5) else None

    def _labels(self, code):
        """Return labels that follow from an integer for each row, and their classes."""
        is_missing, width = self._random.random(len(code)) < self._pick(0, 0, 0.2), self._pick(1, 1, 2)
        if self._is_numeric:
            y = np.column_stack([code % 11 + self._pick(0, 1, 1), code % 3 + 1])[:, :width].astype(np.float32)
            return np.where(is_missing[:, None], np.float32("nan"), y), list(range(width))
        if width == 2:
            return np.where(is_missing[:, None], -1, np.column_stack([code % 2, code % 3 > 0])).astype(np.int8), [0, 1]
        return np.where(is_missing, -1, self._pick(code % 3, 2 * (code % 37 == 0))).astype(np.int32), [0, 1, 2]

    def _features(self, rows, y=None):
        """Return groups and their values. The first column may copy the label `y`."""
        rules = [self._pick(None, Rule("auto"), Rule("minmax"), Rule("log")) for _ in range(2)]
        x = self._random.normal(50, 30, (rows, 3))
        if y is not None and len(y) == rows and self._chance(0.3):
            x[:, 0] = np.nan_to_num(y if y.ndim == 1 else y[:, 0])
        return [FeatureGroup("u", 1, rule=rules[0]), FeatureGroup("v", 2, rule=rules[1])], x

    def _nodes(self, name, labels):
        count = self._counts[name]
        groups, x = self._features(count, labels.y if name == "a" and labels.node is None else None)
        ids = pa.array([f"n{each}" for each in self._random.permutation(count)])
        blocks = self._blocks(count, self._pick(x, x, csr_array(x)).__getitem__)
        return NodeSet(name, count, groups, blocks, str, self._pick(None, self._blocks(count, ids.__getitem__)))

    def _columns(self, rows, y, timed):
        groups, x = self._features(rows, y) if self._chance(0.5) else ([], None)
        weight = self._pick(None, None, self._random.random(rows).astype(np.float32))
        return EdgeColumns("integer" if timed else None, weight is not None, groups), weight, x

    def _edge_set(self, name, columns, arrays, **fields):
        """`arrays` are those of an `EdgeChunk`."""
        blocks = self._blocks(len(arrays[0]), lambda at: EdgeChunk(*(a if a is None else a[at] for a in arrays)))
        return EdgeSet(name, blocks, columns=columns, **fields)

    def _pairs(self, rows, end):
        return np.stack([self._random.integers(self._counts[each], size=rows) for each in ("a", end)])

    def _node_task(self):
        node = self._pick(None, self._random.integers(self._counts["a"], size=self._rows))
        target = np.arange(self._counts["a"]) if node is None else node
        rows, (y, classes) = len(target), self._labels(self._random.integers(1000, size=len(target)))
        time = self._times(rows) if self._timed else None
        columns, weight, x = self._columns(rows, y, self._timed)
        arrays = self._pairs(rows, "a")[0], target, time, weight, x
        edges = self._edge_set(EdgeName("a", "to", "a"), columns, arrays, undirected=self._chance(0.5))
        times = Times(time, "integer") if self._timed else None
        return [edges], Labels(
            "a", classes, y, self._given(rows), "labels", node, times, columns=[self._pick("y", "u")]
        )

    def _edge_task(self, task):
        end, relations, is_link = self._pick("a", "a", "b"), self._pick(1, 1, 3), task == "link_prediction"
        pairs, time = self._pairs(self._rows, end), self._times(self._rows)
        relation = self._random.integers(relations, size=self._rows)
        if end == "a" and self._chance(0.5):  # All reverses, in the same relation or in another.
            pairs, time = np.hstack([pairs, pairs[::-1]]), np.tile(time, 2)
            relation = np.append(relation, self._pick(relation, relations - 1 - relation))
        row = np.argsort(relation, kind="stable")
        pairs, time, relation, rows = pairs[:, row], time[row], relation[row], len(row)
        y, classes = (None, []) if is_link else self._labels(self._pick(pairs.sum(axis=0), row))
        columns, weight, x = self._columns(rows, y, self._timed)
        stated = self._pick(None, None, False, end == "a")
        fields = {
            "undirected": bool(stated),
            "given_undirected": stated,
            "repeats": self._pick("sum", "first", "first"),
        }
        arrays = *pairs, time if self._timed else None, weight, x, None, 3 * row if relations > 1 else None
        names = [EdgeName("a", f"r{at}", end, "table" * (relations > 1)) for at in range(relations)]
        edges = [
            self._edge_set(name, columns, [a if a is None else a[relation == at] for a in arrays], **fields)
            for at, name in enumerate(names)
        ]
        edges = add_reverses(edges, names if not stated and self._chance(0.3) else ())
        for name in ["other", "rev_r0"][: self._pick(0, 1, 1 + (len(edges) == relations))]:
            edges.append(self._overlapping(name, end, pairs, time, y))
        hard = self._pick(None, tuple(self._pairs(self._rows, end))) if is_link else None
        return edges, Labels("a", classes, y, self._given(rows), "labels", edges=names, hard_negatives=hard)

    def _overlapping(self, name, end, pairs, time, y):
        """Return a type that has some of the pairs, among others."""
        is_own = self._random.random(len(time)) < self._pick(0, 0.6, 1)
        pairs, ends = np.where(is_own, pairs, self._pairs(len(time), end)), ("a", end)
        if name.startswith("rev_") or self._chance(0.6):
            pairs, ends = pairs[::-1], ends[::-1]
        columns, weight, x = self._columns(len(time), y, timed := self._timed and self._chance(0.7))
        arrays = *pairs, time - self._pick(0, 0, 1) if timed else None, weight, x
        return self._edge_set(EdgeName(ends[0], name, ends[1]), columns, arrays)


def outcome(steps, given, stages=(find_targets, with_rules, target_files)):
    """Return the error for a `RandomInput`, or all that its store gets from these stages, with three partitions."""
    try:
        graph, rows = stages[1](steps, *stages[0](steps, given.graph, given.config))
    except InputError as error:
        return {"error": str(error)}
    parts = [StoredArray.of((np.arange(each.count) % 3).astype(np.int16)) for each in graph.nodes]
    targets, files = stages[2](steps, rows, number_nodes(steps, parts, 3))
    result = {"notes": graph.notes, "targets": replace(targets, mean=[], scale=[], edges=None)}
    result |= {"statistics": np.array(targets.mean + targets.scale), "seeds": rows.count_by_node(steps, [0, 2]).read()}
    if targets.edges:
        result["edges"] = replace(targets.edges, features=[group.name for group in targets.edges.features])
    result |= {name: np.load(io.BytesIO(b"".join(file.blocks()))) for name, file in files.items()}
    for nodes in graph.nodes:
        result[nodes.name] = np.vstack([csr_array(x).toarray() for x in nodes.features()]).astype(np.float32)
    for edges in graph.edges:
        kept = [np.ones(len(each.source), bool) if each.kept is None else each.kept for each in edges.chunks()]
        x = [np.ravel(each.x).astype(np.float32) for each in edges.chunks() if each.x is not None]
        result |= {f"{edges.name} kept": np.hstack([np.empty(0, bool), *kept]), f"{edges.name} x": np.hstack([[], *x])}
    return result


def assert_same(found, expected, tolerance):
    """Floats may differ by `tolerance`, and nothing else may."""
    assert (found.get("error"), found.keys()) == (expected.get("error"), expected.keys())
    for name, value in expected.items():
        if not isinstance(value, np.ndarray):
            assert found[name] == value
        elif value.dtype.kind == "f":
            np.testing.assert_allclose(found[name], value, tolerance, tolerance, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(found[name], value, name, strict=True)
