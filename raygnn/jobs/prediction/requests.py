"""Read the `seeds`, `pairs` and `top_k` arguments of `predict`, and turn them into a schedule's seeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from raygnn.graph.format.manifest import SPLITS, Manifest
from raygnn.jobs.prediction.job import ScoringJob
from raygnn.sampling.schedule.steps import Schedule
from raygnn.spec.errors import InputError
from raygnn.spec.fields import is_ray_dataset
from raygnn.spec.tables import EdgeTable
from raygnn.storage.folders import Location
from raygnn.tasks.registry import task_for

if TYPE_CHECKING:
    from raygnn.sources.listed_pairs import Pairs

MOST_TOP_K = 10_000
_MOST_LINKS_IN_STEP = 2**19


@dataclass(frozen=True)
class Request:
    """What a call of `predict` asks for: some ids, some pairs of nodes, the top `k` links, or else everything."""

    ids: list[str] | None
    pairs: "Pairs | None"
    k: int

    @classmethod
    def read(
        cls, scoring: ScoringJob, seeds: Any, pairs: Any, top_k: int | None, say: Callable[[str], None]
    ) -> "Request":
        """Check that the arguments fit the model's task, and read any files that they name."""
        from raygnn.sources.listed_ids import read_ids
        from raygnn.sources.listed_pairs import read_pairs

        trained, targets = scoring.model.trained, scoring.model.trained.targets
        name = scoring.job.spec.task.name
        if pairs is not None and (targets.edges is None or seeds is not None or top_k is not None):
            raise InputError(f"pairs: they go without seeds and top_k, for a task on edges. This model's is {name}")
        if pairs is not None and targets.edges is not None and targets.edges.features:
            raise InputError(
                "pairs: this model reads each edge's own features. Give a graph that has the edges instead"
            )
        if top_k is not None and not task_for(name, targets).ranks_nodes:
            raise InputError(f"top_k is for link_prediction, and this model's task is {name}. Remove it")
        if top_k is not None and not (isinstance(top_k, int | np.integer) and 0 < top_k <= MOST_TOP_K):
            raise InputError(f"top_k: give a whole number from 1 to {MOST_TOP_K:,}, not {top_k!r}")
        nodes = scoring.graph.node_tables.get(list(trained.features)[targets.node_type])
        edges = EdgeTable.model_construct()
        if targets.edges is not None:
            edge_type = trained.edges[targets.edges.types[0]][0]
            edges = scoring.graph.edge_tables.get(edge_type.table or edge_type.relation, edges)
        id_column = nodes.id if nodes and nodes.path else edges.source if targets.edges else "id"
        seeds, pairs = (
            scoring.job.read_dataset(given, key) if is_ray_dataset(given) else given
            for key, given in (("seeds", seeds), ("pairs", pairs))
        )
        ids = None if seeds is None else read_ids(seeds, id_column)
        return cls(ids, None if pairs is None else read_pairs(pairs, edges, targets, say), int(top_k or 0))

    @property
    def asks_for_all(self) -> bool:
        return self.ids is None and self.pairs is None and not self.k

    def top_k(self, manifest: Manifest) -> int:
        """Return `k`, or the number of candidates if that is smaller."""
        return min(self.k, manifest.node_types[manifest.targets.node_types[-1]].count)

    def splits(self, predict: Sequence[str]) -> list[str]:
        """Return the splits to write. With `top_k`, those in `task.predict` only name links that may be offered."""
        return ["all", *predict] if self.k else list(predict)

    def resolve(
        self,
        store: Location,
        manifest: Manifest,
        predict: Sequence[str],
        learned: Sequence[int],
        say: Callable[[str], None],
    ) -> Callable[[Schedule], Schedule]:
        """Look the ids up, and return a function that narrows a schedule to them. `learned` is as in `ModelDims`."""
        from raygnn.sources.listed_ids import nodes_of, rows_of

        targets, offered = manifest.targets, tuple(split for split in predict if self.k and split in SPLITS)
        for split in (split for split in offered if split != "train" and not targets.size(split)):
            raise InputError(
                f"task.predict: with top_k it names known links that may be offered, and {split} has none here. "
                "Give train, or on the run's own store val or test, or remove the key"
            )
        if self.k and not offered and targets.edges is not None and targets.edges.repeats:
            say("Links recur here, and top_k offers only new ones. task.predict=train offers earlier ones too.")
        if self.pairs is not None:
            asked = self.pairs.resolve(store, manifest, learned, say)
        elif self.k:
            assert targets.edges is not None
            nodes, relations = (
                nodes_of(self.ids, "seeds", store, manifest, targets.node_type),
                targets.edges.relation_count,
            )
            nodes = nodes[np.sort(np.unique(nodes, return_index=True)[1])]
            asked = {"node": np.repeat(nodes, relations), "relation": np.tile(np.arange(relations), len(nodes))}
        elif self.ids is not None:
            rows = rows_of(self.ids, store, manifest)
            return lambda schedule: schedule.limited_to(rows)
        else:
            return lambda schedule: schedule

        def narrow(schedule: Schedule) -> Schedule:
            if not self.k:
                return schedule.with_seeds(asked)
            size = min(schedule.batch_size, _MOST_LINKS_IN_STEP // self.top_k(manifest))
            return replace(schedule.with_seeds(asked), offered=offered, batch_size=size, by_source="always")

        return narrow
