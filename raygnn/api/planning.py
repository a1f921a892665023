"""`raygnn.plan`: where a job's actors would run and how much memory they would need, without starting them."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from raygnn.fullgraph.hybrid.costs import Costs, assumed_costs
from raygnn.fullgraph.hybrid.splitting import Split
from raygnn.graph.format.dimensions import Dimensions
from raygnn.graph.format.manifest import Manifest
from raygnn.jobs.checks.evaluation import EvaluationSetup
from raygnn.jobs.checks.inference import ends_layerwise
from raygnn.jobs.checks.settings import check_fit
from raygnn.jobs.job import read_job
from raygnn.jobs.model_memory import RequestFor, request_for_dimensions, request_for_store
from raygnn.jobs.planning import JobPlanning, workload_from_store
from raygnn.planning.build import BuildPlan
from raygnn.planning.memory.device_graph import obstacle_to_device
from raygnn.planning.memory.estimates import Estimates
from raygnn.planning.nodes import Machine, Node, ResourcesUnavailable
from raygnn.planning.placement.layout import Layout
from raygnn.planning.placement.planner import guessing
from raygnn.runtime.backend import Backend, backend_for
from raygnn.sampling.schedule.steps import Schedule
from raygnn.sources.stores.cache import default_cache
from raygnn.spec.defaults.first_release import DEFAULTS
from raygnn.spec.errors import InputError
from raygnn.spec.job import MOST_TRAINERS, JobSpec
from raygnn.spec.loading.loader import load_section
from raygnn.spec.sizing import MOST_NODES, GraphSize, NodeGroup
from raygnn.spec.units import parse_size
from raygnn.telemetry.events import EventLog

_OBJECT_STORE_SHARE = 0.3  # of a node's memory, which Ray by default sets aside for its object store


class Plan:
    """Which actor would go on which node, with its steady and its start-up memory. Print it to see the details."""

    def __init__(self, layout: Layout, build: BuildPlan | None, split: Split | None = None) -> None:
        self._layout, self._build, self._split = layout, build, split

    @property
    def fits(self) -> bool:
        return self._layout.problem is None

    @property
    def problem(self) -> str | None:
        """Why the job does not fit and what would make it fit, or None if it fits."""
        return self._layout.problem

    @property
    def nodes(self) -> list[dict[str, Any]]:
        """For each node in use, its `name`, `actors` and `starts`, and sizes in bytes such as `budget` and `peak`."""
        return [node.to_dict() for node in self._layout.nodes]

    @property
    def build(self) -> dict[str, float] | None:
        """What building the store takes, unless the job names one.

        That is `seconds` with so many `tasks` at a time, `cpu_s`, and in bytes each task's `memory`, the most `disk`
        and the `store`'s size.
        """
        return self._build.to_dict() if self._build else None

    @property
    def dependencies(self) -> dict[str, Any] | None:
        """For `full_graph`: what each of the `layers` would have `cached` and `communicated`, and `predicted_s`."""
        return self._split.to_dict() if self._split else None

    def __repr__(self) -> str:
        return self._layout.describe()


def plan(
    job: Any = None,
    /,
    *,
    overrides: Mapping[str, Any] | None = None,
    cluster: Sequence[Mapping[str, Any] | str] | None = None,
    dimensions: Mapping[str, Any] | str | None = None,
    **keys: Any,
) -> Plan:
    """Plan a job without starting it. `job`, `overrides` and `keys` are as for `train`.

    Args:
        cluster: Groups of nodes to plan for instead of the real ones, such as
            `[{"count": 4, "memory": "256GB", "cpus": 32, "gpus": 4, "device_memory": "24GB"}]`.
        dimensions: A graph to plan for instead of the job's, such as
            `{"nodes": "111M", "edges": "1.6B", "features": 128, "classes": 172}`. The job's is then not read.
    """
    size = None if dimensions is None else load_section(GraphSize, dimensions, "dimensions")
    groups = [load_section(NodeGroup, group, "cluster") for group in cluster or ()]
    checked = read_job({"graph": {"synthetic": {}}} if job is None and size else job, overrides, keys)
    _check_size(groups, checked.spec)
    backend = backend_for(checked.spec.resources)
    checked = replace(checked, spec=backend.limit(checked.spec, print))
    planning = JobPlanning(checked, checked.spec)
    nodes = _hypothetical_nodes(groups) if groups else _real_nodes(checked.spec, backend)
    store, obstacle, notes = None, None, list[str]()
    if size is None:
        request = checked.store_request()
        opened = request.obtain(lambda graph: request.partitions or planning.planner.partitions(nodes, graph), print)
        opened.close()
        store, graph, count = (opened.location, opened.manifest), opened.manifest.dimensions, opened.manifest.partitions
        if checked.warm_start is not None:
            checked.warm_start.check_graph(checked.spec.graph, *store)
        check_fit(checked, store[1])
        layerwise = ends_layerwise(checked, store[1], notes.append)
        schedule = checked.setup(store[1], 1).schedule
        obstacle = obstacle_to_device(store[1], schedule)
        workload_of = workload_from_store(*store, layerwise=layerwise, has_sums=bool(schedule.stored_sum))
    else:
        row_bytes = size.features * (4 if checked.spec.graph.feature_dtype == "fp32" else 2)
        seeds = size.edges // 2 if checked.spec.task.on_edges else size.nodes
        graph, given = (
            Dimensions(size.nodes, size.edges, size.features, size.classes, row_bytes),
            checked.spec.graph.partitions,
        )
        count = planning.planner.partitions(nodes, graph) if given == "auto" else given
        workload_of, graph = guessing(graph, count), replace(graph, seeds=seeds)
        layerwise = checked.spec.task.inference != "sampled"
    checked = checked.fitted(store[1] if store else None)
    planning = JobPlanning(checked, checked.spec)
    if store is None:
        request_for: RequestFor = partial(request_for_dimensions, checked)
    else:
        request_for = partial(request_for_store, partial(checked.setup, store[1]))
    planner = replace(planning.with_trial(request_for, notes.append), layerwise=layerwise, obstacle_to_device=obstacle)
    try:
        layout = planner.layout(nodes, workload_of)
    except ResourcesUnavailable as need:
        layout = planner.layout([node.idle() for node in nodes], workload_of)
        layout.notes.append(f"As the cluster is now, the job would first wait for {need}.")
    if store is not None and layout.problem is None:
        checked.check_code(store[1], layout.shards)
        schedule = Schedule.of(checked.spec, store[1], layout.shards)
        EvaluationSetup.of(checked, *store, schedule, DEFAULTS, is_final=False).check()
    layout.notes.extend(notes)
    build = None if checked.spec.graph.store else BuildPlan.of(checked.spec, nodes, graph, count)
    if build is not None:
        layout.notes.append(build.describe())
        if size is not None and layout.problem is None:
            layout = replace(layout, problem=build.problem or (None if groups else _lack_of_disk(checked.spec, build)))
    if not layout.is_full_graph or layout.problem is not None:
        return Plan(layout, build)
    if store is None or not isinstance(store[0], Path):
        layout.notes.append("Which neighbours would be cached can be shown only for a store on this machine's disk.")
        return Plan(layout, build)
    estimates = planner.estimates(layout.device > 0, workload_of(checked.spec, layout.shards))
    costs = planning.measured_costs(store[1].dimensions, estimates.on_gpus)
    return Plan(
        layout, build, _preview(store[0], store[1], layout, estimates, costs, checked.spec.training.remote_neighbors)
    )


def _lack_of_disk(spec: JobSpec, build: BuildPlan) -> str | None:
    """Say if the build would fill this machine's disk. A build of a real graph checks that itself."""
    cache = spec.graph.cache_dir or default_cache()
    if not isinstance(cache, Path):
        return None
    free = shutil.disk_usage(next(each for each in (cache, *cache.parents) if each.exists())).free
    return build.estimate.lack_of_disk(cache, free, "graph.cache_dir")


def _preview(
    store: Path, manifest: Manifest, layout: Layout, estimates: Estimates, costs: Costs | None, strategy: str
) -> Split:
    """Preview a `full_graph` job's split, with measured costs if there are any, and add it to the layout's notes."""
    from raygnn.fullgraph.hybrid.preview import preview

    if costs is None or (layout.trainers > 1 and not costs.link.byte_s):
        origin = "assumed, since this model has not run here. The job measures its own as it starts"
        assert estimates.full_graph is not None
        threads, learns = max(node.threads for node in layout.nodes), estimates.full_graph.learns
        costs = assumed_costs(
            estimates.model, estimates.workload.graph, learning=learns, on_gpus=estimates.on_gpus, threads=threads
        )
    else:
        origin = "those that the last run of this model measured"
    rooms = [node.tuning.tables for node in layout.nodes for _ in node.numbers("trainer")]
    strategy = "communicate" if strategy == "hybrid" and any(estimates.model.learned) else strategy
    split = preview(store, manifest, costs, strategy, rooms)
    layout.notes.extend(
        [
            *split.describe(on_edges=manifest.targets.edges is not None),
            f"The costs of a vertex, an edge and a byte are {origin}.",
        ]
    )
    return split


def _real_nodes(spec: JobSpec, backend: Backend) -> list[Node]:
    from raygnn.control.calls import Deadlines
    from raygnn.control.membership.monitor import ClusterMonitor
    from raygnn.control.sharing.holdings import Holdings

    if (expected := backend.expected_nodes()) is not None:
        return expected
    with backend.connect(spec.name, EventLog(lambda event: None)) as executor:
        starting = Deadlines.of(spec.resources).starting
        with closing(Holdings(executor, spec.name)) as holdings:
            return ClusterMonitor(executor, spec.resources.local_dir, starting, print, holdings).survey()


def _check_size(groups: Sequence[NodeGroup], spec: JobSpec) -> None:
    if (nodes := sum(group.count for group in groups)) > MOST_NODES:
        raise InputError(f"cluster: the groups have {nodes:,} nodes, and the limit is {MOST_NODES:,}. Lower a count")
    gpus = sum(group.count * group.gpus for group in groups)
    if gpus > MOST_TRAINERS and spec.resources.trainers is None and spec.resources.device != "cpu":
        raise InputError(
            f"cluster: its {gpus:,} GPUs would each get a trainer, and the limit is {MOST_TRAINERS:,}. Lower a count, "
            "or set resources.trainers"
        )


def _hypothetical_nodes(groups: Sequence[NodeGroup]) -> list[Node]:
    """Return the nodes of a hypothetical cluster, as `ray start` would set them up. The first is the driver's."""
    nodes: list[Node] = []
    for group in groups:
        whole, device = parse_size(group.memory), group.device_memory and parse_size(group.device_memory)
        store = int(_OBJECT_STORE_SHARE * whole)
        for _ in range(group.count):
            name, memory = str(len(nodes)), whole - store
            machine = Machine(
                whole,
                whole,
                max(1, int(group.cpus)),
                name,
                device_memory=device or None,
                device_free=device or None,
            )
            nodes.append(
                Node(
                    name,
                    name,
                    machine,
                    group.cpus,
                    group.cpus,
                    memory,
                    memory,
                    group.gpus,
                    group.gpus,
                    store,
                    group.labels,
                )
            )
    return nodes
