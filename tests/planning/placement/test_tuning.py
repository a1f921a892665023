"""Where each node's trainers sample and gather, and how many samplers and threads feed a GPU."""

import random
import re
from dataclasses import replace

import pytest

from raygnn.planning.memory.device_graph import DeviceBudget
from raygnn.planning.placement.planner import guessing
from raygnn.spec.loading.loader import parse_overrides
from raygnn.spec.units import GB, MB, parse_size
from tests.support.nodes import GRAPH, lay_out, node, planner

DEEP = {"training.num_neighbors": [15, 10, 5], "model.hidden": 256}
HOST, DEVICE = {"resources.graph_on": "host"}, {"resources.graph_on": "device"}


def with_gpus(device_gb, memory_gb=64, cpus=16, gpus=1, name="a", **machine):
    size = device_gb and int(device_gb * GB)
    return node(name, memory_gb, cpus, gpus, device_memory=size, device_free=size, **machine)


def only_plan(machine, overrides=None, graph=GRAPH):
    layout = lay_out([machine], 1, overrides, graph)
    assert layout.problem is None
    return layout.nodes[0]


@pytest.mark.parametrize("seed", range(100))
def test_no_plan_passes_a_device_or_a_host_and_every_remedy_works(seed):
    draw = random.Random(seed)
    on_gpus, graph_on = draw.random() < 0.75, draw.choice(["auto", "auto", "device", "device", "host"])
    nodes = [
        with_gpus(
            draw.choice([1.5, 3, 4, 8, 80]),
            draw.choice([4, 6, 12, 64]),
            draw.choice([1, 4, 32]),
            on_gpus * draw.randint(1, 2),
            str(index),
        )
        for index in range(draw.randint(1, 3))
    ]
    graph = replace(
        GRAPH, edges=draw.choice([4, 40, 400]) * 10**6, row_bytes=draw.choice([512, 1024]), sparse=draw.random() < 0.2
    )
    overrides = {
        "resources.graph_on": graph_on,
        "resources.trainers": {"min": 1, "max": draw.randint(1, 4)},
        "resources.device_memory": draw.choice([None, None, "1500MB", "3GB"]),
        "training.batch_size": draw.choice([64, 1024]),
        "model": draw.choice(["sage", "gat", "mine:Net"]),
    }
    partitions = draw.randint(1, 4)
    layout = lay_out(nodes, partitions, overrides, graph)
    if graph_on == "auto":
        on_host = lay_out(nodes, partitions, overrides | HOST, graph)
        assert on_host.problem is not None or (layout.problem is None and layout.trainers >= on_host.trainers)
        assert on_gpus or layout == on_host
    if layout.problem is not None:
        for remedy in re.findall(r"[\w.]+=\w+", layout.problem):
            assert lay_out(nodes, partitions, overrides | parse_overrides([remedy]), graph).problem is None
        return
    workload = guessing(graph, partitions)(planner(overrides).spec, layout.shards)
    for plan in (plan for plan in layout.nodes if plan.numbers("trainer")):
        tuning, trainers = plan.tuning, len(plan.numbers("trainer"))
        assert plan.steady + plan.mapped <= plan.budget
        assert graph_on == "auto" or tuning.device_edges == (graph_on == "device")
        assert (plan.why_host is not None) == (on_gpus and not tuning.device_edges) or graph_on == "host"
        held = tuning.device_cache + tuning.device_edges * (4 * graph.edges + 28 * graph.nodes)
        limit = plan.node.device_limit(overrides["resources.device_memory"], on_gpus)
        assert limit is None or layout.device + held <= limit
        if tuning.device_edges:
            assert tuning.samplers == 1 and not tuning.neighbours
            assert tuning.device_cache < workload.features or tuning.cache == 0
            assert not graph.sparse or tuning.device_cache in (0, workload.features)
        if on_gpus:
            assert tuning.samplers + tuning.gather_threads <= max(2, plan.node.cpus // trainers)
            assert tuning.prefetch >= tuning.samplers
        else:
            assert tuning.gather_threads == 1 and plan.actors[0].footprint.steady > held


def test_auto_takes_the_best_that_fits_and_says_which():
    words = ["holds the whole graph", "% of the features", "features come from the host", "since the edges need"]
    stages, shares = [], []
    for device_mb in range(6000, 1200, -100):
        layout = lay_out([with_gpus(device_mb / 1024)], 1)
        plan = layout.nodes[0]
        stage = 3 if not plan.tuning.device_edges else 0 if plan.device_share == 1 else 1 if plan.device_share else 2
        assert [each in layout.describe() for each in words] == [stage == index for index in range(4)]
        assert plan.to_dict()["graph_on"] == ("host" if stage == 3 else "device")
        stages += [stage] * (stage not in stages[-1:])
        shares += [plan.device_share] * (stage < 3)
    assert stages == [0, 1, 2, 3] and shares == sorted(shares, reverse=True)


@pytest.mark.parametrize(
    ("device_gb", "overrides", "reason"),
    [
        (80, HOST, "resources.graph_on is host"),
        (80, {"training.sampling": "weighted"}, "training.sampling is weighted"),
        (None, {}, "the GPU's memory is not known"),
    ],
)
def test_the_host_samples_for_a_reason_and_the_gpu_still_caches(device_gb, overrides, reason):
    layout = lay_out([with_gpus(device_gb)], 1, overrides)
    assert layout.notes == [f"On node a, neighbours are sampled on the host, since {reason}."]
    assert not layout.nodes[0].tuning.device_edges and layout.nodes[0].device_share == bool(device_gb)


def test_a_job_that_only_predicts_keeps_its_samplers():
    predicting = planner(DEVICE)._with("training", "epochs", 0)
    plan = predicting.layout([with_gpus(80)], guessing(GRAPH, 1)).nodes[0]
    assert plan.why_host == "the job only predicts" and plan.tuning.samplers > 1


def test_edges_that_do_not_fit_are_refused_with_remedies_that_work():
    graph, overrides = replace(GRAPH, edges=10**9), DEVICE | {"resources.device_memory": "3GB"}
    problem = lay_out([with_gpus(80)], 1, overrides, graph).problem
    assert "to hold the edges there" in problem and "resources.graph_on=auto" in problem
    enough = re.search(r"Raise resources.device_memory to (\w+)", problem)[1]
    assert only_plan(with_gpus(80), overrides | {"resources.device_memory": enough}, graph).tuning.device_edges


def test_a_users_model_leaves_the_graph_half_of_what_is_spare():
    own = planner({"model": "mine:Net"})
    estimates = own.estimates(True, guessing(replace(GRAPH, nodes=20_000_000), 1)(own.spec, 1))
    budget = DeviceBudget(estimates, 16 * GB)
    assert budget.obstacle() is None
    assert 4 * GB < budget.edges + budget.features_beside_edges() < (16 * GB - estimates.device) / 2


def test_without_a_feature_cache_only_the_edges_go_to_the_device():
    tuning = only_plan(with_gpus(80), {"resources.feature_cache": 0}).tuning
    assert (tuning.device_edges, tuning.device_cache) == (True, 0) and tuning.gather_threads > 1


def test_a_cpu_trainers_copy_is_its_own_memory_and_shrinks_to_its_limits():
    host, whole = only_plan(node("a", 64)), only_plan(node("a", 64), DEVICE)
    assert whole.device_share == 1 and whole.trainer_memory - host.trainer_memory > GRAPH.nodes * 1024 + GRAPH.edges * 4
    limited = only_plan(node("a", 64), DEVICE | {"resources.device_memory": "1GB"})
    assert 500 * MB < limited.tuning.device_cache < parse_size("1GB") - GRAPH.edges * 4
    short = lay_out([node("a", 5)], 1, DEVICE)
    assert 0 < short.nodes[0].device_share < 1 and "of features, not" in short.describe()


def test_graph_on_does_not_change_the_store():
    nodes = [node(str(index), 64) for index in range(4)]
    no_room = {"resources.trainers": 1, "resources.device_memory": "50MB"}
    assert [planner(no_room | each).partitions(nodes, GRAPH) for each in (HOST, DEVICE)] == [1, 1]


def test_samplers_keep_up_with_the_gpu_as_far_as_cores_and_memory_allow():
    def tuning(overrides=DEEP, **machine):
        return only_plan(with_gpus(80, **machine), HOST | {"resources.feature_cache": 0} | overrides).tuning

    roomy = tuning(cpus=128)
    assert 8 < roomy.samplers < 32 and roomy.prefetch == 2 * roomy.samplers + 1 and roomy.gather_threads > 1
    assert tuning(cpus=256) == roomy
    assert tuning({"training.batch_size": 32}, cpus=128).samplers == 1
    assert 1 < (few := tuning(cpus=8)).samplers == 7 - few.gather_threads
    for short in (tuning(cpus=128, memory_gb=9), tuning(cpus=128, shm_free=800 * MB)):
        assert 1 < short.samplers < roomy.samplers and short.prefetch == 2 * short.samplers + 1
    asked = tuning(DEEP | {"resources.samplers": 40, "resources.prefetch": 5}, cpus=8)
    assert (asked.samplers, asked.prefetch) == (40, 5)
    assert tuning(DEEP | {"resources.prefetch": 3}, cpus=128).samplers == 3


def test_samplers_do_not_crowd_out_the_caches():
    nodes = [with_gpus(80, 9.5, 128, name=name) for name in "ab"]
    for plan in lay_out(nodes, 2, HOST | DEEP | {"training.batch_size": 2048}).nodes:
        assert 1 < plan.tuning.samplers < 10 and plan.tuning.cache > 100 * MB
