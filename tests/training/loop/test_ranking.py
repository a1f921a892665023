"""Ranks and best targets against float64 in NumPy, on embeddings that float32's rounding would misplace."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from raygnn.training.loop import ranking
from raygnn.training.loop.ranking import Ranking
from raygnn.training.loop.steps import Candidates
from raygnn.training.precision import full_float32
from tests.support.rings import ThreadRing

NODES, LINKS, WIDTH, K = 1500, 40, 32, 5


def embeddings(kind):
    random = np.random.default_rng(0)
    rows = random.standard_normal((NODES, WIDTH), np.float32)
    if kind == "near ties":  # Each has ten exact copies, and ten that differ in their last bits.
        rows = rows[np.arange(NODES) % 75]
        rows[NODES // 2 :] *= 1 + np.float32(2**-23) * random.integers(-2, 3, (NODES // 2, WIDTH)).astype(np.float32)
    return {"collapsed": rows[:1].repeat(NODES, axis=0), "tiny": rows * np.float32(1e-22)}.get(kind, rows)


def known_targets(source, relation, held_out):
    """Node `n` links to `n + 1`."""
    return np.arange(len(source)), source + 1


def expected(rows, source):
    scores = (rows[source, None].astype(np.float64) * rows).sum(axis=2).astype(np.float32)
    level = scores[np.arange(LINKS), source + 1, None]
    scores[np.arange(LINKS), source] = scores[np.arange(LINKS), source + 1] = -np.inf
    best = np.argsort(-scores, axis=1, kind="stable")[:, :K]
    ranks = 1 + (scores > level).sum(axis=1) + (scores == level).sum(axis=1) / 2
    return ranks, np.hstack([best, np.take_along_axis(scores, best, axis=1)])


def found(rows, source, trainers):
    def on_rank(ring):
        nodes, own = np.arange(NODES)[ring.rank :: trainers][::-1].copy(), np.array_split(source, trainers)[ring.rank]
        seeds, query = SimpleNamespace(known_targets=known_targets), torch.from_numpy(rows[own])
        ranked = Ranking(Candidates(nodes, torch.from_numpy(rows[nodes])), seeds, ring, True, lambda: None)
        with torch.autocast("cpu", torch.bfloat16):
            return ranked.ranks(query, own, 0 * own, own + 1), ranked.top(query, own, 0 * own, K)

    with ThreadPoolExecutor(trainers) as threads:
        return map(np.concatenate, zip(*threads.map(on_rank, ThreadRing.of(trainers)), strict=True))


@pytest.mark.parametrize("kind", ["plain", "near ties", "collapsed", "tiny"])
@pytest.mark.parametrize(("trainers", "at_once"), [(1, 2**20), (1, 4100), (3, 7000)])
def test_the_results_are_those_of_float64_however_the_work_is_cut(monkeypatch, kind, trainers, at_once):
    monkeypatch.setattr(ranking, "_SCORES_AT_ONCE", at_once)
    rows, source = embeddings(kind), np.arange(LINKS) * 7
    with full_float32():  # It restores the setting.
        torch.set_float32_matmul_precision("medium" if trainers == 1 else "highest")
        for ours, theirs in zip(found(rows, source, trainers), expected(rows, source), strict=True):
            np.testing.assert_array_equal(ours, theirs)


def test_few_scores_are_computed_again(monkeypatch):
    again, exact = [], ranking._exact_dots
    monkeypatch.setattr(ranking, "_exact_dots", lambda left, right: again.append(len(left)) or exact(left, right))
    rows = torch.from_numpy(embeddings("plain"))
    level = exact(rows[:LINKS], rows[1 : LINKS + 1])[:, None]
    ranking._dots(rows[:LINKS], rows, lambda scores: (scores - level).abs())
    assert LINKS <= sum(again) < 2 * LINKS


def test_a_trainer_can_rank_no_links():
    none, rows = np.empty(0, np.int64), torch.from_numpy(embeddings("plain"))
    seeds, (ring,) = SimpleNamespace(known_targets=known_targets), ThreadRing.of(1)
    ranked = Ranking(Candidates(np.arange(NODES), rows), seeds, ring, True, lambda: None)
    assert ranked.ranks(rows[:0], none, none, none).shape == (0,)
