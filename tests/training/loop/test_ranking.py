"""Ranks and best targets against float64 in NumPy, on embeddings that float32's rounding would misplace."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from raygnn.device_ops import ranking as on_device
from raygnn.sampling.schedule.link_filter import Filtered, Queries
from raygnn.training.loop import ranking
from raygnn.training.loop.ranking import Ranking
from raygnn.training.loop.steps import Candidates
from raygnn.training.precision import full_float32
from tests.support.rings import ThreadRing

NODES, LINKS, WIDTH, K = 1500, 40, 32, 5
GLOBAL_ID = np.random.default_rng(0).permutation(NODES)
SOURCE = np.arange(LINKS) // 2 * 7
TARGET = SOURCE + 1 + np.arange(LINKS) % 2


def embeddings(kind):
    random = np.random.default_rng(0)
    rows = random.standard_normal((NODES, WIDTH), np.float32)
    if kind == "near ties":  # Each has ten exact copies, and ten that differ in their last bits.
        rows = rows[np.arange(NODES) % 75]
        rows[NODES // 2 :] *= 1 + np.float32(2**-23) * random.integers(-2, 3, (NODES // 2, WIDTH)).astype(np.float32)
    return {"collapsed": rows[:1].repeat(NODES, axis=0), "tiny": rows * np.float32(1e-22)}.get(kind, rows)


def left_out(queries):
    """Node `n` links to the five nodes from `n` on, and to the last two of them only later."""
    query, offset = np.divmod(np.arange(5 * len(queries.node)), 5)
    return Filtered(query, queries.node[query] + offset, offset > 2)


def expected(rows):
    scores = (rows[SOURCE, None].astype(np.float64) * rows).sum(axis=2).astype(np.float32)
    level, offset = scores[np.arange(LINKS), TARGET, None], np.arange(NODES) - SOURCE[:, None]
    unknown, listed = (np.where((offset >= 0) & (offset < known), -np.inf, scores) for known in (5, 3))
    ahead = [[(each > level).sum(axis=1), (each == level).sum(axis=1)] for each in (unknown, listed)]
    best = GLOBAL_ID[np.argsort(-unknown[:, GLOBAL_ID], axis=1, kind="stable")[:, :K]]
    return np.transpose(ahead, (2, 0, 1)), best, np.take_along_axis(unknown, best, axis=1)


def found(rows, trainers, links=LINKS, device="cpu"):
    def on_rank(ring):
        nodes = np.arange(NODES)[ring.rank :: trainers][::-1].copy()
        own, candidates = np.arange(links)[ring.rank :: trainers], Candidates(nodes, torch.from_numpy(rows[nodes]))
        ranked = Ranking(candidates, lambda each: each, GLOBAL_ID, ring, torch.device(device), lambda: None)
        query, queries = torch.from_numpy(rows[SOURCE[own]]).to(device), Queries(SOURCE[own], 0 * own)
        with torch.autocast(device, torch.bfloat16):
            return own, ranked.ahead(query, queries, TARGET[own], left_out), *ranked.top(query, queries, K, left_out)

    with ThreadPoolExecutor(trainers) as threads:
        own, *results = map(np.concatenate, zip(*threads.map(on_rank, ThreadRing.of(trainers)), strict=True))
    return [each[np.argsort(own)] for each in results]


@pytest.mark.parametrize("kernels", ["numba", "torch"])
@pytest.mark.parametrize("kind", ["plain", "near ties", "collapsed", "tiny"])
@pytest.mark.parametrize(("trainers", "at_once"), [(1, 2**20), (1, 4100), (3, 7000)])
def test_the_results_are_those_of_float64_however_the_work_is_cut(monkeypatch, kernels, kind, trainers, at_once):
    monkeypatch.setattr(ranking, "_SCORES_AT_ONCE", at_once)
    if kernels == "torch":
        monkeypatch.setattr(ranking, "kernels_for", lambda device: on_device)
    rows = embeddings(kind)
    with full_float32():  # It restores the setting.
        torch.set_float32_matmul_precision("medium" if trainers == 1 else "highest")
        for ours, theirs in zip(found(rows, trainers), expected(rows), strict=True):
            np.testing.assert_array_equal(ours, theirs)


def test_links_with_one_query_share_a_product(monkeypatch):
    products, multiply = [], torch.mm
    monkeypatch.setattr(
        torch, "mm", lambda left, right, out: products.append(len(left)) or multiply(left, right, out=out)
    )
    found(embeddings("plain"), 1)
    assert products[0] == len(set(SOURCE))


@pytest.mark.parametrize("links", [0, 1])
def test_a_trainer_can_rank_no_links(links):
    rows = embeddings("plain")
    for ours, theirs in zip(found(rows, 2, links), expected(rows), strict=True):
        np.testing.assert_array_equal(ours, theirs[:links])
