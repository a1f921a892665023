"""Replanning a running job, and choosing who works. No cluster is involved."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from raygnn import RunError
from raygnn.planning.elastic.changes import changes_for, running_actors
from raygnn.planning.elastic.failures import Backoff, FailureCounter
from raygnn.planning.elastic.membership import (
    GROWTH_PATIENCE_S,
    choose_group,
    is_indispensable,
    should_regroup,
    with_dependants,
)
from raygnn.planning.elastic.revision import revise
from raygnn.planning.nodes import ResourcesUnavailable
from raygnn.planning.placement.planner import guessing
from raygnn.spec.units import GB
from tests.support.nodes import GRAPH, node, planner


class Job:
    """Plays the worker pool's part, with starts that take no time unless a test says so."""

    def __init__(self, nodes, partitions, least=1, most=4, overrides=None):
        self.nodes, self.least, self.partitions = list(nodes), least, partitions
        self.planner = planner({"resources.trainers": {"min": least, "max": most}, **(overrides or {})})
        self.members, self.plans, self.lives, self.last = [], {}, itertools.count(), None
        layout = self.planner.layout(self.nodes, guessing(GRAPH, partitions))
        assert layout.problem is None
        self.shards = layout.shards
        self.estimates = self.planner.estimates(layout.device > 0, guessing(GRAPH, partitions)(self.spec, self.shards))
        self.adopt(layout)
        self.settle()

    @property
    def spec(self):
        return self.planner.spec

    def adopt(self, layout):
        self.members = changes_for(layout, self.members, self.lives).members
        self.plans |= {plan.node.id: plan for plan in layout.nodes}

    def replan(self, barred=(), **keys):
        running = running_actors(self.members, self.plans)
        layout = revise(self.spec, self.nodes, running, self.shards, self.estimates, barred, **keys)
        if layout is not None:
            self.adopt(layout)
        return layout

    def start(self, role=None):
        self.members = [replace(m, ready=m.ready or role in (None, m.role)) for m in self.members]

    def settle(self):
        self.start()
        self.last = self.group()
        self.members = [member for member in self.members if not member.leaving]

    def group(self):
        return choose_group(self.members, self.least, self.partitions, self.last)

    def lose(self, name, drained=False):
        self.nodes = [each for each in self.nodes if each.id != name]
        marked = [replace(m, leaving="drained") if m.node_id == name else m for m in self.members]
        self.members = [member for member in marked if drained or member.node_id != name]

    def homes(self, role):
        return [member.node_id for member in getattr(self.group(), role)]


def small(name, **more):
    return node(name, 16, cpus=1, **more)


HEAD = node("head", 16, cpus=0)


def test_a_new_node_gets_a_trainer_and_the_partitions_whose_seeds_it_takes():
    job = Job([HEAD, small("a")], partitions=4)
    job.nodes.append(small("b"))
    job.replan()
    assert job.group() == job.last
    job.settle()
    assert (job.homes("trainers"), job.homes("partitions")) == (["a", "b"], ["a", "a", "b", "b"])
    assert job.replan() is None


def test_a_lost_nodes_successor_takes_its_rank_and_its_partition_and_nothing_else_moves():
    job = Job([HEAD, *map(small, "abc")], partitions=3, most=3)
    before = job.homes("trainers")
    job.lose(before[1])
    job.nodes.append(small("d"))
    job.replan()
    job.settle()
    assert job.homes("trainers") == job.homes("partitions") == [before[0], "d", before[2]]


def test_nothing_goes_to_a_barred_node():
    job = Job([HEAD, small("a")], partitions=2)
    job.nodes += [small("b"), small("c")]
    job.replan(barred=["b"])
    assert {member.node_id for member in job.members} == {"head", "a", "c"}


def test_a_job_below_its_minimum_says_what_it_waits_for():
    job = Job([HEAD, small("a", gpus=1), small("b", gpus=1)], partitions=2, least=2, most=2)
    job.lose("b")
    with pytest.raises(ResourcesUnavailable, match="nodes for 2 trainers"):
        job.replan()
    assert job.group() == "2 trainers (it has 1)"


def with_gpus(name, gpus, device_gb):
    return node(name, 64, 16, gpus, device_memory=int(device_gb * GB), device_free=int(device_gb * GB))


def test_nodes_that_join_decide_for_themselves_where_the_graph_goes():
    job = Job([HEAD, with_gpus("small", 1, 1.15)], partitions=2)
    job.nodes += [with_gpus("large", 1, 80), with_gpus("medium", 1, 3)]
    job.replan()
    plans = [job.plans[name] for name in ("small", "medium", "large")]
    assert [plan.tuning.device_edges for plan in plans] == [False, True, True]
    assert plans[0].tuning.samplers > 1 and 0 < plans[1].device_share < plans[2].device_share == 1


@pytest.mark.parametrize("graph_on", ["auto", "device"])
@pytest.mark.parametrize(("before_gb", "after_gb"), [(80, 1.05), (3, 1.05), (3, 80), (1.2, 80)])
def test_a_running_trainer_keeps_what_it_holds_whatever_its_gpu_has_free(graph_on, before_gb, after_gb):
    first = replace(with_gpus("a", 2, before_gb), free_gpus=1)
    job = Job([HEAD, first], partitions=2, overrides={"resources.graph_on": graph_on})
    before = job.plans["a"].tuning
    job.nodes[1:] = [with_gpus("a", 2, after_gb), with_gpus("b", 1, 80)]
    assert job.replan().trainers == 3
    after = job.plans["a"].tuning
    assert (after.device_edges, after.samplers) == (before.device_edges, before.samplers)
    assert after.device_cache == before.device_cache or not before.device_edges


def test_changes_are_made_together_unless_a_start_drags_on():
    job = Job([HEAD, small("a")], partitions=4)
    job.nodes += [small("b"), small("c")]
    job.replan()
    job.start("partition")
    job.start("sampler")
    assert job.group() != job.last and not should_regroup(job.last, job.group(), job.members, 1000)
    job.members = [replace(member, ready=member.ready or member.node_id == "b") for member in job.members]
    assert not should_regroup(job.last, job.group(), job.members, 0)
    assert should_regroup(job.last, job.group(), job.members, GROWTH_PATIENCE_S)
    job.start()
    assert should_regroup(job.last, job.group(), job.members, 0)


@pytest.mark.parametrize(("least", "stays"), [(1, False), (2, True)])
def test_a_draining_trainer_works_on_only_while_the_job_would_otherwise_stop(least, stays):
    job = Job([HEAD, small("a"), small("b")], partitions=2, least=least, most=2)
    job.lose("b", drained=True)
    job.nodes.append(small("c"))
    job.replan()
    assert ("b" in job.homes("trainers"), "b" in job.homes("partitions")) == (stays, True)
    job.start()
    assert set(job.homes("trainers")) == set(job.homes("partitions")) == {"a", "c"}


def test_a_lost_sampler_does_not_shrink_the_job():
    job = Job([HEAD, small("a"), small("b")], partitions=2)
    job.members = [replace(member, ready=member.name != "sampler 1.0") for member in job.members]
    assert job.group() == "a sampler for trainer 1"


def test_a_trainer_and_its_samplers_go_together():
    job = Job([HEAD, small("a"), small("b")], partitions=2)
    named = {member.name: member for member in job.members}
    second = replace(named["sampler 1.0"], slot="sampler 1.1", number=(1, 1))

    def going(name, *more):
        return {member.name for member in with_dependants([named[name]], [*job.members, *more])}

    assert going("trainer 1", second) == {"trainer 1", "sampler 1.0", "sampler 1.1"}
    assert (going("sampler 1.0"), going("sampler 1.0", second)) == ({"trainer 1", "sampler 1.0"}, {"sampler 1.0"})
    needed = [{name for name in named if is_indispensable(named[name], job.members, least)} for least in (1, 2)]
    assert needed == [{"store", "partition 0", "partition 1"}, set(named)]


@pytest.mark.parametrize("seed", range(40))
def test_whatever_nodes_come_and_go_plans_fit_and_come_to_rest(seed):
    rng, names = random.Random(seed), (f"n{number}" for number in itertools.count())
    gpus = rng.random() < 0.3

    def any_node():
        return node(next(names), rng.choice([2, 3, 6, 16]), rng.choice([1, 2, 8]), gpus * rng.choice([1, 2]))

    job = Job(
        [HEAD, node("first", 32, 2, 2 * gpus)], rng.randint(1, 8), least=rng.randint(1, 2), most=rng.randint(2, 8)
    )
    for _ in range(12):
        if rng.random() < 0.55 or len(job.nodes) == 1:
            job.nodes.append(any_node())
        else:
            job.lose(rng.choice(job.nodes[1:]).id)
        before = running_actors(job.members, job.plans)
        try:
            layout = job.replan()
        except ResourcesUnavailable:
            continue
        job.settle()
        assert sum(held.trainers for held in before.values()) <= len(job.group().trainers) <= job.shards
        assert len(job.group().partitions) == job.partitions and len(job.group().trainers) >= job.least
        assert max(Counter(member.name for member in job.members).values()) == 1
        for plan in layout.nodes if layout else ():
            if plan.node.id not in before:
                assert plan.least_budget <= plan.budget
        rounds = 0
        while job.replan() is not None:
            job.settle()
            assert (rounds := rounds + 1) < 3, "the plan flaps"


def test_failures_count_only_until_the_job_gets_further_than_ever():
    failures = FailureCounter(most=2)
    failures.reached((1, 5))
    for who in ("a", "b", "a", "b"):
        failures.record(who, RunError("forgiven"))
    failures.reached((1, 6))
    failures.record("b", RunError("the first"))
    for _ in range(2):
        failures.record("a", RunError("a later one"))
        failures.reached((1, 6))
    with pytest.raises(RunError, match=r"a failed 3 times.*max_failures.*first cause: the first$"):
        failures.record("a", RunError("the last"))


def test_a_trainer_that_keeps_crashing_early_is_restarted_ever_later():
    backoff = Backoff()
    assert [backoff.delay_s("a", lived_s) for lived_s in (1, 1, 1, 1, 1, 1, 1, 500, 1)] == [
        0,
        2,
        6,
        14,
        30,
        60,
        60,
        0,
        0,
    ]


def gpu_nodes(count):
    return [node(f"n{index}", 64, cpus=16, gpus=4) for index in range(count)]


def test_a_barred_node_costs_a_large_job_only_that_nodes_trainers():
    job = Job(nodes := gpu_nodes(16), partitions=4, most=64)
    for each in nodes[-4:]:
        job.lose(each.id)
    job.nodes = nodes
    layout = job.replan(barred=[nodes[-1].id])
    assert layout.trainers == 60 and not any("short" in note for note in layout.notes)


def test_a_node_without_memory_costs_a_large_job_only_that_nodes_trainers():
    nodes = [*gpu_nodes(15), node("small", 0.1, cpus=16, gpus=4)]
    job = Job(nodes, partitions=4, most=64)
    assert len(job.homes("trainers")) == 60
    job.lose("n14")
    job.nodes = nodes
    assert job.replan().trainers == 60


def test_a_lost_node_and_its_replacement_each_move_one_partition():
    job = Job(nodes := gpu_nodes(16), partitions=16, most=64)
    homes = job.homes("partitions")
    job.lose("n1")
    for alive in (job.nodes, nodes):
        job.nodes = alive
        job.replan()
        job.settle()
        before, homes = homes, job.homes("partitions")
        assert sum(home != old for home, old in zip(homes, before, strict=True)) == 1
