import numpy as np
import pytest
import torch
from torch_geometric import nn as pyg

from raygnn.device_ops.with_torch import TorchOps
from raygnn.models.builtin.base import model_named
from raygnn.models.ops.block import Block
from raygnn.models.ops.dropout import dropout_mask
from raygnn.sampling.neighbors.subgraphs import SubgraphSampler
from raygnn.training.data.loading import Loader
from raygnn.training.data.staging import Staging
from tests.support.graphs import make_store, untidy_graph


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gcn", "gin"])
def test_a_sampled_sum_estimates_the_whole_one(tmp_path, name):
    graph = untidy_graph(nodes=20, edges=200)
    graph["x"] = np.abs(graph["x"])
    store = make_store(tmp_path, graph, 2)
    conv = {"gcn": pyg.GCN, "gin": pyg.GIN}[name](6, 4, 1).convs[0].requires_grad_(False)
    for parameter in conv.parameters():
        parameter.abs_()  # With nothing negative, GIN's inner ReLU is linear, so the mean is exact.
    subgraph_sampler, loader, total = SubgraphSampler(store.view()), Loader(store.view(), 0, degrees=True), 0
    for key in range(600):
        batch = loader.batch(subgraph_sampler.subgraph({0: store.global_id()}, [3], key), Staging(torch.device("cpu")))
        total += model_named(name).sampled_layer(conv, batch.nodes[0].x, Block.within(0, batch), None)
    whole = conv(torch.as_tensor(graph["x"]), torch.as_tensor(graph["edge_index"]))
    torch.testing.assert_close(total / 600, whole, rtol=0.04, atol=0)


@pytest.mark.parametrize("width", [1, 4, 37])
def test_dropout_is_the_same_with_and_without_the_kernel(width):
    ids = torch.tensor([0, 5, 2**40, 5, 123456789])
    mask = dropout_mask(ids, width, 0.3, 2**62 + 11)
    assert torch.equal(mask, TorchOps().dropout_mask(ids, width, 0.3, 2**62 + 11))
    assert torch.equal(mask[1], mask[3])


def test_dropout_drops_its_share_independently():
    one, other = (dropout_mask(torch.arange(4000), 64, 0.3, key) for key in (1, 2))
    assert one.mean() == pytest.approx(1, abs=0.01)
    for a, b in ((one, other), (one[1:], one[:-1]), (one[:, 1:], one[:, :-1])):
        assert ((a == 0) & (b == 0)).float().mean() == pytest.approx(0.09, abs=0.004)
