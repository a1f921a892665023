"""An order of a split's links in which those of one source are together, so that ranking them takes one product."""

import numpy as np

_WINDOW = 2**18  # Links move only within a window of this many, which bounds the memory.


class SourceOrder:
    """Sources come in the order of their first links, which does not depend on the partitions."""

    def __init__(self, source: np.ndarray, relation: np.ndarray) -> None:
        self._source, self._relation = source, relation
        self._latest = -1, np.empty(0, np.int32)

    def rows(self, places: np.ndarray) -> np.ndarray:
        """Return the links' rows at some places of the order."""
        (windows, inside), rows = np.divmod(places, _WINDOW), np.empty_like(places)
        for window in np.unique(windows).tolist():
            here = windows == window
            rows[here] = self._order(window)[inside[here]]
        return rows + windows * _WINDOW

    def _order(self, window: int) -> np.ndarray:
        if (latest := self._latest)[0] != window:
            span = slice(window * _WINDOW, (window + 1) * _WINDOW)
            _, first, source = np.unique(self._source[span], return_index=True, return_inverse=True)
            self._latest = latest = window, np.lexsort((self._relation[span], first[source])).astype(np.int32)
        return latest[1]
