"""The cores that trainers use and reserve, on idle and on busy clusters."""

import random
from dataclasses import replace

import pytest

from raygnn.planning.nodes import Held, ResourcesUnavailable
from raygnn.spec.units import GB
from tests.support.nodes import lay_out, node


def busy(idle, jobs=0, programs=0, lent=0):
    """Return the node with CPUs held by other raygnn jobs, by other programs, and by the job's caller."""
    return replace(idle, free_cpus=idle.cpus - jobs - programs - lent, other_jobs=Held(jobs), lent_cpus=lent)


def reserved(layout):
    """Return the CPUs that each trainer reserves."""
    counts = [(plan, len(plan.numbers("trainer"))) for plan in layout.nodes]
    return [plan.cpus_to_reserve(count, 0, layout.device > 0) for plan, count in counts for _ in range(count)]


def threads(layout):
    return {plan.threads for plan in layout.nodes if plan.numbers("trainer")}


@pytest.mark.parametrize(
    ("cpus", "settings", "expected"),
    [
        (8, {}, [8]),
        (8, {"trainers": 2}, [4, 4]),
        (8, {"trainers": {"min": 1, "max": 8}, "cpus_per_trainer": 3}, [3, 3]),
        (2, {"trainers": 4}, [0.5] * 4),
        (2, {"cpus_per_trainer": 4}, [2]),
    ],
)
def test_trainers_reserve_their_cores_where_the_cluster_has_them(cpus, settings, expected):
    layout = lay_out([node("a", 64, cpus)], 1, {f"resources.{key}": value for key, value in settings.items()})
    assert reserved(layout) == expected
    assert ("a trainer has 2 cores instead of 4" in str(layout.notes)) == (settings == {"cpus_per_trainer": 4})


def test_a_trainer_on_a_gpu_leaves_cores_for_the_other_gpus():
    (cpus,) = reserved(lay_out([node("a", 256, 16, gpus=8, device_memory=80 * GB)], 1, {"resources.trainers": 1}))
    assert 1 <= cpus <= 2


def test_other_jobs_are_waited_for_and_other_programs_are_not():
    idle = node("a", 64)
    with pytest.raises(ResourcesUnavailable, match="the cores of 1 trainer"):
        lay_out([busy(idle, jobs=1)], 1)
    beside = lay_out([busy(idle, programs=1)], 1)
    assert (reserved(beside), threads(beside)) == ([7], threads(lay_out([idle], 1)))
    assert "share some with other programs" in str(beside.notes)


def test_trainers_do_not_crowd_onto_one_node_while_a_job_holds_the_others_memory():
    full, settings = node("b", 64, held_gb=63.9), {"resources.trainers": 2}
    with pytest.raises(ResourcesUnavailable, match="memory that other jobs hold"):
        lay_out([node("a", 64), replace(full, other_jobs=Held(memory=full.memory - full.free_memory))], 1, settings)
    assert reserved(lay_out([node("a", 64), full], 1, settings)) == [4, 4], "another program may never end"


def test_the_callers_cpus_are_used_first_and_are_not_reserved_again():
    nodes = [busy(node("a", 64), programs=6, lent=2), node("b", 64)]
    layout = lay_out(nodes, 1, {"resources.trainers": 1, "resources.cpus_per_trainer": 2})
    assert ([plan.node.id for plan in layout.nodes], reserved(layout), threads(layout)) == (["a"], [0], {2})


@pytest.mark.parametrize("seed", range(3))
def test_other_jobs_change_neither_shards_nor_threads_and_no_core_is_used_twice(seed):
    choose, started = random.Random(seed), 0
    for _ in range(10):
        cpus, count = choose.choice([2, 8, 12]), choose.randint(1, 3)
        nodes, most = [node(f"n{index}", 64, cpus) for index in range(count)], count * choose.choice([1, 2])
        settings = {"resources.trainers": choose.choice(["auto", 1, {"min": 1, "max": most}])}
        alone = lay_out(nodes, 1, settings)
        try:
            layout = lay_out([busy(each, jobs=choose.choice([0, 1, cpus // 2, cpus])) for each in nodes], 1, settings)
        except ResourcesUnavailable:
            continue
        started += 1
        assert (layout.shards, threads(layout), set(reserved(layout))) == (
            alone.shards,
            threads(alone),
            set(reserved(alone)),
        )
        assert all(plan.cores * len(plan.numbers("trainer")) <= plan.node.free_cpus for plan in layout.nodes)
    assert started
