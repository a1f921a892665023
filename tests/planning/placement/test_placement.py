import random
import re
from dataclasses import replace

import pytest

import raygnn
from raygnn import InputError
from raygnn.planning.memory.estimates import TrainerMeasurement
from raygnn.planning.nodes import ResourcesUnavailable
from raygnn.planning.placement.planner import guessing
from raygnn.spec.loading.loader import parse_overrides
from raygnn.spec.units import GB, MB, format_size
from tests.support.nodes import GRAPH, lay_out, node, planner


def homes(layout, role):
    return dict(sorted((number, plan.node.name) for plan in layout.nodes for number in plan.numbers(role)))


@pytest.mark.parametrize("seed", range(150))
def test_no_plan_passes_a_budget_and_every_remedy_works(seed):
    draw = random.Random(seed)
    on_gpus = draw.random() < 0.3
    nodes = [
        node(str(index), draw.choice([1.5, 2, 3, 6, 20]), draw.choice([1, 4, 32]), on_gpus * draw.randint(1, 4))
        for index in range(draw.randint(1, 6))
    ]
    least, partitions = draw.randint(1, len(nodes) + (not on_gpus)), draw.randint(1, 8)
    overrides = {
        "resources.trainers": {"min": least, "max": least + draw.randint(0, 5)},
        "resources.memory_per_node": draw.choice([None, "80%", "2GB", "5GB"]),
        "training.batch_size": draw.choice([64, 1024, 8192]),
        "model.name": draw.choice(["sage", "gat"]),
    }
    layout = lay_out(nodes, partitions, overrides)
    if layout.problem is not None:
        for remedy in re.findall(r"[\w.]+=\w+", layout.problem):
            assert lay_out(nodes, partitions, overrides | parse_overrides([remedy])).problem is None
        return
    assert list(homes(layout, "partition")) == list(range(partitions))
    assert list(homes(layout, "trainer")) == list(range(layout.trainers))
    assert least <= layout.trainers <= layout.shards
    assert homes(layout, "sampler") == homes(layout, "trainer")
    for plan in layout.nodes:
        assert plan.steady + plan.mapped <= plan.budget <= plan.node.free_memory
        assert plan.peak + plan.code <= plan.budget
        assert plan.steady - plan.object_store + plan.headroom <= plan.node.free_memory
        assert not on_gpus or len(plan.numbers("trainer")) <= plan.node.gpus
        assert sorted(name for wave in plan.starts[0] for name in wave) == sorted(actor.name for actor in plan.actors)


def test_partitions_go_to_their_trainers_and_are_counted_once():
    layout = lay_out([node("a", 32), node("b", 32)], 4, {"resources.trainers": 4})
    assert homes(layout, "trainer") == homes(layout, "partition") == {0: "a", 1: "a", 2: "b", 3: "b"}
    more = lay_out([node("a", 32), node("b", 32)], 4, {"resources.trainers": 4, "resources.samplers": 4})
    assert more.nodes[1].mapped == layout.nodes[1].mapped


def test_a_refusal_names_the_largest_actor_of_each_role():
    graph = replace(GRAPH, features=0, row_bytes=0, node_types=(("node", GRAPH.nodes, 0),))

    def unequal(spec, shards):
        workload = guessing(graph, 2)(spec, shards)
        sizes = zip(workload.partitions, (1_900_000, 100_000), strict=True)
        return replace(workload, partitions=[replace(each, nodes=(count,)) for each, count in sizes])

    layout = planner({"model.embeddings": 64}).layout([node("a", 1)], unequal)
    first, last = (actor.footprint for actor in layout.nodes[0].actors if actor.role == "partition")
    assert first.steady > last.steady and f"2 partitions of up to {format_size(first.steady)}" in layout.problem


def test_unequal_nodes_take_unequal_shares():
    layout = lay_out([node("small", 1.5), node("large", 16)], 2, {"resources.trainers": 4})
    assert list(homes(layout, "trainer").values()) == ["small", "large", "large", "large"]
    assert set(homes(layout, "partition").values()) == {"large"}


def test_memory_is_given_up_in_order_and_that_is_said():
    overrides = {"resources.samplers": 3, "resources.prefetch": 8, "training.batch_size": 2048}
    nodes, stages = [node("head", 64, cpus=0), node("a", 64), node("b", 64)], []
    for budget in range(6000, 1000, -10):
        layout = lay_out(nodes, 2, {**overrides, "resources.memory_per_node": f"{budget}MB"})
        if layout.problem or layout.trainers < 2:
            break
        tuning = layout.nodes[1].tuning
        said = " ".join(note for note in layout.notes if " node a" in note or " nodes a" in note)
        stage = ("cache is" in said, tuning.prefetch < 8, tuning.samplers < 3, tuning.features_on_disk)
        assert stage[1:] == ("prefetch is" in said, "sampler" in said, "on disk" in said)
        assert tuning.cache == 0 or not any(stage[1:])
        stages += [stage] * (stage not in stages[-1:])
    assert stages == [(True,) * given_up + (False,) * (4 - given_up) for given_up in range(5)]


def test_auto_takes_every_free_gpu_or_a_trainer_for_each_node():
    head, busy = node("head", 8, cpus=0), replace(node("b", 64, gpus=4), free_gpus=1)
    on_gpus = lay_out([head, node("a", 64, gpus=2), busy], 2)
    assert (list(homes(on_gpus, "trainer").values()), on_gpus.shards) == (["a", "a", "b"], 6)
    on_cpus = lay_out([head, node("a", 64), node("b", 64)], 2)
    assert list(homes(on_cpus, "trainer").values()) == ["a", "b"]
    assert lay_out([node("a", 64), node("b", 64)], 2, {"training.shards": 1}).trainers == 1


def test_auto_partitions_grow_until_the_features_fit_in_memory():
    large = replace(GRAPH, nodes=16_000_000)
    choose = planner({"resources.trainers": 1}).partitions
    assert choose([node(str(n), 64) for n in range(4)], large) == 1
    assert choose([node(str(n), 7) for n in range(4)], large) == 4
    assert choose([node("alone", 7)], large) == 1


def test_label_selectors():
    nodes = [node(name, 16, labels={"market": name}) for name in ("spot", "fixed", "reserved")]
    placement = {
        "partitions": {"market": "!spot"},
        "trainers": {"market": "in(spot, fixed)"},
        "samplers": {"market": "!in(fixed)"},
    }
    layout = lay_out(nodes, 2, {"resources.placement": placement})
    assert set(homes(layout, "trainer").values()) == {"spot"}
    assert "spot" not in homes(layout, "partition").values()
    with pytest.raises(InputError, match=r"placement.trainers: no node matches.*market=fixed"):
        lay_out(nodes, 2, {"resources.placement.trainers.market": "free"})


def test_what_other_jobs_hold_is_respected():
    assert set(homes(lay_out([node("a", 16, held_gb=15.4), node("b", 16)], 2), "trainer").values()) == {"b"}
    with pytest.raises(ResourcesUnavailable, match="memory that other jobs hold"):
        lay_out([node("a", 16, held_gb=15.5)], 1)
    with pytest.raises(ResourcesUnavailable, match=r"2 GPUs .*1 of 2 are free"):
        lay_out([replace(node("a", 16, gpus=2), free_gpus=1)], 1, {"resources.trainers": 2})


@pytest.mark.parametrize(
    ("nodes", "overrides", "message"),
    [
        (
            [node("a", 16)],
            {"resources.memory_per_node": "500MB"},
            r"needs 1.\dGB and has 500MB.*1 trainer of.*memory_per_node=\d+MB",
        ),
        ([node("a", 16, available=GB // 2)], {}, "has 512MB available.*Use larger nodes"),
        ([node("a", 16, shm_free=MB)], {}, r"in /dev/shm, which has 1.0MB.*--shm-size"),
        ([node("a", 16, cpus=0), node("b", 16, disk_free=GB)], {}, "of disk.*resources.local_dir"),
        ([node("a", 16, cpus=0), node("b", 2, disk_is_memory=True)], {}, "node b needs 3"),
        ([node("a", 16, gpus=1)], {"resources.device_memory": "700MB"}, "on its GPU, and 700MB is available. Raise"),
    ],
)
def test_a_job_that_cannot_fit_is_told_why(nodes, overrides, message):
    assert re.search(message, lay_out(nodes, 1, overrides).problem)


def test_copies_in_a_folder_in_memory_count_while_actors_start():
    own = replace(
        planner({"resources.trainers": 4}), measured=lambda *_: TrainerMeasurement(1500 * MB, 350 * MB, 8, 100)
    )
    plan = own.layout([node("a", 8, cpus=0), node("b", 7.5, disk_is_memory=True)], guessing(GRAPH, 1)).nodes[1]
    assert plan.copies > 2 * GB
    assert plan.copies + plan.starts[1] + plan.code <= plan.budget


def test_the_node_with_the_store_maps_the_features_that_another_caches():
    nodes = [node("a", 32, cpus=1), node("b", 32, cpus=1)]
    layout = lay_out(nodes, 2)
    home, other = layout.nodes
    assert home.tuning.whole_store and not home.tuning.cache and not other.tuning.whole_store
    assert home.mapped >= other.mapped + other.tuning.cache > other.mapped
    assert not any("short" in note for note in layout.notes)
    assert not lay_out(nodes, 2, {"resources.feature_cache": "10MB"}).nodes[0].tuning.whole_store


def test_gpus_on_a_node_without_cpus_do_not_count():
    assert lay_out([node("head", 16, cpus=0, gpus=1), node("a", 16)], 1).device == 0


def test_a_small_dev_shm_costs_prefetch_first():
    roomy = lay_out([node("a", 16)], 1).nodes[0]
    tight = lay_out([node("a", 16, shm_free=roomy.object_store - 1)], 1)
    assert tight.problem is None and tight.nodes[0].tuning.prefetch < roomy.tuning.prefetch


def test_a_measured_peak_changes_the_order_of_starts():
    own = planner(
        {"model": "mine:Net", "resources.trainers": 4, "training.batch_size": 4, "resources.memory_per_node": "5GB"}
    )
    workload = guessing(replace(GRAPH, nodes=1000), 1)
    assert own.layout([node("a", 16)], workload).nodes[0].starts[0][0] == ["trainer 0"]
    informed = replace(own, measured=lambda *_: TrainerMeasurement(2 * GB, 350 * MB, 8, 100)).layout(
        [node("a", 16)], workload
    )
    assert [sum(name.startswith("trainer") for name in wave) for wave in informed.nodes[0].starts[0]] == [1, 1, 1, 1]
    assert informed.nodes[0].peak > informed.nodes[0].steady + GB


def test_a_cluster_and_a_graph_that_do_not_exist():
    graph = {"nodes": "111M", "edges": "1.6B", "features": 128, "classes": 172}
    plan = raygnn.plan(cluster=["count=2,memory=256GB,cpus=32,gpus=4,device_memory=24GB"], dimensions=graph)
    assert plan.fits and "8 trainers on GPUs, 2 partitions" in str(plan)
    assert sum(each["mapped"] for each in plan.nodes) > 111e6 * 128 * 4 + 1.6e9 * 4
    assert not raygnn.plan(cluster=[{"memory": "8GB"}], dimensions=graph).fits
    with pytest.raises(InputError, match=r"cluster: memroy: unknown key\. Did you mean 'memory'"):
        raygnn.plan(cluster=["memroy=8GB"], dimensions=graph)
