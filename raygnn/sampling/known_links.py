"""Look links up in `targets/known.npy`, whose keys are sorted by source. Each partition has those of its own nodes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from raygnn.graph.compiled import offsets, ranges
from raygnn.storage import npy


@dataclass(frozen=True)
class KnownLinks:
    """The known links in each of some ranges of keys: their number, and their keys, range after range."""

    counts: np.ndarray
    keys: np.ndarray


FindLinks = Callable[[np.ndarray, np.ndarray], KnownLinks]
"""Takes some source nodes, and for each a row with the start and the end of a range of that source's keys."""


def links_between(keys: np.ndarray, bounds: np.ndarray) -> KnownLinks:
    """Return the sorted `keys` from `bounds[:, 0]` up to `bounds[:, 1]`."""
    starts, ends = np.searchsorted(keys, bounds).T
    return KnownLinks(ends - starts, keys[ranges(starts, ends - starts)])


def merged_links(count: int, parts: Iterable[tuple[np.ndarray, KnownLinks]]) -> KnownLinks:
    """Put together the answers for `count` ranges. Each part has the positions of some of them, and their links."""
    counts, answers = np.zeros(count, np.int64), list(parts)
    for positions, found in answers:
        counts[positions] = found.counts
    starts, keys = offsets(counts), np.empty(counts.sum(), np.int64)
    for positions, found in answers:
        keys[ranges(starts[positions], found.counts)] = found.keys
    return KnownLinks(counts, keys)


def finder_in_windows(keys: np.ndarray) -> FindLinks:
    """Return a function that searches the whole mapped file, and keeps only a window of it resident."""
    fences = npy.take_in_windows(keys, np.arange(0, len(keys), npy.rows_in_a_window(keys))[1:])

    def find(sources: np.ndarray, bounds: np.ndarray) -> KnownLinks:
        groups = npy.by_window(np.searchsorted(fences, bounds[:, 0]), [keys])
        return merged_links(len(bounds), ((group, links_between(keys, bounds[group])) for group in groups))

    return find
