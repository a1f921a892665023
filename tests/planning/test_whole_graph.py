"""Plans of jobs that sample nothing, for clusters that are only described."""

import re

import raygnn
from tests.support.graphs import make_store, untidy_graph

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


def test_a_sampled_job_has_room_for_its_last_pass_only_where_the_nodes_do():
    def tables(memory):
        plan = raygnn.plan(
            cluster=[{"memory": memory, "count": 8}],
            dimensions=HUNDRED_GB | {"features": 8},
            resources={"trainers": 32},
        )
        return min(node["tables"] for node in plan.nodes)

    assert tables("10GB") < 0 <= tables("256GB")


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
