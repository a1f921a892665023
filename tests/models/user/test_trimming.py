"""A user's module that computes only the rows that are needed gives what it does on the whole sampled subgraph."""

import re

import numpy as np
import pytest
import torch
from torch_geometric.data import HeteroData

from raygnn.models.building import build_network
from raygnn.sampling.schedule.steps import Step
from raygnn.training.data.loading import Loader
from raygnn.training.data.staging import Staging
from tests.support import trimmed_models
from tests.support.graphs import make_store, untidy_graph
from tests.support.ranks import setup_for
from tests.support.shops import shop

CPU = torch.device("cpu")


def own(name, module="trimmed_models", **args):
    return {"import": f"tests.support.{module}:{name}", "args": args}


def basic(name, **args):
    return {"import": f"torch_geometric.nn:{name}", "args": {"hidden_channels": 8, "num_layers": 3, **args}}


def two_types():
    data, graph = HeteroData(), untidy_graph()
    data["a"].x, data["b"].x = torch.as_tensor(graph["x"]).split([40, 50])
    data["b"].y = torch.arange(50) % 3
    data["a", "r", "b"].edge_index = data["b", "s", "a"].edge_index = torch.as_tensor(graph["edge_index"] % 40)
    return data


def shop_with_features():
    data = shop(columns=True)
    data["user"].x = torch.rand(24, 3, generator=torch.Generator().manual_seed(0))
    del data["user", "buys", "item"].edge_label
    return data


@pytest.fixture(scope="module")
def store_of(tmp_path_factory):
    random, folder, stores = np.random.default_rng(0), tmp_path_factory.mktemp("stores"), {}
    columns = {"edge_weight": random.random(420, np.float32), "edge_attr": random.random((420, 2), np.float32)}
    inputs = {
        "dense": {"arrays": untidy_graph()},
        "sparse": {"arrays": untidy_graph(sparse=True)},
        "columns": {"arrays": untidy_graph() | columns},
        "relations": {"arrays": untidy_graph() | {"edge_type": np.arange(420) % 3}},
        "integers": {"arrays": untidy_graph() | {"x": np.arange(90)[:, None] % 10}},
        "two types": {"data": two_types()},
        "shop": {"data": shop_with_features(), "undirected": True},
    }
    return lambda name: stores.get(name) or stores.setdefault(name, make_store(folder, **inputs[name]))


def network_and_batch(store, model, seeds=4):
    """Return the network as a trainer has it after its first call, and a sampled batch."""
    setup = setup_for(store, model=model | {"layers": 3}, training={"num_neighbors": [3, 2, 2], "batch_size": seeds})
    network = build_network(setup.model_config, setup.dims, 0)
    loader = Loader(store.view(), 0, degrees=False, indexed=network.takes_indexed_rows)
    batch = loader.load(store.sampler(setup.schedule).shard(Step("train", 0, 0), 0), 0, Staging(CPU)).batch
    network.eval()(batch)
    return network, batch, setup.model_config.trimming


def trimmed(network, batch):
    """Return the network's outputs, which must not come from the module's own forward."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(network, "_call_module", lambda batch: pytest.fail("It ran untrimmed"))
        return network(batch)


def with_gradients(network, outputs):
    loss = sum(each.sin().sum() for each in outputs.values())
    return outputs, torch.autograd.grad(loss, list(network.parameters()), allow_unused=True, materialize_grads=True)


TRIMMED = {
    "GraphSAGE": ("dense", basic("GraphSAGE"), 3),
    "GraphSAGE, sparse": ("sparse", basic("GraphSAGE", jk="max", norm="layer_norm", norm_kwargs={"mode": "node"}), 3),
    "GCN, weighted": ("columns", basic("GCN", jk="cat"), 3),
    "GIN": ("sparse", basic("GIN", jk="lstm"), 3),
    "GAT": ("dense", basic("GAT", heads=2), 3),
    "GATv2": ("sparse", basic("GAT", heads=2, v2=True), 3),
    "residual": ("dense", own("Residual"), 3),
    "on edges": ("columns", own("OnEdges"), 1),
    "embedding": ("integers", own("Looking", "own_models"), 2),
    "relations": ("relations", own("RelationalData", "own_models"), 0),
    "joined types": ("two types", own("Relational", "own_models"), 0),
    "Sequential": ("dense", own("sequential", "own_models", depth=2), 2),
    "to_hetero": ("shop", own("converted", "shops"), 7),
    "HeteroConv": ("shop", own("HeteroSums"), 12),
    **{
        kind: ("dense", own("steps", kind=kind), fused)
        for kind, fused in zip(trimmed_models.STEPS, (3, 3, 2, 2, 0, 5, 2), strict=True)
    },
}
"""For each model: its graph, its keys, and how many of its message-passing layers are fused."""


@pytest.mark.parametrize("name", TRIMMED)
def test_outputs_and_gradients_are_those_of_the_module_on_the_whole_subgraph(store_of, name):
    graph, model, fused = TRIMMED[name]
    network, batch, trimming = network_and_batch(store_of(graph), model)
    assert trimming.obstacle is None
    layers = [line.split()[0] for line in trimming.training.outline if line.endswith(" True")]
    assert sum(rows.method == "fused" for node, rows in trimming.training.needed.items() if node in layers) == fused
    for training in (True, False):
        network.train(training)
        found, expected = (with_gradients(network, out) for out in (trimmed(network, batch), network.untrimmed(batch)))
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


OBSTACLES = {
    "batch norm": r"extra \(BatchNorm1d\) depends on all",
    "graph-wise norm": r"extra \(LayerNorm\) depends on all",
    "gated mean": "mean depends on all",
    "node count": "truediv depends on all",
    "two hops": r"extra \(APPNP\) depends on more than",
    "degrees": r"extra \(Edges\) depends on more than",
    "padded": r"extra \(SAGEConv\) depends on more than",
    "by hand": "uses edge_index outside",
    "branch": "depends on the graph's values",
    "noise": "draws random numbers",
    "layer drop": "calls Random.random",
    "hook": "self.extra has a hook",
    "counter": "changes self.calls",
    "auxiliary value": "changes self.extra.kept",
    "global list": "changes SEEN",
    "print": "calls print",
    "log": "calls logging.getLogger",
    "no_grad": "calls torch",
    "own gradient": "calls torch.autograd",
    "alias": "other outputs",
    "frozen parameter": "other outputs",
}


@pytest.mark.parametrize("kind", OBSTACLES)
def test_a_module_whose_trace_would_do_something_else_is_not_trimmed(store_of, kind, capsys):
    trimming = setup_for(store_of("dense"), model=own("Between", kind=kind)).model_config.trimming
    assert trimming.training is None
    assert re.search(OBSTACLES[kind], trimming.obstacle)
    assert not trimmed_models.SEEN and "in forward" not in capsys.readouterr().out
