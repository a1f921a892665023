"""What `raygnn check` asks of Ray: a look at each node's hardware, a probe on each device, and a kill."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray

from raygnn.control.calls import Deadline, Handle
from raygnn.control.executor import Executor, gather, stop_and_wait
from raygnn.planning.nodes import Node
from raygnn.runtime.node.hardware import GpuHardware, find_gpus
from raygnn.runtime.ray import gcs
from raygnn.runtime.ray.actors import actors_process, guarded_methods, raygnn_ping
from raygnn.runtime.ray.calls import RayFuture, RayHandle, guarded, on_node
from raygnn.runtime.workers.probe import DeviceProbe


def _construct(probe: DeviceProbe, on_gpu: bool) -> None:
    DeviceProbe.__init__(probe, on_gpu, actors_process())


_methods = guarded_methods(DeviceProbe) | {"__init__": _construct, "raygnn_ping": raygnn_ping}
_ProbeActor: Any = ray.remote(type("DeviceProbe", (DeviceProbe,), _methods))
_find_gpus = ray.remote(num_cpus=0, max_retries=0)(guarded(find_gpus))


def gpus_of(executor: Executor, nodes: Sequence[Node], deadline: Deadline) -> dict[str, GpuHardware]:
    """Return by node id the GPUs that each node has, whether or not Ray offers them."""
    tasks = [(node.name, _find_gpus.options(**on_node(node.id))) for node in nodes]
    calls = [RayFuture[GpuHardware](f"node {name}", gcs.ask(task.remote)) for name, task in tasks]
    found = gather(executor, calls, "list its GPUs", deadline)
    return {node.id: gpus for node, gpus in zip(nodes, found, strict=True)}


@contextmanager
def device_probes(executor: Executor, nodes: Sequence[Node], on_gpus: bool) -> Iterator[list[Handle[DeviceProbe]]]:
    """Start a probe for each entry of `nodes`, in which a node may come several times. End them after the block."""
    probes: list[Handle[DeviceProbe]] = []
    try:
        for rank, node in enumerate(nodes):
            actor = _ProbeActor.options(num_cpus=0, num_gpus=int(on_gpus), **on_node(node.id))
            probes.append(RayHandle(f"rank {rank} on node {node.name}", gcs.ask(actor.remote, on_gpus)))
        yield probes
    finally:
        stop_and_wait(executor, probes)


def kill_actor(executor: Executor, name: str) -> None:
    """Kill the actor that has this name in the driver's namespace, and wait until it is dead."""
    stop_and_wait(executor, [RayHandle[object](name, gcs.ask(ray.get_actor, name))])
