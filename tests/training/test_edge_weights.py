"""`gcn` uses edge weights as PyG's `GCN` does, in every way of running it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch_geometric.nn import GCN

from raygnn.models.builtin.gcn import Gcn
from raygnn.models.ops.block import Block
from raygnn.sampling.neighbors.subgraphs import SubgraphSampler
from raygnn.sampling.samplers.base import UNIFORM
from raygnn.sampling.samplers.weighted import IMPORTANCE
from raygnn.training.data.loading import Loader
from raygnn.training.data.staging import Staging
from tests.support.graphs import make_store, untidy_graph


def weighted_graph(**sizes):
    """Some weights are 0, among them all of one node's, with its self loop."""
    graph = untidy_graph(**sizes)
    source, target = graph["edge_index"]
    weight = np.random.default_rng(1).lognormal(size=len(source)).astype(np.float32)
    weight[::7] = weight[target == target[1]] = 0
    return graph | {"edge_weight": weight}


@pytest.mark.parametrize(
    ("training", "layerwise", "uses_weights"),
    [
        ({"num_neighbors": [-1, -1]}, False, True),
        ({"num_neighbors": [50, 50]}, True, True),
        ({"mode": "full_graph", "remote_neighbors": "communicate"}, True, True),
        ({"num_neighbors": [-1, -1]}, True, False),
    ],
)
def test_gcn_equals_plain_pyg(ranks, tmp_path, training, layerwise, uses_weights):
    graph, model = weighted_graph(), {"name": "gcn", "hidden": 8, "dropout": 0, "edge_weight": uses_weights}
    training = training | {"epochs": 20, "shards": 2, "lr": 0.01}
    ours = ranks.train(make_store(tmp_path, graph, 2), 2, layerwise=layerwise, model=model, training=training)

    x, edge_index, y, train = (torch.as_tensor(graph[name]) for name in ("x", "edge_index", "y", "train_idx"))
    weight = torch.as_tensor(graph["edge_weight"]) if uses_weights else None
    torch.manual_seed(0)
    plain = GCN(6, 8, 2, 3)
    optimizer, losses = torch.optim.Adam(plain.parameters(), 0.01), []
    for _ in range(20):
        optimizer.zero_grad()
        loss = F.cross_entropy(plain(x, edge_index, weight)[train], y[train])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(ours.losses, losses, atol=1e-5)
    np.testing.assert_allclose(ours.scores, plain(x, edge_index, weight).softmax(dim=1).detach(), atol=1e-4)


@pytest.mark.slow
def test_both_ways_of_sampling_are_unbiased_and_that_by_weight_varies_less(tmp_path):
    graph = weighted_graph(nodes=20, edges=200)
    graph["x"] = np.abs(graph["x"])
    store, conv = make_store(tmp_path, graph, 2), GCN(6, 4, 1).convs[0].requires_grad_(False)
    conv.lin.weight.abs_()
    whole = conv(*(torch.as_tensor(graph[name]) for name in ("x", "edge_index", "edge_weight")))
    loader, variances = Loader(store.view(), 0, degrees=True, weighted=True), []
    for sampler in (UNIFORM, IMPORTANCE):
        subgraph_sampler, outputs = SubgraphSampler(store.view(), sampler), []
        for key in range(500):
            batch = loader.batch(
                subgraph_sampler.subgraph({0: store.global_id()}, [3], key), Staging(torch.device("cpu"))
            )
            outputs.append(Gcn().sampled_layer(conv, batch.nodes[0].x, Block.within(0, batch), None))
        variance, mean = torch.var_mean(torch.stack(outputs), dim=0)
        assert ((mean - whole).abs() <= 4 * (variance / 500).sqrt() + 1e-5).all()
        variances.append(variance.mean())
    assert variances[1] < 0.7 * variances[0]
