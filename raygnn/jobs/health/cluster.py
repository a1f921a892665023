"""All the checks, in order, on a Ray cluster that this process is connected to."""

import tempfile
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from raygnn.control.calls import Deadlines
from raygnn.control.executor import Executor, gather
from raygnn.control.membership.capacity import Capacity
from raygnn.jobs.health import devices
from raygnn.jobs.health.findings import Finding
from raygnn.jobs.health.training import SmallJob, check_training
from raygnn.planning.nodes import Node
from raygnn.planning.placement.trainer_limits import TrainerLimits, trainer_limits
from raygnn.runtime.ray import probes
from raygnn.runtime.workers.probe import DeviceProbe
from raygnn.spec.errors import InputError, RunError, counted, listing
from raygnn.spec.job import JobSpec
from raygnn.telemetry.events import EventLog


def check_cluster(
    executor: Executor, name: str, spec: JobSpec, say: Callable[[str], None]
) -> Generator[Finding, None, None]:
    """Yield each finding as it is made, up to a failure that leaves the later checks no chance.

    Only `spec.resources` matters. `say` tells of waits.
    """
    deadlines, limits = Deadlines.of(spec.resources), None
    events = EventLog(lambda event: say(event["text"]) if event["event"] == "note" else None)
    with closing(Capacity(executor, name, spec, events)) as capacity:
        try:
            nodes, limits = capacity.when_enough(lambda nodes: (nodes, trainer_limits(spec, nodes)))
        except (InputError, RunError) as error:
            yield Finding("FAIL", "Nodes", str(error))
            nodes = capacity.monitor.survey()  # Their hardware may explain it.
        else:
            expected = [node.name for node in capacity.monitor.alive.values() if not node.is_draining]
            yield judge_nodes(nodes, expected)
    hardware = {} if spec.resources.device == "cpu" else probes.gpus_of(executor, nodes, deadlines.stepping)
    yield from devices.judge_gpus(nodes, hardware) if hardware else ()
    if limits is None:
        return

    ranks = rank_nodes(nodes, limits, is_given=spec.resources.trainers is not None)
    machines = len({node.id for node in ranks})
    with probes.device_probes(executor, ranks, limits.on_gpus) as started:
        try:
            calls = [probe.call(DeviceProbe.try_device) for probe in started]
            reports = gather(executor, calls, "try its device", deadlines.starting)
        except RunError as error:
            yield Finding("FAIL", "Devices", str(error))
            return
        yield from devices.judge_devices(ranks, reports, hardware)
        if any(report.error for report in reports):
            return
        yield (found := devices.check_all_reduce(executor, started, machines == 1, limits.on_gpus, deadlines))
        if found.has_failed:
            return

    resources = spec.to_dict()["resources"] | {"device": "cuda" if limits.on_gpus else "cpu"}
    if spec.resources.cpus_per_trainer == "auto" and any(node.other_jobs.cpus for node in nodes):
        resources["cpus_per_trainer"] = 1  # A whole node's cores would have to be waited for.
    with tempfile.TemporaryDirectory(prefix="raygnn-check-") as folder:
        job = SmallJob(Path(folder), len(ranks), machines)
        yield from check_training(job, resources, partial(probes.kill_actor, executor))


def judge_nodes(nodes: Sequence[Node], expected: Sequence[str]) -> Finding:
    """Report whether all the nodes that are named in `expected` have run a task of raygnn's, as `nodes` have."""
    answered = {node.name for node in nodes}
    if silent := [name for name in expected if name not in answered]:
        remedy = "Install the same versions of Python, Ray and raygnn on every node."
        return Finding("FAIL", "Nodes", f"raygnn could not run on {listing(silent)}", remedy)
    cpus, gpus = round(sum(node.cpus for node in nodes)), sum(node.gpus for node in nodes)
    return Finding("ok", "Nodes", f"{len(nodes)}, with {counted(cpus, 'CPU')} and {counted(gpus, 'GPU')} in Ray")


def rank_nodes(nodes: Sequence[Node], limits: TrainerLimits, *, is_given: bool) -> list[Node]:
    """Return the node of each rank: a rank for every free GPU, or else for every node, and on CPUs at least two.

    If the number of trainers `is_given`, there are that many.
    """
    usable = [node for node in nodes if node.id in limits.trainer_slots]
    if limits.on_gpus:
        return [node for node in usable for _ in range(limits.trainer_slots[node.id])][: limits.most]
    count = limits.most if is_given else max(2, limits.most)
    return [usable[rank % len(usable)] for rank in range(count)]
