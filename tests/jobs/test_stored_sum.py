"""Which jobs take their last hop from the stored sum, and whole jobs that do."""

import numpy as np
import pytest

import raygnn
from raygnn.jobs.job import read_job
from raygnn.planning.stored_sum import obstacle_to_stored_sum
from raygnn.spec.defaults.first_release import with_first_defaults
from tests.support.clusters import events
from tests.support.graphs import make_store, untidy_graph
from tests.support.nodes import GRAPH, lay_out, node
from tests.support.ranks import setup_for
from tests.support.scored import random_job
from tests.support.shops import LINKS, shop_tables

LAST = {"training.num_neighbors": [4, -1]}


def decision(job, overrides):
    checked = read_job(job, LAST | overrides, {})
    (store := checked.store_request().obtain(lambda _: 1, print)).close()
    schedule, model = (setup := checked.setup(store.manifest, 1)).schedule, setup.model_config
    return schedule.stored_sum, obstacle_to_stored_sum(checked.spec, store.manifest, schedule, model)


@pytest.mark.parametrize(
    ("keys", "overrides", "expected"),
    [
        ({}, {}, "mean"),
        ({}, {"training.num_neighbors": [4, 3]}, None),
        ({}, {"training.num_neighbors": [4, 3], "training.eval_num_neighbors": [-1, -1]}, "mean"),
        ({"model": "gin", "sampler": "labor", "task": "edge_classification"}, {}, "sum"),
        ({"model": "gcn", "sampler": "weighted"}, {}, "normalized"),
    ],
)
def test_a_job_has_the_sum_of_its_model_if_a_last_fan_out_asks(tmp_path, keys, overrides, expected):
    assert decision(random_job(tmp_path, **keys)[0], overrides) == (expected, None)


@pytest.mark.parametrize(
    ("keys", "overrides", "reason"),
    [
        ({"task": "link_prediction"}, {}, "links"),
        ({"sampler": "weighted"}, {}, "by their weights"),
        ({"sampler": "recent"}, {}, "most recent"),
        ({"sampler": "recent", "task": "edge_regression"}, {"training.sampling": "uniform"}, "before its time"),
        ({"model": "gat"}, {}, "plain sum"),
        ({}, {"model.embeddings": {"node": 4}}, "learned embeddings"),
        ({}, {"graph.edges.features": ["strength"]}, "edges have features"),
        ({}, {"training.num_neighbors": [0, -1]}, "fan-out of 0"),
        ({}, {"training.stored_sum": False}, "is false"),
    ],
)
def test_no_job_has_it_where_it_would_leak_or_be_wrong(tmp_path, keys, overrides, reason):
    kind, obstacle = decision(random_job(tmp_path, **keys)[0], overrides)
    assert kind is None and reason in obstacle


def test_sparse_features_several_types_and_runs_of_the_release_have_none(tmp_path):
    assert "several types" in decision({"graph": shop_tables(tmp_path / "shop"), "task": LINKS}, {})[1]
    store = make_store(tmp_path, untidy_graph(sparse=True))
    assert setup_for(store, overrides=LAST).schedule.stored_sum is None
    assert not with_first_defaults(read_job({"graph": {"store": store.path}}, LAST, {}).spec).training.stored_sum


def test_the_plan_has_the_table_and_not_the_last_hop():
    nodes, keys = [node("a", 64)], {"training.num_neighbors": [15, 10, -1]}
    summed, plain = (lay_out(nodes, 1, keys | {"training.stored_sum": each}).nodes[0] for each in (True, False))
    assert summed.mapped - plain.mapped == 4 * GRAPH.nodes * GRAPH.features and summed.steady < plain.steady
    assert "disk" in lay_out([node("a", 64, disk_free=GRAPH.nodes)], 1, keys).problem


@pytest.mark.slow
def test_an_interrupted_job_equals_an_uninterrupted_one_and_predicts_the_same_later(job, tmp_path, capsys):
    job["training"]["num_neighbors"], job["task"] = [3, -1], {"inference": "sampled"}
    whole = raygnn.train(job, output=tmp_path / "whole")
    assert "Made the stored sum for 2 partitions" in capsys.readouterr().out
    raygnn.train(job, training={"epochs": 9})
    resumed = raygnn.train(job)
    sampled = raygnn.train(job, training={"epochs": 1, "stored_sum": False}, output=tmp_path / "sampled")
    assert "There is no stored sum, since training.stored_sum is false" in capsys.readouterr().out

    losses = [[step["loss"] for step in events(each.path, "step")] for each in (whole, resumed, sampled)]
    assert losses[0] == losses[1] and len(losses[0]) == 100 and losses[2] != losses[0][:4]
    later = raygnn.predict(whole, seeds=[5, 17], output=tmp_path / "later").to_pandas()
    scores = np.stack(whole.predictions.to_pandas()["scores"])
    np.testing.assert_allclose(np.stack(later["scores"]), scores[[5, 17]], atol=1e-6)


def test_a_users_own_loop_still_gets_the_last_hop(job):
    with raygnn.loader(job, training={"num_neighbors": [-1]}) as loader:
        assert next(loader.batches()).num_edges > 0
