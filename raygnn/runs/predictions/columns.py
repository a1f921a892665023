"""What each task writes for a seed, in the user's own terms. `docs/reference/formats.md` lists the columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raygnn.graph.format.manifest import SPLITS, Manifest
from raygnn.graph.format.times import decode
from raygnn.graph.format.user_ids import UserIds

_INVERSES: dict[str | None, Any] = {"log": np.exp, "log1p": np.expm1, None: np.asarray}


@dataclass(frozen=True)
class PredictionColumns:
    manifest: Manifest
    ids: Mapping[int, UserIds]
    positive: int | None
    """The index of the class whose probability is the `score`. Without one it is the predicted class's."""

    def of(self, seeds: Mapping[str, np.ndarray], split: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
        """Links that are asked for without targets have the best targets in `scores`, and then those ones' scores."""
        targets = self.manifest.targets
        if targets.kind == "link" and "target" not in seeds:
            nodes, scores = np.hsplit(scores, 2)
            row, place = np.nonzero(scores > -np.inf)
            found = {name: values[row] for name, values in seeds.items()} | {
                "target": nodes[row, place].astype(np.int64)
            }
            return self._seeds(found) | {"rank": place + 1, "score": _probability(scores[row, place])}
        scores, embeddings = np.hsplit(scores, [len(targets.classes) or 1])
        prediction, more = getattr(self, f"_{targets.kind}")(scores)
        splits = pa.array([name if name != "other" else None for name in SPLITS]).take(split)
        columns = self._seeds(seeds) | {"prediction": prediction, "split": splits} | more
        return columns | ({"embedding": vectors(embeddings)} if embeddings.shape[1] else {})

    def _seeds(self, seeds: Mapping[str, np.ndarray]) -> dict[str, Any]:
        targets, edges = self.manifest.targets, self.manifest.targets.edges
        columns = {"source" if edges else "id": self.ids[targets.node_type].of_global_ids(seeds["node"])}
        if edges is not None:
            columns["target"] = self.ids[edges.target_type].of_global_ids(seeds["target"])
            if self.manifest.edge_types[edges.types[0]].table:
                names = pa.array([self.manifest.edge_types[each].name for each in edges.types])
                columns["relation"] = names.take(seeds["relation"])
        if targets.time and "time" in seeds:
            columns["time"] = decode(seeds["time"], targets.time)
        return columns

    def _class(self, scores: np.ndarray) -> tuple[Any, dict[str, Any]]:
        prediction = pa.array(self.manifest.targets.classes).take(scores.argmax(axis=1))
        score = scores.max(axis=1) if self.positive is None else scores[:, self.positive]
        return prediction, {"score": score, "scores": vectors(scores)}

    def _multilabel(self, scores: np.ndarray) -> tuple[Any, dict[str, Any]]:
        starts = np.append(0, np.cumsum((scores > 0.5).sum(axis=1))).astype(np.int32)
        names = pa.array(self.manifest.targets.classes).take(np.nonzero(scores > 0.5)[1])
        return pa.ListArray.from_arrays(starts, names), {"scores": vectors(scores)}

    def _number(self, scores: np.ndarray) -> tuple[Any, dict[str, Any]]:
        numbers = _INVERSES[self.manifest.targets.transform](scores.astype(np.float64))
        return numbers[:, 0] if numbers.shape[1] == 1 else vectors(numbers), {}

    def _link(self, scores: np.ndarray) -> tuple[Any, dict[str, Any]]:
        return scores[:, 0] > 0, {"score": _probability(scores[:, 0])}


def vectors(rows: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])


def _probability(scores: np.ndarray) -> np.ndarray:
    """In float64, where large scores stay apart for longer."""
    return np.asarray(np.exp(-np.logaddexp(0, -scores.astype(np.float64))))
