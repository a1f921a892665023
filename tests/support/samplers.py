"""The rules that every sampler must keep."""

import numpy as np

from raygnn.graph.compiled import offsets, read_only
from raygnn.sampling.constrained import Rows
from raygnn.sampling.edge_index import EdgeIndex


def rows_of(sources, hidden=None, weight=None):
    """Return `Rows` with these sources and sorted hidden sources, a list for each row. Global ids are input ids."""
    source, indptr = np.concatenate(sources).astype(np.int32), offsets([len(each) for each in sources])
    hidden = hidden or [[]] * len(sources)
    bounds, ids = offsets([len(each) for each in hidden]), read_only(np.arange(source.max() + 1, dtype=np.uint32))
    spans, index = np.stack([bounds[:-1], np.diff(bounds)]), EdgeIndex(indptr, source, weight, lambda: ids)
    return Rows(source, indptr[:-1], np.diff(indptr), np.concatenate(hidden).astype(np.int64), spans, index)


def check_sampler(sampler):
    """Three nodes have 6, 0 and 2 in-edges, and the first must not see its two heaviest."""
    weight = np.arange(1, 9, dtype=np.float32)
    rows = rows_of([range(6), [], [6, 7]], [[4, 5], [], []], weight)
    for fan_out, taken in {-1: [4, 0, 2], 0: [0, 0, 0], 1: [1, 0, 1], 3: [3, 0, 2], 9: [4, 0, 2]}.items():
        choice, again = (sampler.choose(rows, weight, np.arange(3), fan_out, 7) for _ in range(2))
        assert choice.degree.tolist() == [4, 0, 2] and choice.taken.tolist() == taken
        first, last = map(set, np.split(choice.positions, taken[:1]))
        assert first <= {0, 1, 2, 3} and last <= {6, 7} and len(first | last) == sum(taken)
        assert choice.weight.tolist() == weight[choice.positions].tolist()
        assert choice.positions.tolist() == again.positions.tolist()
