"""Scores a shard's links against their negatives."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from raygnn.models.batch import SeedBatch
from raygnn.models.decoders import LinkDecoder


def link_scores(
    decoder: LinkDecoder,
    query: Tensor,
    keys: Tensor,
    seeds: SeedBatch,
    true: Tensor,
    negative: Tensor | None,
    shared: Tensor | None,
    in_shard: Tensor | None = None,
) -> Tensor:
    """Return a row for each link: the score of its `true` end, then those of the nodes that take that end's place.

    `true`, `negative` and `shared` are rows of `keys`. A missing negative scores minus infinity.
    """
    ends = keys.index_select(0, true)
    columns = [decoder.logit((query * ends).sum(dim=1, keepdim=True))]
    if negative is not None and negative.shape[1]:
        products = (query[:, None] * _rows(keys, negative.clamp(min=0))).sum(dim=2)
        columns.append(decoder.logit(products).masked_fill(negative < 0, -math.inf))
    if shared is not None:
        columns.append(decoder.logit(_by_group(query, _rows(keys, shared), seeds)))
    if in_shard is not None:
        columns.append(decoder.logit(query @ ends.t()).masked_fill(~in_shard, -math.inf))
    scores = torch.cat(columns, dim=1)
    return scores if seeds.history is None else scores + _history_terms(decoder, seeds)


def _history_terms(decoder: LinkDecoder, seeds: SeedBatch) -> Tensor:
    """Return what the earlier edges of each scored pair add to its score. It is 0 for a pair that has none."""
    assert seeds.history_place is not None and seeds.relation is not None
    terms = F.pad(decoder.history(seeds.history), (0, 0, 0, 1))
    return _rows(terms.flatten(), seeds.history_place.long() * terms.shape[1] + seeds.relation[:, None])


def _by_group(query: Tensor, keys: Tensor, seeds: SeedBatch) -> Tensor:
    """Multiply each link's query by its group's keys, with one matrix product for each group."""
    if seeds.members is None or seeds.slot is None:
        return torch.bmm(query.unflatten(0, (len(keys), -1)), keys.mT).flatten(0, 1)
    return torch.bmm(_rows(query, seeds.members), keys.mT).flatten(0, 1).index_select(0, seeds.slot)


def _rows(table: Tensor, index: Tensor) -> Tensor:
    """Return `table[index]`. Unlike that, its gradient is summed in a fixed order on a CPU."""
    return table.index_select(0, index.flatten()).unflatten(0, index.shape)
