"""Plans of jobs that sample nothing, for clusters that are only described."""

import re
from dataclasses import replace

import raygnn
from raygnn.graph.format.dimensions import Dimensions
from raygnn.planning.placement.planner import guessing
from raygnn.spec.units import GB
from tests.support.graphs import make_store, untidy_graph
from tests.support.nodes import node, planner

HUNDRED_GB = {"nodes": "111M", "edges": "1.6B", "features": 200, "classes": 172}
WHOLE = {"mode": "full_graph"}


def test_ten_small_cards_take_a_hundred_gigabytes_with_one_setting():
    cluster = [{"memory": "128GB", "cpus": 40, "gpus": 10, "device_memory": "11GB"}]
    plan = raygnn.plan(cluster=cluster, dimensions=HUNDRED_GB, training=WHOLE, resources={"device_memory": "10240MB"})
    (node,) = plan.nodes
    assert plan.fits and sum(name.startswith("trainer") for name in node["actors"]) == 10
    assert node["tables"] > 0 and node["peak"] + node["mapped"] <= node["budget"]
    assert "go to disk" in str(plan)


def test_a_budget_too_small_is_refused_with_the_least_that_would_do():
    def plan(size):
        cluster = [{"memory": "64GB", "gpus": 1, "device_memory": "11GB"}]
        keys = {"training": WHOLE, "model": {"hidden": 4096, "layers": 3}, "resources": {"device_memory": f"{size}MB"}}
        return raygnn.plan(cluster=cluster, dimensions={"nodes": 10_000, "edges": 50_000, "features": 64}, **keys)

    least = int(re.search(r"resources.device_memory=(\d+)MB", plan(1000).problem)[1])
    assert plan(least).fits and not plan(least - 1).fits


MANY_NODES = Dimensions(nodes=20_000_000, edges=40_000_000, features=4, classes=10, row_bytes=16)
ELASTIC = {"resources.trainers": {"min": 1, "max": 2}}


def lay_out_with_final_pass(nodes, overrides=None, layerwise=True):
    return replace(planner(overrides), layerwise=layerwise).layout(nodes, guessing(MANY_NODES, 1))


def trainers_by_node(layout):
    return {plan.node.name: len(plan.numbers("trainer")) for plan in layout.nodes if plan.numbers("trainer")}


def test_a_node_with_room_to_train_but_not_for_the_final_pass_gets_no_trainer():
    nodes = [node("large", 8, cpus=1), node("small", 1.3, cpus=1)]
    assert trainers_by_node(lay_out_with_final_pass(nodes, ELASTIC, layerwise=False)) == {"large": 1, "small": 1}
    assert set(trainers_by_node(lay_out_with_final_pass(nodes, ELASTIC))) == {"large"}


def test_a_job_that_has_room_only_to_train_is_refused_with_remedies_that_work():
    nodes, cap = [node("only", 16)], {"resources.memory_per_node": "2600MB", "resources.trainers": 1}
    assert lay_out_with_final_pass(nodes, cap, layerwise=False).problem is None
    problem = lay_out_with_final_pass(nodes, cap).problem
    assert "task.inference=sampled" in problem
    enough = re.search(r"resources.memory_per_node=([\d.]+\w+)", problem)[1]
    assert lay_out_with_final_pass(nodes, cap | {"resources.memory_per_node": enough}).problem is None


def test_the_final_pass_needs_room_for_its_tables_on_a_disk_or_in_memory():
    assert "of disk" in lay_out_with_final_pass([node("full", 8, disk_free=GB)]).problem
    assert lay_out_with_final_pass([node("small", 4, disk_is_memory=True)]).problem is not None
    assert lay_out_with_final_pass([node("small", 4)]).problem is None
    assert lay_out_with_final_pass([node("large", 64, disk_is_memory=True)]).problem is None


def test_the_plan_shows_the_final_pass_of_a_job_that_has_one():
    keys = {"cluster": [{"memory": "8GB"}], "dimensions": {"nodes": 10_000, "edges": 50_000, "features": 64}}
    assert "final pass, layer by layer" in str(raygnn.plan(**keys))
    assert "final pass" not in str(raygnn.plan(task={"inference": "sampled"}, **keys))


def test_the_plan_shows_the_split_and_a_time(tmp_path):
    graph, cluster = {"store": make_store(tmp_path, untidy_graph(), 2).path}, [{"memory": "8GB", "count": 2}]
    cache, communicate = (
        raygnn.plan(graph=graph, cluster=cluster, training=WHOLE | {"remote_neighbors": strategy})
        for strategy in ("cache", "communicate")
    )
    (layer,) = cache.dependencies["layers"]
    assert communicate.dependencies["layers"] == [{"layer": 2, "cached": 0, "communicated": layer["cached"]}]
    assert f"layer 2: {layer['cached']} cached, 0 communicated" in str(cache) and "Predicted time" in str(cache)
    assert layer["cached"] > 0 and cache.dependencies["predicted_s"] > 0
