"""Users' models get what their `forward` asks for, and give what they do in plain PyG on the whole graph."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import to_torch_csr_tensor

import raygnn
from raygnn.sampling.schedule.steps import Step
from tests.support import own_models
from tests.support.graphs import make_store, save_arrays, untidy_graph
from tests.support.ranks import setup_for

EVERYTHING = {"epochs": 3, "num_neighbors": [-1, -1], "lr": 0.01}
WEIGHTS = {"edge_weight": np.linspace(0, 0.6, 420, dtype=np.float32)}
RELATIONS = {"edge_type": np.array([0, 2, 3])[np.arange(420) % 3]}
INTEGERS = {"x": np.arange(90)[:, None] % 10}


def matrix(data):
    return to_torch_csr_tensor(data.edge_index.flip(0), data.edge_weight, len(data.x))


def own(name):
    return {"import": f"tests.support.own_models:{name}"}


@pytest.mark.parametrize(
    ("name", "arrays", "sizes", "arguments"),
    [
        ("TakesData", {}, (6, 3), lambda data: [data]),
        ("TakesData", WEIGHTS, (6, 3), lambda data: [data]),
        ("Reordered", {}, (6, 3), lambda data: [data.edge_index, data.x]),
        ("TakesMatrix", WEIGHTS, (6, 3), lambda data: [data.x, matrix(data)]),
        ("Relational", RELATIONS, (6, 3, 4), lambda data: [data.x, data.edge_index, data.edge_type]),
        ("RelationalData", RELATIONS, (6, 3, 4), lambda data: [data]),
        ("Looking", INTEGERS, (3,), lambda data: [data.x, data.edge_index]),
        ("LookingInAVector", INTEGERS, (3,), lambda data: [data.x[:, 0], data.edge_index]),
        ("Converting", INTEGERS, (3,), lambda data: [data.x.float(), data.edge_index]),
    ],
)
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_run_and_predict_equal_the_module_on_the_whole_graph(tmp_path, name, arrays, sizes, arguments):
    graph = untidy_graph() | arrays
    job = {"graph": {"arrays": save_arrays(tmp_path / "in", graph), "partitions": 2}, "model": own(name)}
    keys = {"training": EVERYTHING, "task": {"predict": ["all"]}, "resources": {"executor": "local"}}
    run = raygnn.train(job | keys, output=tmp_path / "run")

    module = getattr(own_models, name)(*sizes)
    module.load_state_dict(run.model.state_dict())
    data = Data(**{key: torch.as_tensor(graph[key]) for key in ("x", "edge_index", *arrays)})
    expected = module(*arguments(data)).softmax(dim=1).max(dim=1).values.detach()
    for predictions in (run.predictions, raygnn.predict(run, output=tmp_path / "again")):
        np.testing.assert_allclose(predictions.to_pandas().sort_values("id")["score"], expected, atol=1e-5)


def test_forward_of_data_trains_on_the_whole_graph_as_forward_of_tensors_does(ranks, tmp_path):
    store, training = make_store(tmp_path, untidy_graph()), {"mode": "full_graph", "epochs": 3}
    one, other = (ranks.train(store, model=own(name), training=training) for name in ("Base", "TakesData"))
    assert one.losses == other.losses


def test_node_types_are_joined_for_a_model_that_takes_edge_type(tmp_path):
    data, graph = HeteroData(), untidy_graph()
    data["a"].x, data["b"].x = torch.as_tensor(graph["x"]).split([40, 50])
    data["b"].y = torch.arange(50) % 3
    data["a", "r", "b"].edge_index = data["b", "s", "a"].edge_index = torch.as_tensor(graph["edge_index"] % 40)
    keys = {"training": EVERYTHING, "task": {"predict": ["all"]}, "resources": {"executor": "local"}}
    run = raygnn.train(data, model=own("Relational"), output=tmp_path / "run", **keys)
    joined = data.to_homogeneous()
    expected = run.model(joined.x, joined.edge_index, joined.edge_type)[40:].softmax(dim=1).max(dim=1).values
    np.testing.assert_allclose(run.predictions.to_pandas().sort_values("id")["score"], expected.detach(), atol=1e-5)


def test_features_that_are_no_integers_are_not_rounded(ranks, tmp_path):
    store = make_store(tmp_path, untidy_graph() | {"x": np.full((90, 1), 2.5)})
    with pytest.raises(raygnn.InputError, match=r"takes features as integers, but one is 2\.5"):
        ranks.train(store, model=own("Looking"))


@pytest.mark.slow
def test_a_label_three_hops_away_is_learned_and_the_run_is_found_again(tmp_path):
    sign, first = np.arange(100) % 2, 4 * np.arange(100)
    x, y = np.zeros((400, 1), np.float32), np.full(400, -1)
    x[first, 0], y[first + 3] = 2 * sign - 1, sign
    sources = np.flatnonzero(np.arange(400) % 4 < 3)
    arrays = save_arrays(tmp_path / "in", {"x": x, "y": y, "edge_index": np.stack([sources, sources + 1])})
    job = {"graph": {"arrays": arrays}, "model": own("Lazy"), "training": {"epochs": 15, "lr": 0.03}}
    job |= {"resources": {"executor": "local"}, "output": tmp_path / "run"}
    run = raygnn.train(job)
    assert run.metrics["test"]["accuracy"] == 1
    for same in (raygnn.train(job), raygnn.train(job, overrides={"model.layers": 3})):
        assert same.result["wall_s"] == run.result["wall_s"]
    with pytest.raises(raygnn.InputError, match=r"model\.layers \(was 3, now 2\)"):
        raygnn.train(job, overrides={"model.layers": 2})


def test_batch_norm_depends_neither_on_the_partitions_nor_on_the_trainers(ranks, tmp_path):
    keys = {"model": {"import": "tests.support.models:Stateful"}, "training": {"epochs": 3, "batch_size": 13}}
    keys["training"] |= {"shards": 3}
    one, other = (ranks.train(make_store(tmp_path, untidy_graph(), count), count, **keys) for count in (1, 2))
    np.testing.assert_allclose(one.losses, other.losses, atol=1e-5)
    assert one.weights[0]["norm.module.num_batches_tracked"] == len(one.losses)
    torch.testing.assert_close(one.weights[0]["norm.module.running_var"], other.weights[1]["norm.module.running_var"])


def test_in_shard_negatives_come_from_every_partition(tmp_path):
    task = {"name": "link_prediction", "negatives": {"in_shard": True}}
    graph = {name: untidy_graph()[name] for name in ("x", "edge_index")}
    rows = []
    for store in (make_store(tmp_path, graph, count, task=task) for count in (1, 3)):
        schedule = setup_for(store, task=task, training={"shards": 3}).schedule
        rows.append(
            sorted(store.seeds("train", "row")[store.sampler(schedule).shard(Step("train", 0, 0), 1).seeds.rows])
        )
    assert rows[0] == rows[1]


def test_a_parameter_that_the_loss_does_not_reach_does_not_decay(ranks, tmp_path):
    store, model = make_store(tmp_path, untidy_graph()), {"import": "tests.support.models:Net"}
    one, other = (ranks.train(store, model=model, training={"epochs": 2, "weight_decay": d}).weights[0] for d in (0, 1))
    assert torch.equal(one["unused.weight"], other["unused.weight"])
    assert not torch.equal(one["first.lin_l.weight"], other["first.lin_l.weight"])
