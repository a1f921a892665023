"""The degrees from which a node's edges are no longer scanned. The planner reads them, so Numba is not imported."""

import numpy as np

from raygnn.storage.npy import in_blocks

HUB_DEGREE, LEAST_HUB_DEGREE = 512, 256
"""The default of `training.hub_degree`, and the degree up to which a row is scanned whatever that says."""
SORTED_DEGREE = 4096
"""A row with more edges than this has its hidden edges found by binary search."""


def rows_longer_than(indptr: np.ndarray, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and sizes of the rows with more than `degree` edges. `indptr` is read a block at a time."""
    starts, sizes = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for block in in_blocks(indptr, overlap=1):
        rows = np.flatnonzero(np.diff(block) > degree)
        starts.append(block[rows])
        sizes.append(block[rows + 1] - block[rows])
    return np.concatenate(starts), np.concatenate(sizes)
