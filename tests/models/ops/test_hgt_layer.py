"""`hgt` against PyG's `HGTConv`."""

from contextlib import nullcontext

import pytest
import torch

from raygnn import TypedGNN
from raygnn.device_ops.selection import without_numba
from raygnn.models.ops import hgt_layer

COUNTS = {"a.b": 40, "keys": 25, "only a source": 7}  # PyG could use neither of the first two as a name.


@pytest.mark.parametrize("way", [nullcontext, without_numba], ids=["numba", "as on a GPU"])
@pytest.mark.parametrize("relations", [3, 60])
def test_a_layer_is_an_hgtconv_however_many_relations_there_are(monkeypatch, relations, way):
    torch.manual_seed(0)
    names, calls = list(COUNTS), []
    triples = [(names[at % 3], f"r{at}", names[at % 2]) for at in range(relations)]
    sizes = [0 if at == 1 else 180 // relations for at in range(relations)]
    edge_index = {
        each: torch.stack([torch.randint(COUNTS[name], (size,)) for name in each[::2]])
        for each, size in zip(triples, sizes, strict=True)
    }
    (layer,) = TypedGNN("hgt", dict.fromkeys(names, 3), triples, [0] * relations, 8, 1, 2, names, heads=2).layers
    x = {name: torch.randn(count, 8, requires_grad=True) for name, count in COUNTS.items()}
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.5)

    def with_gradients(outputs):
        out = torch.cat(list(outputs))
        return out, torch.autograd.grad(out.square().mean(), [*x.values(), *layer.parameters()], materialize_grads=True)

    (conv,), by_edges = layer.convs, hgt_layer.hgt_conv
    by_index = dict(zip(conv.node_types, x.values(), strict=True))
    theirs = conv(by_index, dict(zip(conv.edge_types, edge_index.values(), strict=True)))
    monkeypatch.setattr(hgt_layer, "hgt_conv", lambda *given: calls.append(1) or by_edges(*given))
    with way():
        ours = with_gradients(layer(x, edge_index, None, {}).values())
    torch.testing.assert_close(ours, with_gradients([*theirs.values(), x["only a source"]]), atol=1e-5, rtol=1e-4)
    assert bool(calls) == (relations == 60), "HGTConv would copy every source for each relation"
