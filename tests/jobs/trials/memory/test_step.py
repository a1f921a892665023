"""The trial step measures what a step on a real shard takes, and the plan follows it."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch_geometric.nn import SAGEConv

import raygnn
from raygnn.jobs import model_memory
from raygnn.jobs.planning import workload_from_store
from raygnn.jobs.trials.memory import step
from raygnn.jobs.trials.memory.allocations import Allocations, peak_at
from raygnn.jobs.trials.memory.request import TrialFailed, run_apart
from raygnn.sampling.schedule.steps import Step
from raygnn.spec.units import MB
from raygnn.training.data.loading import Loader
from raygnn.training.data.staging import Staging
from tests.support.graphs import make_store
from tests.support.marks import slow_but
from tests.support.ranks import job_for

NODES, RELATIONS = 6000, 12
TRAINING = {"batch_size": 256, "num_neighbors": [10, 10]}
CLUSTER = ["memory=16GB,cpus=1"]
MODELS = {
    "sage": {"name": "sage", "hidden": 64},
    "gat": {"name": "gat", "hidden": 64, "heads": 2},
    "gatv2": {"name": "gatv2", "hidden": 64},
    "gcn": {"name": "gcn", "hidden": 64},
    "rgcn": {"name": "rgcn", "hidden": 64},
    "hgt": {"name": "hgt", "hidden": 64, "heads": 2, "norm": "layer"},
    "deep": {"name": "sage", "hidden": 64, "norm": "layer", "residual": True},
    "imported": {"import": "torch_geometric.nn:GAT", "args": {"hidden_channels": 64, "num_layers": 2}},
    "imported rgcn": {"import": "tests.benchmarks.large_models:Relational", "args": {"relations": RELATIONS}},
}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Without relations, and with them."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("stores")
    edges, x = random.integers(NODES, size=(2, 20 * NODES)), random.normal(size=(NODES, 64)).astype(np.float32)
    arrays = {"edge_index": edges, "x": x, "y": random.integers(4, size=NODES)}
    relations = {"edge_type": np.minimum(random.geometric(0.4, edges.shape[1]), RELATIONS) - 1}
    return [make_store(folder, each, undirected=False) for each in (arrays, arrays | relations)]


def request_for(store, model):
    job = job_for(store, model=model, training=TRAINING)
    workload = workload_from_store(store.path, store.manifest)(job.fitted(store.manifest).spec, 1)
    setup = job.setup(store.manifest, 1)
    return replace(model_memory.request_for_store(lambda shards: setup, workload, False), evaluation=None), setup


def plan(store, model, **keys):
    return raygnn.plan(graph={"store": store.path}, model=model, cluster=CLUSTER, **{"training": TRAINING} | keys)


def trainer_bytes(found):
    return found.nodes[0]["actors"]["trainer 0"]["steady"]


@pytest.mark.parametrize("name", slow_but(list(MODELS), "gat", "imported rgcn"))
def test_small_made_up_shards_predict_a_real_one(stores, monkeypatch, name):
    monkeypatch.setattr("raygnn.models.cpu.threads._ROWS_FOR_A_THREAD", 32)  # These shards are small.
    store = stores["rgcn" in name or name == "hgt"]
    request, setup = request_for(store, MODELS[name])
    trial = step._Trial(request)
    network = trial._network.train()
    loader = Loader(store.view(), 0, degrees=network.needs_degrees, indexed=network.takes_indexed_rows)
    shard = store.sampler(setup.schedule).shard(Step("train", 0, 0), 0)
    batch = loader.load(shard, 0, Staging(torch.device("cpu"))).batch
    trial._learn(batch)
    network.zero_grad()
    real = peak_at(1, Allocations.of(lambda: trial._learn(batch), 1), None).growing

    monkeypatch.setattr(step, "_MOST_BYTES", real // 2)
    found = step.measure(request)
    assert 0.95 * real < found.training.fixed + found.training.growing < 1.35 * real
    assert found.parameters == sum(each.numel() for each in network.parameters())


class WithTable(torch.nn.Module):
    def __init__(self, rows, frozen=False):
        super().__init__()
        self.table, self.conv = torch.nn.Embedding(rows, 32).requires_grad_(not frozen), SAGEConv(64, 4)

    def forward(self, x, edge_index):
        return self.conv(x + self.table(x.new_zeros(1, dtype=torch.long)).repeat(1, 2), edge_index)


@pytest.mark.slow
def test_a_table_costs_its_copies_and_is_not_taken_for_the_hidden_width(stores):
    table, keys = 200_000 * 32 * 4, {"training": {"num_neighbors": [10]}}
    small, large, frozen = (
        trainer_bytes(plan(stores[0], WithTable(*each), **keys)) for each in ([8], [200_000], [200_000, True])
    )
    assert 6 * table <= large - small + MB <= 8 * table  # Five copies, and the gradient on its way to DDP.
    assert frozen - small == pytest.approx(2 * table, rel=0.05)  # The model's, and the best epoch's.


def test_the_remedies_of_a_refusal_fit_by_their_own_trials(stores):
    model = {"name": "gatv2", "hidden": 512}
    need = plan(stores[0], model).nodes[0]
    tight = {"memory_per_node": f"{(need['steady'] + need['idle'] + need['mapped']) // MB - 15}MB"}
    problem = plan(stores[0], model, resources=tight).problem
    budget, batch_size = (re.search(rf"{key}=(\w+)", problem)[1] for key in ("memory_per_node", "batch_size"))
    assert plan(stores[0], model, resources={"memory_per_node": budget}).fits
    assert plan(stores[0], model, resources=tight, training=TRAINING | {"batch_size": int(batch_size)}).fits


def test_a_built_in_model_is_tried_once_and_a_small_one_never(stores, monkeypatch):
    tried, run_here = [], model_memory._run_here
    monkeypatch.setattr(model_memory, "_run_here", lambda request: tried.append(request) or run_here(request))
    plan(stores[0], {"hidden": 8})
    assert not tried
    first, again = (plan(stores[0], {"hidden": 500}).nodes for _ in range(2))
    assert len(tried) == 1 and first == again
    plan(stores[0], {"hidden": 500}, training=TRAINING | {"batch_size": 512})
    assert len(tried) == 2


class Talkative(torch.nn.Module):
    def __init__(self, fails):
        super().__init__()
        self.conv, self.fails = SAGEConv(64, 4), fails

    def forward(self, x, edge_index):
        if self.training:
            print("a step of mine")
            breakpoint()
        if self.training and self.fails:
            raise KeyError("only on a GPU")
        return self.conv(x, edge_index)


@pytest.mark.parametrize("fails", [False, True])
def test_a_trial_is_silent_and_one_that_fails_leaves_an_estimate(stores, monkeypatch, capsys, fails):
    monkeypatch.setattr("sys.breakpointhook", lambda: pytest.fail("The trial stopped at a breakpoint"))
    monkeypatch.setattr(step, "_SMALL_SHARD", 0)
    found = plan(stores[0], Talkative(fails), training={"num_neighbors": [10]})
    assert found.fits and bool(re.search("only estimated, since .*only on a GPU", str(found))) == fails
    assert "a step of mine" not in capsys.readouterr().out


@pytest.mark.slow
def test_a_trial_in_its_own_process_finds_the_same(stores):
    request = request_for(stores[0], MODELS["gcn"])[0]
    here, apart = step.measure(request), run_apart(request, 300)
    assert apart.weights == here.weights and apart.training.growing == pytest.approx(here.training.growing, rel=0.02)
    with pytest.raises(TrialFailed, match="took more than"):
        run_apart(request, 0.01)


def test_a_large_model_on_the_whole_graph_is_tried_with_all_its_layers(stores):
    found = plan(stores[0], {"hidden": 2000, "layers": 3}, training={"mode": "full_graph"})
    assert "only estimated" not in str(found)
