"""`raygnn.Scorer`: a run's predictions for a few nodes or links at a time, without Ray."""

import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
import xxhash

from raygnn.graph.build.targets.splits import OTHER
from raygnn.graph.format.chunks import as_dense
from raygnn.graph.format.times import decode
from raygnn.jobs.prediction.job import read_scoring_job
from raygnn.jobs.prediction.requests import MOST_TOP_K
from raygnn.jobs.pyg.subgraph import PygSubgraph
from raygnn.jobs.saved.run import Run, load_run
from raygnn.runs.predictions.columns import PredictionColumns
from raygnn.sampling.schedule.seeds import SeedRows
from raygnn.sampling.view import GraphView
from raygnn.scoring.additions import Additions
from raygnn.scoring.graph import ScoredGraph
from raygnn.scoring.model import ScoringModel
from raygnn.scoring.new_edges import relations_of
from raygnn.scoring.rows import Rows, encode_features, encode_times, listed
from raygnn.scoring.top_k import TopK
from raygnn.spec.errors import InputError, RunError, excerpt, suggest
from raygnn.spec.tables import Files
from raygnn.storage import fingerprints

Prediction = dict[str, Any]
_HERE = {"resources.executor": "local", "resources.device": "cpu", "resources.graph_on": "host"}


class Scorer:
    """Scores nodes and links with a run's model, in this process and on the CPU. Threads may share it.

    ```python
    scorer = raygnn.Scorer("runs/first")
    scorer.score([7, 12])
    scorer.score(nodes=[{"id": "new", "size": 0.4}], edges=[("new", 7), ("new", 12)])
    ```

    Each method takes `nodes` and `edges` that are added to the graph for that call alone. They are lists of rows as the
    job's tables have them, or dicts of such lists by type.
    """

    def __init__(
        self,
        run: Run | str | os.PathLike[str],
        /,
        *,
        graph: Any = None,
        num_neighbors: Any = None,
        trust_code: bool = False,
    ) -> None:
        """Open the run's store and load its model.

        Args:
            run: A `Run`, or its folder.
            graph: A new graph, as for `predict`. By default it is the one that the model was trained on.
            num_neighbors: Fan-outs, which bound the work for a hub. By default the scores are those of `predict`.
            trust_code: As for `load_run`.
        """
        run = run if isinstance(run, Run) else load_run(run)
        self.run = Run(run.path, replace(run._caller, trusts_code=True)) if trust_code else run
        overrides = _HERE | ({} if num_neighbors is None else {"training.num_neighbors": num_neighbors})
        scoring = read_scoring_job(self.run, graph, overrides, {}, embeddings=False, recommends=True, say=_say)
        self._graph, self._lock = ScoredGraph(scoring, _say), threading.Lock()
        self.close = weakref.finalize(self, self._graph.store.close)
        """Lets `raygnn cache prune` remove the store again."""
        self._model, manifest = ScoringModel(scoring, self._graph), self._graph.manifest
        self._targets, self._top_k = manifest.targets, TopK(self._graph, self._model)
        self.task: str = scoring.job.spec.task.name
        self.version = fingerprints.of_value([xxhash.xxh3_128_hexdigest(scoring.model.weights), manifest.fingerprint])
        """A hash of the weights and the graph."""
        positive = None if scoring.job.spec.task.positive is None else scoring.job.evaluator(manifest).positive
        self._columns = PredictionColumns(manifest, self._model.setup.objective.task, {}, positive)

    def score(
        self, ids: Iterable[Any] | None = None, *, time: Any = None, nodes: Any = None, edges: Any = None
    ) -> list[Prediction]:
        """Return a prediction for each of `ids`, which by default are those of the new `nodes`.

        On a temporal graph a node is scored as of `time`. By default that is its own, or else the last edge's.
        """
        with self._lock:
            additions = Additions.read(self._graph, nodes, edges)
            view, seeds, found = self._node_seeds(additions, ids, time)
            stored = self._graph.seeds[0]
            split = np.where(seeds.node < len(stored), stored.take(seeds.node, mode="clip"), OTHER)
            if seeds.time is not None:
                split[seeds.time != self._own_times(additions, seeds.node)] = OTHER
            return self._predictions(view, seeds, {"id": found}, split)

    def score_pairs(self, pairs: Iterable[Any], *, nodes: Any = None, edges: Any = None) -> list[Prediction]:
        """For a task on edges, return a prediction for each pair.

        A pair is a tuple of its source, its target, its relation if the model has several, and optionally its time. It
        may also be a dict of those, and must be one if the model reads each edge's own features.
        """
        targets, manifest = self._targets.edges, self._graph.manifest
        if targets is None:
            raise InputError(f"pairs: they are for a task on edges, and this model's is {self.task}. Score ids instead")
        spec, dims = self._graph.edge_table(targets.types[0]), self._model.setup.dims
        order = ["source", "target", *["relation"] * (targets.relation_count > 1), *["time"] * bool(self._targets.time)]
        if not len(rows := Rows.of(pairs, "pairs", order)):
            return []
        with self._lock:
            additions, ends, ids = Additions.read(self._graph, nodes, edges), [], {}
            for end, node_type in (("source", self._targets.node_type), ("target", targets.target_type)):
                is_bare = not dims.features[node_type] + dims.learned[node_type]
                fields = [f"{field}.{end}" for field in rows.fields]
                found, ids[end] = additions.nodes.find(
                    node_type, rows.column(end, getattr(spec, end)), fields, adds_bare=is_bare
                )
                ends.append(found)
            relation, time = np.array(relations_of(rows, manifest.target_relations, spec.relation), np.int16), None
            if self._targets.time and (timed := rows.having("time", spec.time)):
                time = np.full(len(rows), np.inf)
                time[timed] = encode_times(rows.select(timed), ["time", spec.time], self._targets.time, spec)
            x = as_dense(encode_features(rows, targets.features, spec)) if targets.features else None
            seeds = SeedRows(np.arange(len(rows)), ends[0], time=time, target=ends[1], relation=relation, x=x)
            return self._predictions(additions.view(), seeds, ids, np.full(len(rows), OTHER))

    def top_k(
        self,
        ids: Iterable[Any] | None = None,
        k: int = 10,
        *,
        relation: str | None = None,
        repeats: bool = False,
        nodes: Any = None,
        edges: Any = None,
    ) -> list[Prediction]:
        """For link prediction, return the `k` best targets of each source and relation, best first.

        With `repeats`, a source's earlier targets may be among them. The first call embeds every target.
        """
        if not self._model.setup.objective.task.ranks_nodes:
            raise InputError(f"k: top-k is for link_prediction, and this model's task is {self.task}")
        if isinstance(k, bool) or not (isinstance(k, int | np.integer) and 0 < k <= MOST_TOP_K):
            raise InputError(f"k: give a whole number from 1 to {MOST_TOP_K:,}, not {excerpt(repr(k))}")
        names = [name.relation for name in self._graph.manifest.target_relations]
        if relation is not None and relation not in names:
            raise InputError(f"relation: the model has no relation {excerpt(relation)!r}. {suggest(relation, names)}")
        relations = np.arange(len(names)) if relation is None else np.array([names.index(relation)])
        with self._lock:
            additions = Additions.read(self._graph, nodes, edges)
            found, known = self._find(additions, ids)
            if not len(found):
                return []
            node, of_node = np.repeat(found, len(relations)), np.tile(relations, len(found)).astype(np.int16)
            top = self._top_k.best(
                SeedRows(np.arange(len(node)), node, relation=of_node), k, additions, repeats=repeats
            )
            row, targets, columns = self._columns.of_top_k(top)
            ends = {
                "source": [known[at] for at in row // len(relations)],
                "target": self._graph.ids(self._targets.node_types[-1]).known.of_global_ids(targets),
            }
            return _as_dicts(ends | self._columns.of_relations(of_node[row]) | columns)

    def subgraph(
        self, ids: Iterable[Any] | None = None, *, time: Any = None, nodes: Any = None, edges: Any = None
    ) -> Any:
        """Return what the model sees as it scores some nodes, as PyG's `Data` or `HeteroData`, with those nodes first.

        `x` has the model's whole input, and `node_id` each node's id. The arguments are as for `score`.
        """
        with self._lock:
            additions = Additions.read(self._graph, nodes, edges)
            view, seeds, _ = self._node_seeds(additions, ids, time)
            if not len(seeds.node):
                raise InputError("ids: no id is listed. Give at least one")
            shard, batch = self._model.inputs(view, seeds)
            result = PygSubgraph(view.manifest, shard.subgraph, [each.dense.numpy() for each in batch.nodes])
            for at, (store, own) in enumerate(zip(result.nodes, shard.subgraph.nodes, strict=True)):
                count, new = self._graph.manifest.node_types[at].count, additions.nodes.ids(at)
                stored = iter(self._graph.ids(at).known.of_global_ids(own.n_id[own.n_id < count]).to_pylist())
                store.node_id = [next(stored) if node < count else new[node - count] for node in own.n_id]
            return result.data

    def warm_up(self) -> None:
        """Do what the first calls would: index the ids, load the kernels and any text model, and embed the targets."""
        first = [
            self._graph.ids(at).known.of_input_ids(np.zeros(1, np.int64))[0].as_py() for at in self._targets.node_types
        ]
        if self._targets.edges is None:
            self.score(first)
        elif self._model.setup.objective.task.ranks_nodes:
            self.top_k(first[:1], 1, relation=self._graph.manifest.target_relations[0].relation)
        for group in (
            group for kind in self._graph.manifest.node_types for group in kind.features.groups if group.encoder
        ):
            encode_features(Rows.of([{group.name: "text"}], "nodes"), [group], Files())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _find(self, additions: Additions, ids: Iterable[Any] | None) -> tuple[np.ndarray, list[Any]]:
        new = additions.nodes.ids(self._targets.node_type)
        if ids is None and not new:
            raise InputError("ids: is missing. List the nodes to score, or give new ones in nodes")
        given = new if ids is None else listed(ids, "ids")
        return additions.nodes.find(self._targets.node_type, given, [f"ids[{at}]" for at in range(len(given))])

    def _node_seeds(
        self, additions: Additions, ids: Iterable[Any] | None, time: Any
    ) -> tuple[GraphView, SeedRows, list[Any]]:
        if self._targets.edges is not None:
            raise InputError(f"ids: this model's task is {self.task}. Score pairs instead")
        (nodes, found), view, times = self._find(additions, ids), additions.view(), None
        if time is not None and not self._targets.time:
            raise InputError("time: this model's labels have no times. Remove it")
        if time is not None and self._targets.time:
            given = encode_times(Rows([{"time": time}], [""]), ["time"], self._targets.time, Files())
            times = given.repeat(len(nodes))
        elif self._targets.time:
            own = self._own_times(additions, nodes)
            times = np.where(np.isnan(own), max(view.manifest.time_range, default=np.inf), own)
        return view, SeedRows(np.arange(len(nodes)), nodes, time=times), found

    def _own_times(self, additions: Additions, nodes: np.ndarray) -> np.ndarray:
        """Return the nodes' times as seeds, or NaN. A new node's is its own, unless labels have their own times."""
        node_type = self._targets.node_type
        times = additions.nodes.times_of(node_type, nodes, self._graph.seeds[1])
        is_new = nodes >= self._graph.manifest.node_types[node_type].count
        return np.where(is_new & self._targets.has_label_times, np.nan, times)

    @torch.no_grad()
    def _predictions(
        self, view: GraphView, seeds: SeedRows, ids: Mapping[str, Any], split: np.ndarray
    ) -> list[Prediction]:
        if not len(seeds.node):
            return []
        out, head, columns = self._model.outputs(view, seeds), self._model.head, dict(ids)
        scores = head.scores(head(out.encoded, out.batch)).numpy()
        if np.isnan(scores).any():
            raise RunError("The model's outputs are not numbers for some seeds. Scale the features down")
        if seeds.relation is not None:
            columns |= self._columns.of_relations(seeds.relation)
        if seeds.time is not None and self._targets.time:
            is_open = np.isinf(seeds.time)
            columns["time"] = pa.array(decode(np.where(is_open, 0, seeds.time), self._targets.time), mask=is_open)
        rows = _as_dicts(columns | self._columns.of_scores(split, scores))
        return [{key: value for key, value in row.items() if key != "time" or value is not None} for row in rows]


def _as_dicts(columns: Mapping[str, Any]) -> list[Prediction]:
    lists = (
        each.to_pylist() if hasattr(each, "to_pylist") else np.asarray(each, object).tolist()
        for each in columns.values()
    )
    return [dict(zip(columns, values, strict=True)) for values in zip(*lists, strict=True)]


def _say(text: str) -> None:
    print(text, flush=True)
