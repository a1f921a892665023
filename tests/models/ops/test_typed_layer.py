from itertools import accumulate

import numpy as np
import pytest
import torch

from raygnn import TypedGNN
from raygnn.models.batch import Batch, EdgeBatch, NodeBatch
from raygnn.models.cpu.pointers import RowPointers
from raygnn.models.dims import ModelDims
from raygnn.models.networks import HeterogeneousNetwork

COUNTS, WIDTHS = [30, 17], [5, 3]


def random_edges(random, count, attr_width, relations):
    source_type, target_type = random.integers(2, size=2).tolist()
    indptr = np.searchsorted(np.sort(random.integers(COUNTS[target_type], size=count)), range(COUNTS[target_type] + 1))
    indptr, source = torch.tensor(indptr).int(), torch.tensor(random.integers(COUNTS[source_type], size=count)).int()
    attr = torch.randn(count, attr_width) if attr_width else None
    relation = torch.tensor(random.integers(relations, size=count)) if relations else None
    return EdgeBatch(indptr, source, [count] * 2, indptr.diff(), source_type, target_type, attr, relation=relation)


@pytest.mark.parametrize(
    ("conv", "relations"),
    [
        *((conv, [0] * 7) for conv in ("sage", "gat", "hgt", "rgcn", "compgcn")),
        *((conv, [4, 0, 2, 0, 30, 1, 0]) for conv in ("sage", "rgcn", "compgcn")),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_common_rare_and_empty_edge_types_give_the_plain_modules_outputs_and_gradients(conv, relations, seed):
    random, attr_widths = np.random.default_rng(seed), [0, 2, 0, 0, 2, 0, 0]
    torch.manual_seed(seed)
    edges = [
        random_edges(random, *each) for each in zip([90, 60, 0, 1, 9, 12, 16], attr_widths, relations, strict=True)
    ]
    names = [
        ("ab"[each.source_type], f"{'rev_' * (at % 2)}r{at}", "ab"[each.target_type]) for at, each in enumerate(edges)
    ]
    x = dict(zip("ab", map(torch.randn, COUNTS, WIDTHS), strict=True))
    widths, options = (
        dict(zip("ab", WIDTHS, strict=True)),
        {"heads": 2, "bases": seed or None, "edge_relations": relations},
    )
    options |= {"norm": "layer", "residual": True} if seed == 2 else {}
    module = TypedGNN(conv, widths, names, attr_widths, 8, 2, 3, "ab", **options)
    network = HeterogeneousNetwork(module, ModelDims(["a", "b"], WIDTHS, [0, 0], names, attr_widths, [], [0, 1], 3))
    nodes = [NodeBatch(RowPointers.to(h) if seed else h, [len(h)] * 3, torch.arange(len(h))) for h in x.values()]

    def with_gradients(outputs):
        out = torch.cat(list(outputs.values()))
        return out, torch.autograd.grad(out.square().sum(), list(module.parameters()), materialize_grads=True)

    by_name = dict(zip(names, edges, strict=True)).items()
    spans = zip(by_name, accumulate((max(1, count) for count in relations), initial=0), strict=False)
    edge_type = {name: first + e.relation for (name, e), first in spans if e.relation is not None}
    plain = module(x, {name: e.edge_index for name, e in by_name}, {name: e.attr for name, e in by_name}, edge_type)
    found = network(Batch(nodes, edges, None, 0, 0))
    torch.testing.assert_close(with_gradients(found), with_gradients(plain), atol=1e-4, rtol=1e-4)
