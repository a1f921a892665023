"""Build the predictions' columns: the seed's ids, its split, and the task's own. See `docs/reference/formats.md`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.graph.format.manifest import SPLITS, Manifest
from raygnn.graph.format.times import decode
from raygnn.graph.format.user_ids import UserIds
from raygnn.tasks.base import BaseTask


@dataclass(frozen=True)
class PredictionColumns:
    """Converts the seeds' global ids and raw scores to columns with the user's ids, classes and units."""

    manifest: Manifest
    task: BaseTask
    ids: Mapping[int, UserIds]
    """The user's ids, by node type."""
    positive: int | None
    """The index of the positive class, where there are two."""

    def of(self, seeds: Mapping[str, np.ndarray], split: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
        """Return the columns for some seeds. A row of `scores` has a seed's scores, and then any embedding."""
        if self.task.ranks_nodes and "target" not in seeds:
            row, targets, columns = self.of_top_k(scores)
            return self._seeds({name: values[row] for name, values in seeds.items()} | {"target": targets}) | columns
        return self._seeds(seeds) | self.of_scores(split, scores)

    def of_scores(self, split: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
        """Return the columns that follow those of the seeds."""
        scores, embeddings = np.hsplit(scores, [self.task.score_width])
        own = self._of_task(scores)
        splits = pa.array([name if name != "other" else None for name in SPLITS]).take(split)
        columns = {"prediction": own.pop("prediction"), "split": splits} | own
        return columns | ({"embedding": vectors(embeddings)} if embeddings.shape[1] else {})

    def of_top_k(self, top: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
        """Return each recommended link's row of `top`, its target, and its last columns.

        A row has a source's best targets and then their scores, with minus infinity as padding.
        """
        nodes, scores = np.hsplit(top, 2)
        row, place = np.nonzero(scores > -np.inf)
        columns = {"rank": place + 1, "score": self._of_task(scores[row, place, None])["score"]}
        return row, nodes[row, place].astype(np.int64), columns

    def of_relations(self, relation: np.ndarray) -> dict[str, Any]:
        """Return the column `relation`, if the edges' table has one."""
        names = self.manifest.target_relations
        return {"relation": pa.array([name.relation for name in names]).take(relation)} if names[0].table else {}

    def _of_task(self, scores: np.ndarray) -> dict[str, Any]:
        columns = self.task.prediction_columns(scores, self.positive)
        return {name: vectors(each) if getattr(each, "ndim", 1) == 2 else each for name, each in columns.items()}

    def _seeds(self, seeds: Mapping[str, np.ndarray]) -> dict[str, Any]:
        targets, edges = self.manifest.targets, self.manifest.targets.edges
        columns = {"source" if edges else "id": self.ids[targets.node_type].of_global_ids(seeds["node"])}
        if edges is not None:
            columns["target"] = self.ids[edges.target_type].of_global_ids(seeds["target"])
            if "new_ids" in seeds:
                columns = {
                    end: _with_new(columns[end], new) for end, new in zip(columns, seeds["new_ids"].T, strict=True)
                }
            columns |= self.of_relations(seeds["relation"])
        if targets.time and "time" in seeds:
            columns["time"] = decode(seeds["time"], targets.time)
        return columns


def _with_new(ids: pa.Array | pa.ChunkedArray, new: np.ndarray) -> pa.Array | pa.ChunkedArray:
    """Return `ids`, but with the text in `new` wherever that is not empty."""
    return pc.coalesce(pa.array(np.ascontiguousarray(new), mask=new == "").cast(ids.type), ids)


def vectors(rows: np.ndarray) -> pa.Array:
    """Convert a matrix to an Arrow column of fixed-size lists."""
    return pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
