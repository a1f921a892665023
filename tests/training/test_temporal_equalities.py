"""The four equalities, for a job with `task.history: all`, `model.edge_age` and `task.pair_history`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import raygnn
from raygnn.models.building import build_module
from raygnn.models.decoders import HistoryMLP
from raygnn.models.weights import split_weights
from raygnn.sampling.ages import AGE_WIDTH
from tests.support.links import KeyedDropout
from tests.support.messages import EVENTS, TASK, USERS, encoded, graph_of, store_of
from tests.support.ranks import setup_for
from tests.support.victims import Result
from tests.training.test_typed import assert_same

pytestmark = pytest.mark.slow

MODEL = {"hidden": 8, "dropout": 0.3, "embeddings": 4, "edge_age": True}
RANKED = TASK | {"pair_history": 6, "negatives": {"uniform": 1, "shared": 5, "group": 8}, "loss": "softmax"}
SAMPLED = {"epochs": 10, "batch_size": 29, "num_neighbors": [3], "sampling": "recent", "lr": 0.01}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    return {count: store_of(tmp_path_factory.mktemp("stores"), EVENTS, count, reverse=True) for count in (1, 3)}


def test_many_trainers_equal_one(ranks, stores):
    keys = {"task": RANKED, "model": MODEL, "training": SAMPLED | {"shards": 2}}
    alone = ranks.train(stores[3], 1, **keys)
    assert len(alone.losses) >= 100 and np.mean(alone.losses[-20:]) < 0.9 * np.mean(alone.losses[:20])
    assert_same(alone, ranks.train(stores[3], 2, **keys), atol=0)


def test_partitioned_equals_unpartitioned(ranks, stores):
    keys = {"task": RANKED, "model": MODEL, "training": SAMPLED | {"shards": 1}}
    assert_same(ranks.train(stores[1], **keys), ranks.train(stores[3], **keys))


def test_resumed_equals_uninterrupted(tmp_path):
    job = {"graph": graph_of(EVENTS, reverse=True), "task": RANKED, "model": MODEL, "training": SAMPLED}
    job["resources"] = {"executor": "local", "device": "cpu"}
    raygnn.train(job, output=tmp_path / "resumed", training={"epochs": 3})
    resumed, calm = (raygnn.train(job, output=tmp_path / name) for name in ("resumed", "calm"))
    assert Result.of(resumed.path) == Result.of(calm.path)


def test_every_neighbour_equals_plain_pyg_on_the_graph_before_each_link(ranks, tmp_path):
    table = EVENTS.assign(time=EVENTS.time // 10).drop_duplicates(["source", "target", "time"])
    store, training = store_of(tmp_path, table), {"epochs": 10, "batch_size": 27, "num_neighbors": [-1, -1]}
    keys = {"task": TASK | {"pair_history": len(table)}, "model": MODEL | {"embeddings": 0}}
    ours = ranks.train(store, training=training | {"lr": 0.003}, **keys)
    weights, decoder = split_weights(
        ranks.train(store, training=training | {"epochs": 1, "lr": 1e-30}, **keys).weights[0]
    )
    setup = setup_for(store, training=training, **keys)
    plain, history = build_module(setup.model_config), HistoryMLP(2 * AGE_WIDTH, 1)
    plain.load_state_dict(weights)
    torch.nn.ModuleDict({"history": history}).load_state_dict(decoder)
    plain.dropout = KeyedDropout(USERS)

    # Each time has a copy of the nodes, with the edges that are earlier.
    times, edge_index, edge_attr = 1 + table.time[table.split == "train"].max(), [], []
    summed, latest = np.zeros((2, times * USERS, USERS, AGE_WIDTH), np.float32)
    for time in range(times):
        earlier = table[table.time < time]
        edge_index.append(time * USERS + earlier[["source", "target"]].to_numpy().T)
        edge_attr.append(encoded(time - earlier.time, table))
        np.add.at(summed, (edge_index[-1][1], earlier.source), edge_attr[-1])
        np.maximum.at(latest, (edge_index[-1][1], earlier.source), edge_attr[-1])
    pasts = torch.tensor(np.concatenate([np.log1p(summed), latest], axis=2))
    graph = (
        torch.ones(times * USERS, 1),
        torch.tensor(np.hstack(edge_index)),
        torch.tensor(np.vstack(edge_attr)).float(),
    )

    optimizer, losses = torch.optim.Adam([*plain.parameters(), *history.parameters()], 0.003), []
    sampler, user = store.sampler(replace(setup.schedule, shards=1)), store.input_id(0)
    for step in (step for epoch in range(10) for step in setup.schedule.steps("train", epoch)):
        shard = sampler.shard(step, 0)
        first, targets = shard.seeds.time.astype(int) * USERS, user[[shard.seeds.target, shard.seeds.negative[:, 0]]]
        plain.dropout.key, plain.dropout.depth, source = shard.key, -1, first + user[shard.seeds.node]
        h, past = plain(*graph), pasts[source, targets]
        scores = (h[source] * h[first + targets]).sum(dim=2) + history(past)[..., 0] * past.any(dim=2)
        loss = F.binary_cross_entropy_with_logits(scores, torch.tensor([[1.0], [0.0]]).expand_as(scores))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert len(losses) >= 100
    np.testing.assert_allclose(ours.losses, losses, atol=1e-4)
