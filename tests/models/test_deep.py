"""`model.norm` and `model.residual`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch_geometric import nn as pyg

import raygnn
from raygnn.fullgraph.traced.layer import row_widths
from raygnn.fullgraph.traced.trial import make_stack
from raygnn.models.building import build_module, build_network
from raygnn.models.ops.dropout import dropout_mask
from raygnn.planning.memory.model import ModelSize
from raygnn.sampling.kernels import derive_key
from raygnn.sampling.schedule.steps import Step
from tests.support.graphs import make_store, untidy_graph
from tests.support.marks import slow_but
from tests.support.passes import Conditions, assert_same, train_whole, train_with_pyg
from tests.support.ranks import job_for, setup_for
from tests.support.victims import Result

LOCAL = {"executor": "local", "device": "cpu"}


def deep(name, **keys):
    heads = 2 if "gat" in name else 1
    return {"name": name, "hidden": 8, "dropout": 0.3, "heads": heads, "norm": "layer", "residual": True} | keys


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    """By the layout of the features: the store and its arrays."""
    folder, arrays = tmp_path_factory.mktemp("graphs"), {"dense": untidy_graph(), "sparse": untidy_graph(sparse=True)}
    return {layout: (make_store(folder, each, 3), each) for layout, each in arrays.items()}


def test_every_neighbour_equals_the_documented_formula_on_the_whole_graph(ranks, graphs):
    store, graph = graphs["dense"]
    keys = {"model": deep("gcn"), "training": {"epochs": 100, "num_neighbors": [-1] * 3, "shards": 2}}
    ours, setup = ranks.train(store, 2, held=["all", "nothing"], **keys), setup_for(store, **keys)
    assert setup.schedule.stored_sum

    x, edge_index, y, train = (torch.as_tensor(graph[name]) for name in ("x", "edge_index", "y", "train_idx"))
    module, sampler, losses = build_network(setup.model_config, setup.dims, 0).module, store.sampler(setup.schedule), []
    optimizer, (first, _, last) = torch.optim.Adam(module.parameters(), setup.optimization.lr), module.skips
    for epoch in range(100):
        h, key = x, sampler.shard(Step("train", 0, epoch), 0).key
        for depth, norm in enumerate(module.norms):
            h = module.convs[depth](h, edge_index) + (h if depth else h @ first.weight.t())
            h = F.layer_norm(h, [8], norm.weight, norm.bias).relu()
            h = h * dropout_mask(torch.arange(len(x)), 8, 0.3, derive_key(key, "nodes", depth))
        loss = F.cross_entropy((module.convs[2](h, edge_index) + h @ last.weight.t())[train], y[train])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(ours.losses, losses, atol=1e-4)
    np.testing.assert_allclose(ours.scores, module.eval()(x, edge_index).softmax(dim=1).detach(), atol=1e-4)


@pytest.mark.slow
def test_neither_the_partitions_nor_the_trainers_change_a_bit(ranks, graphs, tmp_path):
    def losses(store, shards, held):
        training = {"epochs": 25, "batch_size": 13, "num_neighbors": [3, 2, 2], "shards": shards}
        return ranks.train(store, len(held), held=held, model=deep("sage"), training=training).losses

    store, arrays = graphs["dense"]
    assert losses(make_store(tmp_path, arrays, 1), 1, ["nothing"]) == losses(store, 1, ["all"])
    assert losses(store, 3, ["nothing"]) == losses(store, 3, ["nothing", "hot rows"])


# A first skip may widen, keep or narrow the features, of which there are 6 dense ones or 80 sparse ones.
FIRST_SKIPS = ["sage dense 8", "sage dense 6", "gcn sparse 8", "gat sparse 80", "gatv2 dense 4", "gin dense 4"]


@pytest.mark.parametrize("case", slow_but(FIRST_SKIPS, FIRST_SKIPS[0]))
def test_whole_graph_training_equals_the_plain_module_and_sampled_training(ranks, graphs, case):
    name, layout, hidden = case.split()
    store, arrays = graphs[layout]
    keys = {"model": deep(name, hidden=int(hidden), dropout=0, layers=3), "training": {"epochs": 2, "lr": 1e-4}}
    expected = train_with_pyg(store, arrays, **keys)
    assert_same(train_whole(ranks, store, 2, Conditions(chunk_bytes=100_000), **keys), expected)
    keys["model"]["dropout"], keys["training"]["num_neighbors"] = 0.3, [-1] * 3
    sampled, whole = ranks.train(store, **keys), train_whole(ranks, store, **keys)
    np.testing.assert_allclose(whole.losses, sampled.losses, atol=1e-4)


@pytest.mark.parametrize("name", ["sage", "gcn", "gin"])
@pytest.mark.parametrize(("layout", "hidden"), [("dense", 8), ("dense", 4), ("sparse", 8), ("sparse", 96)])
def test_the_plan_counts_what_goes_past_each_layer(graphs, name, layout, hidden):
    store, keys = graphs[layout][0], {"model": deep(name, hidden=hidden, layers=3)}
    size = ModelSize.of(job_for(store, **keys).spec, store.manifest.dimensions)
    module, features = build_module(setup_for(store, **keys).model_config), store.manifest.node_types[0].features
    for learning in (False, True):
        stack = make_stack(module, features, torch.device("cpu"), checked=False, training=learning, repeated=learning)
        planned = [size.layerwise_size(each, learning=learning) for each in size.layers(layout == "sparse")]
        assert planned[0].is_constant == stack.is_first_constant
        for level, each in enumerate(planned):
            real = row_widths(stack, level)[1]
            assert real <= each.per_target <= 1.5 * real


@pytest.mark.parametrize(
    ("name", "plain"), [("sage", pyg.GraphSAGE), ("gcn", pyg.GCN), ("gat", pyg.GAT)], ids=["sage", "gcn", "gat"]
)
def test_without_residual_the_weights_load_into_pygs_class(name, plain):
    ours = raygnn.DeepGNN(name, 5, 8, 3, 2, norm="layer")
    theirs = plain(5, 8, 3, 2, norm="layer_norm", norm_kwargs={"mode": "node"})
    theirs.load_state_dict({key: torch.randn_like(value) for key, value in ours.state_dict().items()})
    ours.load_state_dict(theirs.state_dict())
    inputs = torch.randn(9, 5), torch.randint(9, (2, 30)), torch.rand(30)
    torch.testing.assert_close(ours(*inputs), theirs(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("model", [deep("sage"), deep("hgt", heads=2, residual=False)], ids=["sage", "hgt"])
def test_a_run_resumes_to_the_last_bit_opens_and_starts_another(graphs, tmp_path, model):
    store, graph = graphs["dense"]
    training = {"epochs": 25, "batch_size": 13, "num_neighbors": [-1, -1]}
    job = {"graph": {"store": store.path}, "model": model, "training": training, "resources": LOCAL}
    raygnn.train(job, output=tmp_path / "resumed", training={"epochs": 7})
    resumed, calm = (raygnn.train(job, output=tmp_path / name) for name in ("resumed", "calm"))
    assert Result.of(resumed.path) == Result.of(calm.path)

    plain = raygnn.load_run(calm.path).model(torch.as_tensor(graph["x"]), torch.as_tensor(graph["edge_index"]))
    for method in ("layerwise", "sampled"):
        found = raygnn.predict(calm.path, output=tmp_path / method, embeddings=True, task={"inference": method})
        np.testing.assert_allclose(np.stack(found.to_pandas()["scores"]), plain.softmax(dim=1).detach(), atol=1e-5)

    warm = {"output": tmp_path / "warm", "training": {"epochs": 1, "lr": 1e-9, "init_from": calm.path}}
    with pytest.raises(raygnn.InputError, match=r"init_from: model\.norm was layer in that run, and is none here"):
        raygnn.train(job, model={"norm": "none"}, **warm)
    torch.testing.assert_close(raygnn.train(job, **warm).model.state_dict(), calm.model.state_dict())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"norm": "batch"}, r"model\.norm: .*depend on the shards.* Set it to layer"),
        ({"norm": "layer", "layers": 1}, r"model\.norm: .* with 1 layer has none"),
        ({"norm": "layer", "layers": 0}, r"model\.norm: .*model\.layers is 0"),
        ({"name": "hgt", "residual": True}, r"model\.residual: is for .*sage.*, and this model is hgt"),
        ({"import": "tests.support.models:Net", "residual": True}, r"model\.residual: is for built-in models"),
    ],
)
def test_what_would_be_wrong_or_ignored_is_refused(graphs, model, message):
    with pytest.raises(raygnn.InputError, match=message):
        setup_for(graphs["dense"][0], model=model)
