"""The baseline that repeats the past for labels with times: the last label of the same node, or pair of nodes."""

from collections.abc import Iterator

import numpy as np

from raygnn.graph.format.manifest import Manifest, Targets, target_file
from raygnn.graph.format.pairs import PairCoding
from raygnn.graph.format.schema import TimeKind
from raygnn.graph.format.times import are_dates, as_numbers, convert
from raygnn.storage.local_copy import LocalArrays
from raygnn.storage.npy import in_blocks, take_in_windows
from raygnn.tasks.base import Baseline, MetricInputs
from raygnn.tasks.baselines.labels import Labels, joined

_SPLITS = ("train", "val", "test")
_ROWS_AT_ONCE, _VALUES_AT_ONCE = 2**18, 2**21


def last_label(manifest: Manifest, files: LocalArrays, labels: Labels, *, all_scores: bool) -> Baseline | None:
    """Predict the latest label from strictly before a seed's time, in any split, or else the trivial guess.

    A label with a horizon counts only once that has passed, and in a frozen database only if it had by then.
    Return None unless some validation or test seed has such a label.
    """
    targets = manifest.targets
    if not targets.time:
        return None
    earlier = {split: _earlier_rows(manifest, files, split) for split in _SPLITS[1:] if targets.size(split)}
    if not any((rows >= 0).any() for rows in earlier.values()):
        return None
    starts = np.cumsum([0, *map(targets.size, _SPLITS)])

    def blocks(split: str) -> Iterator[MetricInputs]:
        size = max(1, _VALUES_AT_ONCE // len(labels.mean))
        own = in_blocks(files.map(target_file(split, "y")), size)
        for y, rows in zip(own, in_blocks(earlier[split], size), strict=True):
            scores = np.tile(labels.mean.astype(np.float32), (len(y), 1))
            for other, start, end in zip(_SPLITS, starts, starts[1:], strict=False):
                if (is_there := (start <= rows) & (rows < end)).any():
                    known = take_in_windows(files.map(target_file(other, "y")), rows[is_there] - start)
                    scores[is_there] = labels.as_scores(known)
            yield labels.metric_inputs(y, scores, all_scores=all_scores)

    return lambda split: joined(blocks(split), targets.size(split))


def _earlier_rows(manifest: Manifest, files: LocalArrays, split: str) -> np.ndarray:
    """Return, for each seed of a split, the row with its last label among those of all `_SPLITS`, or -1.

    The seeds are sorted by key and time. Each row is offered to the first seed that may see it, which passes it on to
    the later ones. So the training rows are read once, and none is kept. Of rows with one time, the last counts.
    """
    key, time = (np.concatenate(each) for each in zip(*_keys_and_times(manifest, files, split), strict=True))
    keys, key = np.unique(key, return_inverse=True)
    times, time = np.unique(time, return_inverse=True)
    span, targets = len(times) + 1, manifest.targets
    seeds, seed = np.unique(key * span + time, return_inverse=True)
    del key, time
    latest, row, first = np.full(len(seeds), -np.inf), np.full(len(seeds), -1), 0
    for key, time in (block for each in _SPLITS for block in _keys_and_times(manifest, files, each)):
        rows, first = np.arange(first, first + len(key)), first + len(key)
        group = np.minimum(np.searchsorted(keys, key), len(keys) - 1)
        rows, group, time = (each[keys[group] == key] for each in (rows, group, time))
        known = _known_from(targets, time)
        to = np.searchsorted(seeds, group * span + np.searchsorted(times, known))
        is_seen = to < np.searchsorted(seeds, (group + 1) * span)
        for end in targets.frozen_at:
            is_seen &= as_numbers(known, targets.time or "number") <= end
        rows, to, time = rows[is_seen], to[is_seen], time[is_seen]
        np.maximum.at(latest, to, time)
        np.maximum.at(row, to[time == latest[to]], rows[time == latest[to]])
    giver = np.maximum.accumulate(np.where(row >= 0, np.arange(len(row)), 0))
    return np.where(seeds[giver] // span == seeds // span, row[giver], -1)[seed]


def _known_from(targets: Targets, time: np.ndarray) -> np.ndarray:
    """Return the first stored time at which the labels of these times are known."""
    assert targets.time is not None
    if not targets.horizon:
        return np.asarray(np.nextafter(time, np.inf))
    plain: TimeKind = "date" if are_dates(targets.time) else "number"
    return convert(as_numbers(time, targets.time) + targets.horizon, plain, targets.time)


def _keys_and_times(manifest: Manifest, files: LocalArrays, split: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield blocks of a split's seeds. A key stands for a node, or for an edge's ends and relation."""
    edges = manifest.targets.edges
    names = ("time", "node", *(("target", "relation") if edges else ()))
    columns = (in_blocks(files.map(target_file(split, name)), _ROWS_AT_ONCE) for name in names)
    for time, node, *rest in zip(*columns, strict=True):
        if edges is not None:
            target, relation = rest
            is_turned = np.array(edges.symmetric)[relation] & (node > target)
            coding = PairCoding(edges.relation_count, manifest.node_types[edges.target_type].count)
            node = coding.key(np.where(is_turned, target, node), np.where(is_turned, node, target), relation)
        yield node, time
