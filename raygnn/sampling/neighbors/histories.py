"""Read the `PairHistory` of a shard's links from their sources' latest edges."""

import numpy as np

from raygnn.graph.compiled import offsets
from raygnn.sampling.ages import AGE_WIDTH
from raygnn.sampling.pair_history import PairHistory, history_types
from raygnn.sampling.samplers.base import EdgeQuery
from raygnn.sampling.samplers.recent import RECENT
from raygnn.sampling.schedule.seeds import SeedRows
from raygnn.sampling.schedule.steps import Schedule
from raygnn.sampling.view import GraphView

_LATEST = EdgeQuery(RECENT, returns_times=True)


def read_history(view: GraphView, schedule: Schedule, seeds: SeedRows, *, only_scored: bool) -> PairHistory:
    """With `only_scored`, leave out the nodes that are neither a link's target nor one of its negatives."""
    assert schedule.ages is not None
    links, manifest = np.arange(len(seeds.rows)), view.manifest
    before = np.full(len(links), np.inf) if seeds.time is None else seeds.time
    nodes = 1 + manifest.node_types[manifest.targets.node_types[-1]].count  # The extra one stands for -1.
    drawn = [view.draw(seeds.node, at, schedule.pair_history, 0, _LATEST, before) for at in history_types(manifest)]
    keys = [np.repeat(links * nodes, each.sizes(schedule.pair_history)) + each.source for each in drawn]
    pairs, pair_of_edge = np.unique(np.concatenate(keys), return_inverse=True)

    scored = links[:, None] * nodes + _scored_targets(seeds)
    place = np.searchsorted(pairs, scored)
    place[np.append(pairs, -2)[place] != scored] = len(pairs)
    is_kept = np.full(len(pairs) + 1, not only_scored)
    is_kept[place] = is_kept[-1] = True
    number = offsets(is_kept)

    x = np.zeros((number[-2], len(drawn), 2, AGE_WIDTH), np.float32)
    for at, (edges, pair) in enumerate(
        zip(drawn, np.split(pair_of_edge, np.cumsum(list(map(len, keys)))), strict=False)
    ):
        assert edges.time is not None
        kept = np.flatnonzero(is_kept[pair])
        kept = kept[np.argsort(pair[kept], kind="stable")]  # A pair's edges stay in the order of their times.
        encoded = schedule.ages(edges.time[kept], before[keys[at][kept] // nodes])
        rows, starts, counts = np.unique(number[pair[kept]], return_index=True, return_counts=True)
        x[rows, at, 0] = np.log1p(np.add.reduceat(encoded, starts))
        x[rows, at, 1] = encoded[starts + counts - 1]
    link, node = np.divmod(pairs[is_kept[:-1]], nodes)
    return PairHistory(link, node, x.reshape(len(x), 2 * AGE_WIDTH * len(drawn)), number[place].astype(np.int32))


def _scored_targets(seeds: SeedRows) -> np.ndarray:
    """Return the target of each score that `link_scores` computes, or -1 if there is none or an end is a new node."""
    count = len(seeds.rows)
    columns = [np.empty((count, 0), np.int64) if seeds.target is None else seeds.target[:, None]]
    columns += [] if seeds.negative is None else [seeds.negative]
    columns += [] if seeds.shared is None else [seeds.shared[seeds.group]]
    columns += [] if seeds.in_shard is None else [np.tile(columns[0].T, (count, 1))]
    targets = np.hstack(columns)
    return targets if seeds.is_new is None else np.where(seeds.is_new.any(axis=1, keepdims=True), -1, targets)
