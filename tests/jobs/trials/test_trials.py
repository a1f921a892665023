"""What the driver finds out about a user's model, and what it refuses, before any trainer starts."""

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from torch_geometric.data import HeteroData

from raygnn import InputError
from raygnn.jobs.checks.settings import check_fit
from raygnn.jobs.job import read_job
from raygnn.jobs.trials.building import SparingMemory
from raygnn.models.building import build_network
from tests.support.graphs import make_store, save_arrays, untidy_graph
from tests.support.own_models import steps
from tests.support.ranks import job_for, setup_for
from tests.support.shops import LINKS, shop


def own(name, **args):
    return {"import": name if ":" in name else f"tests.support.own_models:{name}", "args": args}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("store"), untidy_graph())


@pytest.fixture(scope="module")
def weighted(tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("store"), untidy_graph() | {"edge_weight": np.linspace(0, 3, 420)})


def fitted_manifest(graph, data=None, **keys):
    job = read_job({"graph": graph}, None, keys, in_memory=data)
    opened = job.store_request().obtain(lambda _: 1, print)
    opened.close()
    check_fit(job, opened.manifest)
    return opened.manifest


@pytest.mark.parametrize(
    ("kind", "hops", "mixes"),
    [
        ("loop", 3, False),
        ("by hand", 3, False),
        ("branches", 1, False),
        ("appnp", 10, False),
        ("sgc", 3, False),
        ("cheb", 3, False),
        ("tag", 3, False),
        ("gated", 4, False),
        ("centred", 3, True),
        ("graph norm", 3, True),
        ("layer norm", 4, True),
        ("node norm", 3, False),
        ("batch norm", 3, True),
    ],
)
def test_hops_and_batch_statistics_are_found_by_running_the_model(store, kind, hops, mixes):
    schedule = setup_for(store, model=own("steps", kind=kind, num_layers=7)).schedule
    assert (len(schedule.num_neighbors), schedule.mixes_shards) == (hops, mixes)


def test_a_module_object_is_counted_too_and_is_left_as_it_was(store):
    module, random = steps(6, 3, "centred"), torch.get_rng_state()
    assert setup_for(store, model=module).schedule.num_neighbors == [15, 10, 5]
    assert module.training and not module.layers[0].lin_l.weight.any()
    assert torch.equal(random, torch.get_rng_state())


def test_lazy_layers_by_type_are_counted(tmp_path):
    store = make_store(tmp_path, data=shop(), task=LINKS, undirected=True)
    assert len(setup_for(store, task=LINKS, model=own("TakesHeteroData")).schedule.num_neighbors) == 3


def test_a_plain_module_gets_the_edges_of_all_relations(tmp_path):
    store = make_store(tmp_path, untidy_graph() | {"edge_type": np.arange(420) % 3})
    setup = setup_for(store, model=own("steps", kind="loop"))
    network = build_network(setup.model_config, setup.dims, 0)
    batch = network.trial_graph(torch.device("cpu")).whole(1)
    edge_index = torch.cat([edges.edge_index for edges in batch.edges], dim=1)
    assert len(batch.edges) == 3
    assert torch.equal(network.run(batch)[0], network.module(batch.nodes[0].x, edge_index))


def test_one_sequential_does_not_get_the_code_of_another(store):
    setups = (setup_for(store, model=own("sequential", depth=depth)) for depth in (3, 1))
    assert [len(setup.schedule.num_neighbors) for setup in setups] == [3, 1]


def test_a_model_in_which_no_message_reaches_the_target_is_refused():
    data = HeteroData()
    data["user"].x, data["user"].y, data["item"].x = torch.eye(20), torch.arange(20) % 2, torch.eye(5)
    data["user", "buys", "item"].edge_index = torch.stack([torch.arange(20), torch.arange(20) % 5])
    with pytest.raises(InputError, match=r"no message reaches user in OneWay.*graph\.undirected: false"):
        fitted_manifest({}, data, model=own("OneWay"))
    assert len(fitted_manifest({"undirected": False}, data, model=own("OneWay")).edge_types) == 1


def test_too_few_fan_outs_are_refused_unless_the_layers_are_given(store):
    model, training = own("steps", kind="loop"), {"num_neighbors": [4, 4]}
    with pytest.raises(InputError, match=r"looks 3 hops away, but the job has 2 fan-outs.*set model.layers to 2"):
        check_fit(job_for(store, model=model, training=training), store.manifest)
    told = job_for(store, model=model | {"layers": 2}, training=training)
    check_fit(told, store.manifest)
    assert told.setup(store.manifest, 1).schedule.num_neighbors == [4, 4]


def test_a_large_table_takes_no_memory_in_the_trial():
    before = psutil.Process().memory_info().rss
    with SparingMemory():
        kept = torch.nn.Embedding(2**21, 64), torch.nn.Linear(2**13, 2**13), torch.ones(2**27)
    assert kept[0].weight.shape == (2**21, 64)
    assert psutil.Process().memory_info().rss - before < 2**27


@pytest.mark.parametrize(
    ("keys", "mixes"),
    [
        ({}, False),
        ({"training": {"shard_by": "random"}}, True),
        ({"model": own("steps", kind="batch norm"), "training": {"shard_by": "partition"}}, False),
        ({"task": {"loss": "tests.support.own_models:worst_loss"}}, True),
        ({"task": {"loss": "tests.support.own_models:mean_loss"}}, False),
    ],
)
def test_shards_are_mixed_only_where_that_matters_or_is_asked_for(store, keys, mixes):
    assert setup_for(store, **keys).schedule.mixes_shards == mixes


@pytest.mark.parametrize(
    ("model", "given", "sampling"),
    [
        ("gcn", "auto", "importance"),
        ("gcn", "uniform", "uniform"),
        ({"name": "gcn", "edge_weight": False}, "auto", "auto"),
        (own("Weighted"), "weighted", "importance"),
        (own("Weighted") | {"edge_weight": False}, "auto", "auto"),
        (own("TakesMatrix"), "auto", "importance"),
        (own("LogWeighted"), "auto", "uniform"),
        (own("torch_geometric.nn:GCN", hidden_channels=4, num_layers=2), "auto", "importance"),
        (own("torch_geometric.nn:GraphSAGE", hidden_channels=4, num_layers=2), "auto", "auto"),
    ],
)
def test_weights_count_once(weighted, model, given, sampling):
    assert setup_for(weighted, model=model, training={"sampling": given}).schedule.sampler.name == sampling


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("NeedsIds", "NeedsIds.forward needs n_id, which raygnn cannot give"),
        ("LogWeighted", "needs edge_weight, but the graph's edges have no weights"),
        ("Relational", "needs edge_type, but the graph has no relations"),
        ("Reducing", "it calls torch.distributed.all_reduce"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused(store, name, message):
    with pytest.raises(InputError, match=message):
        setup_for(store, model=own(name))


@pytest.mark.parametrize(
    ("keys", "called"),
    [
        ({"model": own("ReducingIfItCan")}, "model: it uses torch.distributed.all_gather"),
        ({"model": own("Counting")}, "model: it uses torch.distributed.get_world_size"),
        ({"model": own("synchronised")}, "model: it uses torch.nn.SyncBatchNorm"),
        ({"task": {"loss": "tests.support.own_models:gathering_loss"}}, "task.loss: it uses .*get_world_size"),
    ],
)
def test_code_that_would_use_a_process_group_trains_only_in_one_shard(store, keys, called):
    job = job_for(store, **keys)
    job.check_code(store.manifest, 1)
    with pytest.raises(InputError, match=f"{called}.*training.shards: 1"):
        job.check_code(store.manifest, 2)
    assert not torch.distributed.is_initialized()


def test_a_model_may_ask_whether_there_is_a_process_group(store):
    job = job_for(store, model=own("Asking"))
    job.check_code(store.manifest, 2)
    assert job.traits(store.manifest).runs


@pytest.fixture
def tables(tmp_path):
    nodes = pd.DataFrame({"id": range(30), "kind": np.arange(30) % 7, "age": np.arange(30) * 3.5})
    edges = pd.DataFrame({"source": range(29), "target": range(1, 30), "length": np.arange(29.0)})
    nodes.assign(label=np.arange(30) // 4 % 2).to_csv(tmp_path / "nodes.csv", index=False)
    edges.to_csv(tmp_path / "edges.csv", index=False)

    def graph(*features, **edges):
        nodes = {"path": str(tmp_path / "nodes.csv"), "features": list(features)}
        return {"nodes": nodes, "edges": {"path": str(tmp_path / "edges.csv"), **edges}}

    return graph


@pytest.mark.slow
@pytest.mark.parametrize(("name", "others"), [("Looking", []), ("Converting", ["age"])])
def test_an_index_must_be_stored_as_it_was_given(tables, name, others):
    with pytest.raises(InputError, match=r"takes kind as integers.*\{column: kind, scale: none\}"):
        fitted_manifest(tables("kind", *others), model=own(name))
    graph = tables({"column": "kind", "scale": "none"}, *others)
    fitted_manifest(graph, model=own(name))
    with pytest.raises(InputError, match=r"table of 3,000 rows.*only up to 2,048\. Set graph\.feature_dtype to fp32"):
        fitted_manifest(graph | {"feature_dtype": "fp16"}, model=own(name, rows=3000))


@pytest.mark.parametrize(
    "model", ["gin", own("Base"), own("torch_geometric.nn:GraphSAGE", hidden_channels=4, num_layers=2)]
)
def test_edge_features_that_the_job_lists_are_used_or_refused(tables, model):
    with pytest.raises(InputError, match=r"does not use the edges' features.*remove them from the edge table"):
        fitted_manifest(tables("age", features=["length"]), model=model)


def test_a_column_that_the_model_casts_to_integers_must_not_be_scaled(tables):
    with pytest.raises(InputError, match="takes kind as integers"):
        fitted_manifest(tables("kind", "age"), model=own("Indexing"))


def test_gcn_trains_beside_an_edge_attr_array_as_in_pyg(tmp_path):
    graph = {"arrays": save_arrays(tmp_path / "in", untidy_graph() | {"edge_attr": np.linspace(0, 1, 420)})}
    assert fitted_manifest(graph, model="gcn").edge_types[0].columns.width == 1
    assert fitted_manifest(graph | {"ignore": ["edge_attr"]}, model="gcn").edge_types[0].columns.width == 0


@pytest.mark.parametrize(
    ("model", "types"), [("gcn", 1), (own("Base"), 1), (own("Relational"), 3), (own("RelationalData"), 3)]
)
def test_an_edge_type_array_makes_relations_for_the_models_that_take_them(tmp_path, model, types):
    graph = {"arrays": save_arrays(tmp_path / "in", untidy_graph() | {"edge_type": np.arange(420) % 3})}
    assert len(fitted_manifest(graph, model=model).edge_types) == types
