"""A job's actors: started where the plan says, and introduced to each other."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray

from raygnn.planning.placement import CPUS_PER_ACTOR, Plan
from raygnn.runs.events import EventLog
from raygnn.runtime.calls import Deadline, answer, answers
from raygnn.runtime.graph_actors import GraphAccess, PartitionActor, SamplerActor, StoreAccess, StoreActor
from raygnn.runtime.launcher import Launch, Member, Ready
from raygnn.runtime.trainer_actor import TrainerActor
from raygnn.spec.job import Resources
from raygnn.training.messages import TrainerSetup


class Crew:
    def __init__(self, name: str, plan: Plan, resources: Resources, events: EventLog) -> None:
        self._plan, self._resources, self._events = plan, resources, events
        self._starting = Deadline(resources.start_timeout_s, "resources.start_timeout_s")
        self._stepping = Deadline(resources.step_timeout_s, "resources.step_timeout_s")
        self._launch = Launch(name, self._starting)
        self.trainers = len(plan.trainers)

    def start(self, store: Path, setup: TrainerSetup, predictions: Path) -> None:
        plan, actors, here = self._plan, self._launch.actors, ray.get_runtime_context().get_node_id()
        self._launch.add(
            [Member("store", "store", StoreActor, (store, setup.manifest, predictions), here, 0.001)]
        )
        access = StoreAccess(store, setup.manifest, here, actors["store"], None, self._starting)
        members, holders = [], dict[str, str]()
        for rank, node in enumerate(plan.trainers):
            name = f"trainer {rank}"
            args = setup, self._resources.device if plan.on_gpus else "cpu", self._resources.device_memory, 1
            members.append(Member(name, name, TrainerActor, args, node.id, CPUS_PER_ACTOR, int(plan.on_gpus)))
            for sampler in self._samplers(rank):
                holds = holders.setdefault(node.id, sampler) == sampler
                members.append(Member(sampler, name, SamplerActor, (access, holds), node.id, CPUS_PER_ACTOR))
        for index, node in enumerate(plan.partitions):
            name = f"partition {index}"
            members.append(
                Member(
                    name,
                    name,
                    PartitionActor,
                    (index, access, any(other.id != node.id for other in plan.trainers)),
                    node.id,
                    CPUS_PER_ACTOR,
                )
            )
        self._launch.add(members)
        self._launch.wait(self._announce)

        partitions = {
            f"partition {index}": actors[f"partition {index}"] for index in range(len(plan.partitions))
        }
        arrays = self.wait(
            {name: actor.arrays.remote() for name, actor in partitions.items()}, "list its arrays"
        )
        calls = {}
        for rank, node in enumerate(plan.trainers):
            local = {index: arrays[index] for index, home in enumerate(plan.partitions) if home.id == node.id}
            graph = GraphAccess(setup.manifest, local, list(partitions.values()), self._stepping)
            samplers = {name: actors[name] for name in self._samplers(rank)}
            for name, sampler in samplers.items():
                calls[name] = sampler.connect.remote(
                    graph, actors[holders[node.id]].targets.remote(), setup.schedule
                )
            calls[f"trainer {rank}"] = actors[f"trainer {rank}"].connect.remote(
                graph, samplers, actors["store"], plan.prefetch, 2**28
            )
        self.wait(calls, "connect")
        rendezvous = answer(
            "trainer 0",
            actors["trainer 0"].host_rendezvous.remote(self.trainers, len(holders) == 1, 60),
            "listen",
            self._starting,
        )
        self.wait(
            {f"trainer {r}": actors[f"trainer {r}"].join.remote(rendezvous, r) for r in range(self.trainers)},
            "join",
        )

    def call_trainers(self, method: str, *args: Any) -> dict[str, ray.ObjectRef]:
        names = [f"trainer {rank}" for rank in range(self.trainers)]
        return {name: getattr(self._launch.actors[name], method).remote(*args) for name in names}

    def tell_trainers(self, method: str, *args: Any) -> list[Any]:
        return self.wait(self.call_trainers(method, *args), method.replace("_", " "))

    def tell_store(self, method: str) -> None:
        self.wait(
            {"the store actor": getattr(self._launch.actors["store"], method).remote()},
            method.replace("_", " "),
        )

    def best_weights(self) -> bytes:
        weights: bytes = self.wait(
            {"trainer 0": self._launch.actors["trainer 0"].best_weights.remote()}, "send the weights"
        )[0]
        return weights

    def wait(self, calls: Mapping[str, ray.ObjectRef], doing: str) -> list[Any]:
        return answers(calls, doing, self._stepping)

    def close(self) -> None:
        self._launch.close()

    def _samplers(self, rank: int) -> list[str]:
        return [f"sampler {rank}.{index}" for index in range(self._plan.samplers)]

    def _announce(self, member: Member, ready: Ready) -> None:
        self._events.emit(
            "actor_ready",
            role=member.name.split()[0],
            name=member.name,
            node=member.node_id,
            pid=ready.pid,
            gpus=ready.gpus,
        )
