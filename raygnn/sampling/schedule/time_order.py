"""Orders of a split's links that keep those of about the same time together."""

from functools import cached_property

import numpy as np

from raygnn.graph.compiled import id_dtype
from raygnn.sampling.kernels import shuffled


class TimeOrder:
    """Links of the same time keep their order in the split, which does not depend on the partitions."""

    def __init__(self, time: np.ndarray) -> None:
        self._time = time

    def rows(self, places: np.ndarray) -> np.ndarray:
        """Return the links' rows at some places of the order of time."""
        return self._order[places].astype(np.int64)

    def rows_in_runs(self, places: np.ndarray, length: int, key: int) -> np.ndarray:
        """As `rows`, but with the order cut into runs of `length` links, and those shuffled.

        One run is shorter, and comes last. `key` picks where it is cut out, which shifts the runs after it.
        """
        runs, rest = divmod(len(self._time), length)
        (run, inside), short = np.divmod(places, length), key % (runs + 1)
        is_whole, start = run < runs, np.full(len(places), short * length)
        if runs:
            taken = shuffled(run[is_whole], runs, key)
            start[is_whole] = taken * length + rest * (taken >= short)
        return self.rows(start + inside)

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(self._time, kind="stable").astype(id_dtype(len(self._time)))
