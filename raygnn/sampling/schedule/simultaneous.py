"""Find a node's links of one moment. Where links recur, ranking leaves out only these."""

from collections.abc import Mapping, Sequence

import numpy as np

from raygnn.graph.compiled import mixed, ranges


class SimultaneousLinks:
    """An index of some splits' links by one end, their relation and their time."""

    def __init__(self, splits: Sequence[Mapping[str, np.ndarray]], symmetric: Sequence[bool]) -> None:
        """A link of a `symmetric` relation is found from both of its ends."""
        self._splits, self._symmetric = splits, np.array(symmetric)
        self._sorted: dict[bool, tuple[np.ndarray, np.ndarray]] = {}

    def find(self, node: np.ndarray, relation: np.ndarray, time: np.ndarray, *, inverse: bool) -> list[np.ndarray]:
        """Return two arrays with an entry for each link that is found: the index into `node`, and the other end."""
        if inverse not in self._sorted:
            self._sorted[inverse] = self._index(inverse)
        (keys, others), wanted = self._sorted[inverse], _keys(node, relation, time)
        starts = np.searchsorted(keys, wanted)
        counts = np.searchsorted(keys, wanted, "right") - starts
        return [np.repeat(np.arange(len(node)), counts), others[ranges(starts, counts)]]

    def _index(self, inverse: bool) -> tuple[np.ndarray, np.ndarray]:
        names = ("target", "node") if inverse else ("node", "target")
        own, other, relation, time = (
            np.concatenate([each[name] for each in self._splits]) for name in (*names, "relation", "time")
        )
        back = self._symmetric[relation] & (own != other)
        keys = np.concatenate([_keys(own, relation, time), _keys(other[back], relation[back], time[back])])
        order = np.argsort(keys)
        return keys[order], np.concatenate([other, own[back]], dtype=np.int64)[order]


def _keys(node: np.ndarray, relation: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Return 64-bit hashes. Adding zero makes the bits of -0.0 those of 0.0."""
    return mixed(mixed(mixed(0, (time + 0.0).view(np.int64)), node), relation)
