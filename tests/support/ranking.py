"""The ranking metrics by brute force: each source's list is sorted, and every order of its ties is tried."""

from collections import defaultdict
from itertools import combinations, groupby

import numpy as np


def of_list(scored, k):
    """Return the recall, NDCG and average precision at `k` of some pairs of a score and whether it is a link."""
    links, place, before, totals = sum(is_link for _, is_link in scored), 0, 0, np.zeros(3)
    for _, tie in groupby(sorted(scored, reverse=True), key=lambda each: each[0]):
        flags, orders = [is_link for _, is_link in tie], []
        for places in combinations(range(place + 1, place + len(flags) + 1), sum(flags)):
            hits = [(1, 1 / np.log2(at + 1), count / at) for count, at in enumerate(places, before + 1) if at <= k]
            orders.append(np.sum([(0, 0, 0), *hits], axis=0))
        totals, place, before = totals + np.mean(orders, axis=0), place + len(flags), before + sum(flags)
        if place >= k:
            break
    return totals / [links, sum(1 / np.log2(at + 2) for at in range(min(k, links))), min(k, links)]


def ranking_metrics(
    score,
    links,
    split,
    nodes,
    cutoffs,
    *,
    both=False,
    undirected=False,
    by_time=False,
    repeats=False,
    timed_scores=False,
):
    """Return every ranking metric of a split.

    `links` has each split's tuples of source, relation, target and time. `score(node, relation, other, heads)` scores
    `other` as a target, or as a source. `nodes` has the sources and the targets, or one list if they have one type.
    With `timed_scores`, `score` also takes the link's time.
    """

    def score_at(time, *pair):
        return score(*pair, time) if timed_scores else score(*pair)

    def both_ways(some):
        return {*some, *((target, relation, source, time) for source, relation, target, time in some if undirected)}

    def ends(splits, node, relation, time, heads=False):
        some = [each[2::-1] + each[3:] if heads else each for name in splits for each in every[name]]
        return {each[2] for each in some if each[:2] == (node, relation) and time in (None, each[3])}

    def rivals(splits, node, relation, time, heads=False):
        known = ends(splits, node, relation, time if repeats else None, heads)
        known |= {node} if len(nodes) == 1 and not both else set()
        return [
            score_at(time, node, relation, other, heads) for other in nodes[0 if heads else -1] if other not in known
        ]

    def rank(node, relation, end, time, heads):
        others, own = np.array(rivals(links, node, relation, time, heads)), score_at(time, node, relation, end, heads)
        return 1 + np.sum(others > own) + np.sum(others == own) / 2

    every = {name: both_ways(some) for name, some in links.items()}
    tails = [rank(source, relation, target, time, False) for source, relation, target, time in links[split]]
    heads = [rank(target, relation, source, time, True) for source, relation, target, time in links[split] if both]
    ranks, lists = np.array(tails + heads), defaultdict(set)
    for source, relation, target, time in every[split]:
        lists[source, relation, time if by_time else None].add(target)
    found = {"mrr": np.mean(1 / ranks)}
    seen = [name for name in links if repeats or (name, split) != ("test", "val")]
    for k in cutoffs:
        by_source = defaultdict(list)
        for (source, relation, time), targets in lists.items():
            scored = [(each, False) for each in rivals(seen, source, relation, time)]
            scored += [(score_at(time, source, relation, target, False), True) for target in targets]
            by_source[source].append(of_list(scored, k))
        means = np.mean([np.mean(each, axis=0) for each in by_source.values()], axis=0)
        found |= {f"{name}@{k}": mean for name, mean in zip(("source_recall", "ndcg", "map"), means, strict=True)}
        found |= {f"recall@{k}": np.mean(np.array(tails) <= k), f"hits@{k}": np.mean(ranks <= k)}
    return found
