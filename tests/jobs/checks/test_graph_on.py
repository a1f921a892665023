"""`resources.graph_on`, from the job to its plan and its result."""

import pytest

import raygnn
from raygnn import InputError
from tests.support.scored import random_job

GPU = [{"memory": "64GB", "gpus": 1, "device_memory": "16GB"}]
ON_GPUS, DEVICE = {"resources.device": "cuda"}, {"resources.graph_on": "device"}


@pytest.mark.parametrize(
    ("sampler", "overrides", "reason"),
    [
        ("uniform", {"training.mode": "full_graph"}, "training.mode is full_graph"),
        ("weighted", {}, "training.sampling is weighted"),
        ("weighted", {"training.sampling": "auto"}, "edges are sampled by weight"),
        ("recent", {}, "training.sampling is recent"),
        ("recent", {"training.sampling": "uniform"}, "sampling is temporal"),
    ],
)
def test_what_only_the_host_can_sample_is_refused_on_the_device(tmp_path, sampler, overrides, reason):
    job, _ = random_job(tmp_path, "link_prediction" if sampler == "recent" else "node_classification", sampler=sampler)
    with pytest.raises(InputError, match=f"resources.graph_on: .*{reason}. Set it to auto"):
        raygnn.train(job, overrides=overrides | DEVICE)
    plan = raygnn.plan(job, overrides=overrides | ON_GPUS, cluster=GPU)
    assert plan.fits and plan.nodes[0]["graph_on"] == "host"
    assert f"on the host, since {reason}." in str(plan) or "training.mode" in overrides


def test_weighted_edges_go_to_the_device_if_they_are_sampled_uniformly(tmp_path):
    job, _ = random_job(tmp_path, sampler="weighted")
    node = raygnn.plan(job, overrides=ON_GPUS | {"training.sampling": "uniform"}, cluster=GPU).nodes[0]
    assert (node["graph_on"], node["device_share"]) == ("device", 1)


def test_a_run_says_where_its_graph_was_and_goes_on_under_another_value(tmp_path, capsys):
    job, _ = random_job(tmp_path)
    (node,) = raygnn.train(job, overrides=DEVICE).result["plan"]
    assert (node["graph_on"], node["device_share"]) == ("device", 1)
    assert "each trainer holds the whole graph on its CPU" in capsys.readouterr().out
    longer = raygnn.train(job, overrides={"resources.graph_on": "host", "training.epochs": 2})
    assert longer.result["plan"][0]["graph_on"] == "host" and "Resuming after step" in capsys.readouterr().out
