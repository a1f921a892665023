"""A user's module that computes only the rows that are needed gives what it does on the whole sampled subgraph."""

import gc
import re
import weakref
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch_geometric.data import HeteroData

from raygnn.device_ops.selection import without_numba
from raygnn.jobs.trials.trimming import try_trimming
from raygnn.models.building import build_network
from raygnn.models.config import ModelConfig
from raygnn.models.dims import ModelDims
from raygnn.models.ops.dropout import dropout_mask
from raygnn.models.user.errors import ModelError
from raygnn.models.user.trimming.subgraph import Subgraph
from raygnn.sampling.schedule.steps import Step
from raygnn.training.data.loading import Loader
from raygnn.training.data.staging import Staging
from tests.support import trimmed_models
from tests.support.graphs import make_store, untidy_graph
from tests.support.ranks import setup_for
from tests.support.shops import shop
from tests.support.trimmed_models import SETTINGS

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


def network_and_batch(store, model, run=True, seeds=4):
    """Return the network as a trainer has it after its first call, and a sampled batch."""
    setup = setup_for(store, model=model | {"layers": 3}, training={"num_neighbors": [3, 2, 2], "batch_size": seeds})
    network = build_network(setup.model_config, setup.dims, 0)
    loader = Loader(store.view(), 0, degrees=False, indexed=network.takes_indexed_rows)
    batch = loader.load(store.sampler(setup.schedule).shard(Step("train", 0, 0), 0), 0, Staging(CPU)).batch
    if run:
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
    for training, kernels in ((True, nullcontext), (False, nullcontext), (True, without_numba)):  # last as on a GPU
        with kernels():
            found = with_gradients(network, trimmed(network.train(training), batch))
        torch.testing.assert_close(found, with_gradients(network, network.untrimmed(batch)), atol=2e-5, rtol=1e-4)
        with kernels(), torch.autocast("cpu", torch.bfloat16):
            expected = network.untrimmed(batch)
            torch.testing.assert_close(trimmed(network, batch), expected, atol=0.1, rtol=0.05, check_dtype=False)


OBSTACLES = {
    "batch norm": r"extra \(BatchNorm1d\) normalises across nodes",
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
    "statistics": "changes self.extra.mean",
    "global list": "changes SEEN",
    "print": "calls print",
    "log": "calls logging.getLogger",
    "no_grad": "calls torch",
    "own gradient": "calls torch.autograd",
    "alias": "other outputs",
    "frozen parameter": "other outputs",
}


def decided(import_path, **args):
    config = ModelConfig(import_path, {"in_channels": 16, "out_channels": 2, **args})
    return try_trimming(config, ModelDims.plain(), trains=True)


@pytest.mark.parametrize("kind", OBSTACLES)
def test_a_module_whose_trace_would_do_something_else_is_not_trimmed(kind, capsys):
    trimming = decided("tests.support.trimmed_models:Between", kind=kind)
    assert trimming.training is None
    assert re.search(OBSTACLES[kind], trimming.obstacle)
    assert not trimmed_models.SEEN and "in forward" not in capsys.readouterr().out


def test_batch_norm_is_trimmed_in_evaluation(store_of):
    network, batch, trimming = network_and_batch(store_of("dense"), basic("GraphSAGE", norm="batch_norm"))
    assert trimming.training is None
    network.train()(batch)
    torch.testing.assert_close(trimmed(network.eval(), batch), network.untrimmed(batch))


def test_each_layer_computes_only_the_rows_that_the_next_needs(store_of, monkeypatch):
    network, batch, _ = network_and_batch(store_of("dense"), own("Residual"))
    rows, layer_norm = [], torch.nn.functional.layer_norm
    monkeypatch.setattr(torch.nn.functional, "layer_norm", lambda x, *rest: rows.append(len(x)) or layer_norm(x, *rest))
    network(batch)
    assert rows == batch.nodes[0].hop_ends[2::-1] and len(set(batch.nodes[0].hop_ends)) == 4


def test_values_that_change_between_steps_are_not_frozen(store_of, monkeypatch):
    network, batch, _ = network_and_batch(store_of("dense"), own("Between", kind="settings"))
    outputs = [trimmed(network, batch)[0]]
    for change, *place in ((setattr, network.module, "temperature"), (monkeypatch.setitem, SETTINGS, "slope")):
        change(*place, 0.5)
        outputs.append(trimmed(network, batch)[0])
        torch.testing.assert_close(outputs[-1], network.untrimmed(batch)[0])
        assert not torch.allclose(*outputs[-2:])

    network.module.kind = "gated mean"
    with pytest.warns(UserWarning, match="ran untrimmed on a trainer: its forward now runs other operations"):
        assert torch.equal(network(batch)[0], network.untrimmed(batch)[0])


@pytest.mark.parametrize("change", [{"mode": "graph"}, {"training": True}], ids=["graph-wise norm", "batch norm"])
def test_a_layer_that_is_changed_to_mix_nodes_runs_untrimmed(store_of, change):
    kind = "node-wise norm" if "mode" in change else "batch norm"
    network, batch, _ = network_and_batch(store_of("dense"), own("Between", kind=kind))
    network.module.extra.eps *= 2
    before = trimmed(network, batch)[0]
    vars(network.module.extra).update(change)
    with pytest.warns(UserWarning, match="ran untrimmed on a trainer: .* layers with other settings"):
        after = network(batch)[0]
    assert torch.equal(after, network.untrimmed(batch)[0]) and not torch.allclose(before, after)


def test_evaluation_follows_the_running_statistics(store_of):
    network, batch, _ = network_and_batch(store_of("dense"), own("Between", kind="scaled"))
    network.train()(batch)
    torch.testing.assert_close(trimmed(network.eval(), batch), network.untrimmed(batch))


def test_a_change_through_data_is_kept_though_it_did_nothing_on_trial(store_of):
    network, batch, _ = network_and_batch(store_of("dense"), own("Between", kind="clamped"))
    network.module.a.lin_l.bias.data.fill_(1000)
    torch.testing.assert_close(trimmed(network, batch), network.untrimmed(batch), atol=1e-4, rtol=1e-4)


def test_squeeze_keeps_the_row_of_a_single_seed(store_of):
    network, batch, _ = network_and_batch(store_of("dense"), own("Squeezing"), seeds=1)
    torch.testing.assert_close(trimmed(network, batch), network.untrimmed(batch))


def test_an_error_shows_the_users_own_line(store_of):
    network, batch, _ = network_and_batch(store_of("integers"), own("Looking", "own_models", rows=2), run=False)
    with pytest.raises(ModelError, match=r"(?s)self\.table\(x\[:, 0\]\).*IndexError"):
        network(batch)


def test_a_batch_is_freed_without_the_garbage_collector(store_of):
    network, batch, _ = network_and_batch(store_of("dense"), own("Residual"))
    gc.disable()
    try:
        for forward in (network.train(), network.untrimmed):
            forward(copy := replace(batch))
            left = weakref.ref(copy)
            del copy
            assert left() is None
    finally:
        gc.enable()


def test_dropout_keeps_its_rate_in_the_last_hop_and_depends_only_on_the_step(store_of):
    network, batch, _ = network_and_batch(store_of("dense"), own("Residual", dropout=0.25))
    ids = Subgraph(batch, network.call, network.dims).ids(0, 3)
    assert len(ids.unique()) == batch.nodes[0].hop_ends[-1]
    assert (dropout_mask(ids[ids < 0], 1000, 0.25, 1) == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    first, again, other = (trimmed(network.train(), replace(batch, key=key))[0] for key in (1, 1, 2))
    assert torch.equal(first, again) and not torch.allclose(first, other)


@pytest.mark.parametrize(("name", "expected"), [("GraphSAGE", "mean"), ("GIN", "sum"), ("GCN", None)])
def test_the_plan_says_whether_the_last_hop_is_only_summed(name, expected):
    assert decided(f"torch_geometric.nn:{name}", hidden_channels=4, num_layers=2).training.first_sum == expected


def test_a_model_that_cannot_train_on_the_stored_sum_does_not_predict_on_it():
    args = {"in_channels": 16, "hidden_channels": 4, "num_layers": 2, "norm": "batch_norm"}
    trimming = try_trimming(ModelConfig("torch_geometric.nn:GraphSAGE", args), ModelDims.plain(), trains=False)
    assert trimming.obstacle is None and trimming.evaluation.first_sum is None
