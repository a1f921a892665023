"""Score and rank the held-out links by a baseline, against the same negatives and under the same filter as a model."""

from typing import Protocol

import numpy as np

from raygnn.graph.format.manifest import KNOWN_LINKS, Manifest, target_file
from raygnn.sampling.known_links import finder_in_windows
from raygnn.sampling.schedule.link_filter import LinkFilter, Queries
from raygnn.sampling.schedule.seeds import SeedRows, Seeds
from raygnn.sampling.schedule.steps import Schedule, Step
from raygnn.storage.local_copy import LocalArrays
from raygnn.storage.npy import in_blocks
from raygnn.tasks.ranks import RankingMetrics, count_ahead, differs

_AT_ONCE = 2**13  # links


class LinkScorer(Protocol):
    """A baseline that can tell where a score stands among all nodes' scores. `query` has indices into `queries`."""

    def scores(self, queries: Queries, query: np.ndarray, node: np.ndarray) -> np.ndarray:
        """Return the score of each `node` as the missing end of its `query`."""

    def ahead(self, queries: Queries, query: np.ndarray, level: np.ndarray) -> np.ndarray:
        """Return a row for each `level`: how many of all nodes score higher for its `query`, and how many equal."""


def link_inputs(
    scorer: LinkScorer,
    manifest: Manifest,
    files: LocalArrays,
    schedule: Schedule,
    metrics: RankingMetrics | None,
    split: str,
) -> dict[str, np.ndarray]:
    """Return a baseline's metric inputs for a split.

    The links are taken in the order of their sources, so that the known links are read once.
    """
    find_links, source = finder_in_windows(files.map(KNOWN_LINKS)), files.map(target_file(split, "node"))
    seeds, scores = Seeds(manifest, files, schedule, find_links), np.empty((len(source), 2))
    for rows in in_blocks(np.argsort(source), _AT_ONCE):
        links = seeds.for_step(Step(split, 0), rows)
        assert links.target is not None and links.relation is not None and links.negative is not None
        queries, ends = Queries(links.node, links.relation, links.time), np.column_stack([links.target, links.negative])
        found = scorer.scores(queries, np.arange(len(rows)).repeat(2), np.maximum(ends, 0).ravel())
        scores[rows] = np.where(ends < 0, -np.inf, found.reshape(ends.shape))
    if metrics is None:
        return {"scores": scores}
    link_filter = LinkFilter(manifest, files, find_links, ranks_own=metrics.both)
    return {"scores": scores} | _ranked(scorer, metrics, link_filter, files, split)


def _ranked(
    scorer: LinkScorer, metrics: RankingMetrics, link_filter: LinkFilter, files: LocalArrays, split: str
) -> dict[str, np.ndarray]:
    """Return the inputs of the ranking metrics for all links of a split."""
    names = ("node", "target", "relation", *["time"] * metrics.by_time)
    columns = {name: files.map(target_file(split, name)) for name in names}
    links, counts = SeedRows.of({"rows": np.empty(0, np.int64)} | columns), []
    for heads in metrics.directions:
        (queries, end), ahead = metrics.queries(links, heads=heads), np.empty((len(links.node), 2, 2), np.int64)
        # In this order, the known links are read once.
        for rows in in_blocks(np.lexsort(queries.columns[::-1]), _AT_ONCE):
            is_first = differs(*queries.take(rows).columns)
            distinct, query = queries.take(rows[is_first]), np.cumsum(is_first) - 1
            level, filtered = scorer.scores(distinct, query, end[rows]), link_filter.of(split, distinct)
            known, later = scorer.scores(distinct, filtered.query, filtered.node), filtered.is_later
            unknown = scorer.ahead(distinct, query, level) - count_ahead(filtered.query, known, query, level)
            listed = unknown + count_ahead(filtered.query[later], known[later], query, level)
            ahead[rows] = np.stack([unknown, listed], axis=1)
        counts.append(ahead)
    return metrics.inputs(links, counts)
