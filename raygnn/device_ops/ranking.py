"""Rank a tile of float32 scores with the results of float64, in torch. `models.cpu.ranking` does the same on a CPU."""

from typing import NamedTuple

import torch
from torch import Tensor


class Tile(NamedTuple):
    """The scores of some queries for some candidates. Those that are filtered out have minus infinity."""

    scores: Tensor
    error: Tensor
    """For each query, a bound on how far its scores are from `exact_dots`."""
    query: Tensor
    keys: Tensor


def exact_dots(left: Tensor, right: Tensor) -> Tensor:
    """Return the dot product of each pair of rows, rounded to float32 only at the end."""
    return (left.double() * right.double()).sum(dim=1).float()


def count(tile: Tile, indptr: Tensor, level: Tensor, ahead: Tensor) -> None:
    """Add to each link's row of `ahead` how many of its query's scores are above its `level`, and how many equal it.

    Query `q` of the tile has the links from `indptr[q]` up to `indptr[q + 1]`.
    """
    first, step = int(indptr[0]), len(tile.query)
    for number, rows in enumerate(torch.repeat_interleave(indptr.diff()).split(step)):
        links = slice(first + number * step, first + number * step + len(rows))
        scores, own = tile.scores[rows], level[links, None]
        scores = _refined(scores, (scores - own).abs_() <= tile.error[rows, None], tile.query[rows], tile.keys)
        ahead[links] += torch.stack([(scores > own).sum(dim=1), (scores == own).sum(dim=1)], dim=1)


def keep_best(tile: Tile, ids: Tensor, best: Tensor, best_ids: Tensor) -> None:
    """Update each query's `best` scores and their ids, in any order. Of equal scores, the lower of `ids` wins."""
    least = best.amin(dim=1) - tile.error
    scores = _refined(tile.scores, tile.scores >= least[:, None], tile.query, tile.keys)
    places = _without_ties(scores, ids).topk(min(best.shape[1], len(ids))).indices
    joined_ids, order = torch.cat([best_ids, ids[places]], dim=1).sort(dim=1)
    joined = torch.cat([best, scores.gather(1, places)], dim=1).gather(1, order)
    order = (joined + 0.0).argsort(dim=1, descending=True, stable=True)[:, : best.shape[1]]
    best[:], best_ids[:] = joined.gather(1, order), joined_ids.gather(1, order)


def _refined(scores: Tensor, is_close: Tensor, query: Tensor, keys: Tensor) -> Tensor:
    """Return the scores, with exact ones where they are close to mattering."""
    is_close &= scores > -torch.inf
    if int(is_close.sum()) * query.shape[1] > scores.numel():
        return torch.where(is_close, (query.double() @ keys.double().t()).float(), scores)
    rows, columns = torch.where(is_close)
    scores[rows, columns] = exact_dots(query[rows], keys[columns])
    return scores


def _without_ties(scores: Tensor, ids: Tensor) -> Tensor:
    """Return integers in the order of the scores. Of equal ones, that of the lowest id is the largest."""
    bits = (scores + 0.0).view(torch.int32).long()
    return (torch.where(bits < 0, bits ^ (2**31 - 1), bits) << 32) - ids.argsort().argsort()
