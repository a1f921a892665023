"""A job's actors: started where the plan says, and introduced to each other."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import ray

from raygnn.planning.nodes import CPUS_PER_ACTOR
from raygnn.planning.plan import Layout, NodePlan, PlannedActor
from raygnn.runs.events import EventLog
from raygnn.runtime.calls import ActorLost, Deadlines, answers
from raygnn.runtime.gate import GateSettings
from raygnn.runtime.graph_actors import GraphAccess, PartitionActor, SamplerActor, StoreAccess, StoreActor
from raygnn.runtime.launcher import Launch, Occupant, Seat, Site
from raygnn.runtime.managed import Ready
from raygnn.runtime.trainer_actor import TrainerActor
from raygnn.spec.job import Resources
from raygnn.training.messages import TrainerFacts, TrainerSetup

_NEWS_PERIOD_S = 0.5


class Crew:
    def __init__(self, name: str, layout: Layout, resources: Resources, events: EventLog) -> None:
        """Reserve what `layout` needs, or raise `NotYet`."""
        self.layout, self._resources, self._events = layout, resources, events
        self._deadlines = Deadlines.of(resources)
        self._homes = {actor.name: (node, actor) for node in layout.nodes for actor in node.actors}
        self._trainers = [f"trainer {rank}" for rank in range(layout.trainers)]
        self._partitions = [f"partition {index}" for index in range(layout.partitions)]
        self._ready: dict[str, Ready] = {}
        self._news_read_at = 0.0
        seats = [self._seat(node, actor) for node, actor in self._homes.values()]
        sites = {
            node.node.id: Site(
                GateSettings(node.node.name, node.start_budget, node.budget - node.mapped, self._deadlines.waiting),
                node.headroom,
            )
            for node in layout.nodes
        }
        self._launch = Launch(name, seats, sites, self._deadlines.starting, events.say)

    def start(
        self,
        store: Path,
        setup: TrainerSetup,
        predictions: Path,
        on_trainer: Callable[[Ready, TrainerFacts], None],
    ) -> None:
        """The heavy phase: nodes proceed on their own, and no actor waits for a peer in lock-step."""
        launch, home = self._launch, self.layout.nodes[0].node.id
        launch.open_gates()
        store_actor = launch.seat("store", Occupant(StoreActor, (store, setup.manifest, predictions), retried=False))
        access = StoreAccess(
            store, setup.manifest, home, store_actor, self._resources.local_dir, self._deadlines.starting
        )
        # Trainers take longest, so their processes come first.
        for name, (node, actor) in sorted(self._homes.items(), key=lambda item: item[1][1].role != "trainer"):
            if actor.role != "store":
                launch.seat(name, self._occupant(node, actor, access, setup))

        def announce(name: str, ready: Ready) -> None:
            node, actor = self._homes[name]
            self._ready[name] = ready
            if actor.role != "store":
                self._events.emit("actor_ready", role=actor.role, name=name, node=node.node.id, **asdict(ready))
            if actor.role == "trainer":
                on_trainer(ready, self._tell([name], "facts")[0])

        launch.wait_until_ready(announce)

    def join(self, setup: TrainerSetup) -> None:
        """The light phase. Its deadline starts only now, however long any actor took to load."""
        actors, resources, calls = self._launch.actors, self._resources, dict[str, ray.ObjectRef]()
        arrays, partitions = (
            self._tell(self._partitions, "arrays"),
            [actors[name] for name in self._partitions],
        )
        with_trainers = [node for node in self.layout.nodes if node.numbers("trainer")]
        for node in with_trainers:
            tuning, local = node.tuning, {index: arrays[index] for index in node.numbers("partition")}
            graph = GraphAccess(setup.manifest, local, partitions, tuning.features_on_disk, self._deadlines.stepping)
            targets = actors[_first_sampler(node)].targets.remote()
            for rank in node.numbers("trainer"):
                names = [f"sampler {rank}.{index}" for index in range(tuning.samplers)]
                calls |= {name: actors[name].connect.remote(graph, targets, setup.schedule) for name in names}
                calls[f"trainer {rank}"] = actors[f"trainer {rank}"].connect.remote(
                    graph,
                    {name: actors[name] for name in names},
                    actors["store"],
                    self._launch.gates[node.node.id],
                    tuning,
                )
        self.wait(calls, "connect")
        group = len(self._trainers), len(with_trainers) == 1, resources.rendezvous_timeout_s
        (rendezvous,) = self._tell(self._trainers[:1], "host_rendezvous", *group)
        joining = {name: actors[name].join.remote(rendezvous, rank) for rank, name in enumerate(self._trainers)}
        answers(joining, "join the other trainers", self._deadlines.rendezvous)

    def call_trainers(self, method: str, *args: Any) -> dict[str, ray.ObjectRef]:
        return self._call(self._trainers, method, *args)

    def tell_trainers(self, method: str, *args: Any) -> list[Any]:
        return self._tell(self._trainers, method, *args)

    def tell_store(self, method: str) -> None:
        answers(self._call(["store"], method), method.replace("_", " "), self._deadlines.starting)

    def best_weights(self) -> bytes:
        weights: bytes = self._tell(self._trainers[:1], "best_weights")[0]
        return weights

    def wait(self, calls: Mapping[str, ray.ObjectRef], doing: str) -> list[Any]:
        try:
            if time.monotonic() - self._news_read_at > _NEWS_PERIOD_S:
                self._news_read_at = time.monotonic()
                self._launch.pass_on_news()
            return answers(calls, doing, self._deadlines.stepping)
        except ActorLost as lost:
            if lost.name in self._ready:
                node, actor = self._homes[lost.name]
                pid = self._ready[lost.name].pid
                self._events.emit("actor_lost", role=actor.role, name=lost.name, node=node.node.id, pid=pid)
            raise

    def memory(self) -> list[dict[str, Any]]:
        highest = self._launch.highest_use()
        return [
            {
                "node": node.node.id,
                "budget": node.budget,
                "planned_peak": node.peak,
                "measured_peak": highest[node.node.id],
            }
            for node in self.layout.nodes
        ]

    def close(self) -> None:
        self._launch.close()

    def _call(self, names: list[str], method: str, *args: Any) -> dict[str, ray.ObjectRef]:
        return {name: getattr(self._launch.actors[name], method).remote(*args) for name in names}

    def _tell(self, names: list[str], method: str, *args: Any) -> list[Any]:
        return self.wait(self._call(names, method, *args), f"answer ({method})")

    def _seat(self, node: NodePlan, actor: PlannedActor) -> Seat:
        """A share of a CPU is reserved, since a node of one core must be able to hold every role."""
        cpus = min(CPUS_PER_ACTOR, int(10_000 * node.node.free_cpus / len(node.actors)) / 10_000)
        resources = {
            "CPU": 0 if actor.role == "store" else cpus,
            "GPU": int(actor.role == "trainer" and self.layout.device > 0),
        }
        group = f"trainer {actor.number[0]}" if actor.role == "sampler" else actor.name
        return Seat(actor.entrant, node.node.id, group, resources)

    def _occupant(self, node: NodePlan, actor: PlannedActor, store: StoreAccess, setup: TrainerSetup) -> Occupant:
        if actor.role == "trainer":
            device = self._resources.device if self.layout.device else "cpu"
            return Occupant(
                TrainerActor, (setup, device, self._resources.device_memory, node.threads), options=_trainer_options()
            )
        if actor.role == "sampler":
            return Occupant(SamplerActor, (store, actor.name == _first_sampler(node)))
        has_clients = len(node.numbers("trainer")) < len(self._trainers)
        return Occupant(PartitionActor, (actor.number[0], store, has_clients, node.tuning.features_on_disk))


def _first_sampler(node: NodePlan) -> str:
    return f"sampler {node.numbers('trainer')[0]}.0"


def _trainer_options() -> dict[str, Any]:
    """Turn off glibc's caches of small blocks, which can only be done before a process starts.

    The scraps that they hold lie between a trainer's large blocks and keep those from merging. With them the
    heap grew for dozens of steps, to twice what was in use.
    """
    tunables = ["glibc.malloc.tcache_count=0", "glibc.malloc.mxfast=0", os.environ.get("GLIBC_TUNABLES")]
    return {"runtime_env": {"env_vars": {"GLIBC_TUNABLES": ":".join(filter(None, tunables))}}}
