"""A plan: which actor goes on which node, with its steady and its start-up memory."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any

from raygnn.planning.memory.admission import StartRequest, headroom, simulate_starts
from raygnn.planning.memory.footprint import NODE_AGENT, Footprint, one_at_a_time
from raygnn.planning.nodes import Node
from raygnn.spec.errors import counted, listing
from raygnn.spec.units import format_size


@dataclass(frozen=True)
class MemoryTuning:
    """A node's settings that trade memory for speed. When memory is short, the first four are given up in order."""

    cache: int
    """Bytes of each trainer's feature cache."""
    prefetch: int
    samplers: int
    """The number of samplers for each trainer."""
    features_on_disk: bool = False
    neighbours: bool = False
    """Whether the node keeps a copy of the other partitions' edges. It has one only with memory to spare."""
    device_cache: int = 0
    """Bytes of feature rows on each trainer's device, in the store's dtype.

    If this is at least the size of all features, dense and sparse, then all are held there.
    """
    tables: int = 0
    """Bytes of each trainer's memory for the tables of a layer-wise pass. Tables beyond that go to disk.

    A negative value makes the pass take chunks that are smaller by that much.
    """
    device_edges: bool = False
    """Whether each trainer holds all edges on its device, and samples there."""
    gather_threads: int = 1
    """The number of threads that copy feature rows on the host, for each trainer."""
    whole_store: bool = False
    """Whether the node maps the other partitions' features too, in place of a cache, since it has the store."""


@dataclass(frozen=True)
class PlannedActor:
    """An actor in a plan, with its expected memory."""

    role: str
    number: tuple[int, ...]
    """A partition's index, a trainer's rank, or a sampler's trainer and its own index."""
    footprint: Footprint
    is_idle: bool = False
    """Whether it gets no process for now. Its memory is reserved, so that it can start when the job grows."""

    @property
    def name(self) -> str:
        return f"{self.role} {'.'.join(map(str, self.number))}".strip()

    @property
    def start(self) -> StartRequest:
        return StartRequest(self.name, self.role, self.footprint)


@dataclass(frozen=True)
class NodePlan:
    """One node's actors and memory in a plan. Sizes are in bytes."""

    node: Node
    budget: int
    actors: list[PlannedActor]
    object_store: int
    copies: int
    """The size of the node's local files, if their folder is in memory (tmpfs)."""
    code: int
    """The mapped pages of libraries."""
    data: int
    """Pages of the store's files, counted once however many actors map them."""
    tuning: MemoryTuning
    threads: int = 1
    cores: int = 1
    """The cores that each trainer uses, with its samplers."""
    device_share: float = 0
    """The share of the graph's features that is on each trainer's device."""
    why_host: str | None = None
    """What keeps the edges off the node's GPUs, other than `graph_on: host`, as a clause to follow "since"."""

    @property
    def steady(self) -> int:
        at_work = sum(actor.footprint.steady for actor in self.actors if not actor.is_idle)
        return NODE_AGENT + self.copies + self.object_store + at_work

    @property
    def idle(self) -> int:
        """The memory that is reserved for idle actors."""
        return sum(actor.footprint.steady for actor in self.actors if actor.is_idle)

    @property
    def peak(self) -> int:
        return max(self.steady, NODE_AGENT + self.copies + self.starts[1] - self.idle)

    @property
    def trainer_memory(self) -> int:
        """What each trainer here has at work. A node whose last trainer is leaving sets no limit of its own."""
        return max((actor.footprint.steady for actor in self.actors if actor.role == "trainer"), default=self.budget)

    @property
    def mapped(self) -> int:
        return self.code + self.data

    @property
    def least_budget(self) -> int:
        """The memory that the node needs at work, or to start its actors one at a time, whichever is more."""
        starting = one_at_a_time(actor.footprint for actor in self.actors)
        return self.code + max(self.steady + self.idle + self.data, NODE_AGENT + self.copies + starting)

    @property
    def start_budget(self) -> int:
        return self.budget - NODE_AGENT - self.copies - self.code

    @cached_property
    def starts(self) -> tuple[list[list[str]], int]:
        """The names of the actors in each wave of starts, and their highest total memory while starting."""
        return simulate_starts([actor.start for actor in self.actors], self.start_budget)

    @property
    def headroom(self) -> int:
        return headroom([actor.start for actor in self.actors], self.start_budget)

    def cpus_to_reserve(self, new_trainers: int, held: float, on_gpus: bool) -> float:
        """Return the CPUs that each new trainer reserves, if the job has `held` some here already.

        That is its cores, less those that are lent to the job, as far as the node has them. A node with more GPUs than
        cores keeps a share for each.
        """
        node = self.node
        each = min(self.cores, node.cpus / max(1, node.gpus)) if on_gpus and self.cores == 1 else self.cores
        wanted = each * len(self.numbers("trainer")) - node.lent_cpus
        left = max(0, min(wanted, node.free_cpus) - held)
        return int(10_000 * min(each, left / max(1, new_trainers))) / 10_000  # Ray counts in ten-thousandths.

    def to_dict(self) -> dict[str, Any]:
        sizes = {key: getattr(self, key) for key in ("budget", "steady", "peak", "idle", "mapped")}
        actors = {actor.name: {"steady": actor.footprint.steady, "peak": actor.footprint.peak} for actor in self.actors}
        return {
            "name": self.node.name,
            **sizes,
            "actors": actors,
            "starts": self.starts[0],
            **asdict(self.tuning),
            **self.graph_placement(),
        }

    def graph_placement(self) -> dict[str, Any]:
        """Return where the node's trainers sample and gather, as plain values."""
        graph_on = "device" if self.tuning.device_edges else "host"
        return {"graph_on": graph_on, "device_share": self.device_share, "why_host": self.why_host}

    def numbers(self, role: str) -> list[int]:
        return [actor.number[0] for actor in self.actors if actor.role == role]


@dataclass(frozen=True)
class Layout:
    """The plan of a whole job: a `NodePlan` for each node that it uses."""

    nodes: list[NodePlan]
    shards: int
    partitions: int
    device: int
    """Bytes on each trainer's GPU, or 0 on CPUs."""
    problem: str | None = None
    """Why the job does not fit, or None if it does. With a problem, `nodes` shows the job at its smallest."""
    notes: list[str] = field(default_factory=list)
    is_full_graph: bool = False
    final_pass: bool = False

    @cached_property
    def trainers(self) -> int:
        return sum(len(node.numbers("trainer")) for node in self.nodes)

    def summary(self) -> str:
        trainers = f"{counted(self.trainers, 'trainer')} on {'GPUs' if self.device else 'CPUs'}"
        partitions = counted(self.partitions, "partition")
        rest = f" and {partitions}" if self.is_full_graph else f", {partitions} and {counted(self.shards, 'shard')}"
        return f"{trainers}{rest}, on {counted(len(self.nodes), 'node')}"

    def describe(self) -> str:
        lines = [self.summary()]
        for node in self.nodes:
            lines += ["", *_describe_node(node, self.device, self.is_full_graph, self.final_pass)]
        return "\n".join([*lines, "", *self.notes, self.problem or "The job fits."])


def _describe_node(plan: NodePlan, device: int, is_full_graph: bool, final_pass: bool) -> list[str]:
    def row(name: str, steady: int, peak: str = "") -> str:
        return f"  {name:<34}{format_size(steady):>9}{peak:>15}".rstrip()

    lines = [
        f"Node {plan.node.name}: budget {format_size(plan.budget)}",
        f"  {'':<34}{'steady':>9}{'starting':>15}",
    ]
    for (role, footprint, is_idle), same in groupby(
        plan.actors, lambda each: (each.role, each.footprint, each.is_idle)
    ):
        actors = list(same)
        name = actors[0].name if len(actors) == 1 else f"{actors[0].name} to {actors[-1].name[len(role) + 1 :]}, each"
        starting = format_size(footprint.peak) + ("" if footprint.known else " or more")
        lines.append(row(name, footprint.steady, "idle" if is_idle else starting))
    lines += [row("node agent", NODE_AGENT), row("object store", plan.object_store)]
    lines += [row("files in a folder in memory", plan.copies)] if plan.copies else []
    lines.append(
        f"  steady {format_size(plan.steady)}, peak {format_size(plan.peak)}, and {format_size(plan.mapped)} "
        f"of mapped files{' (features stay on disk)' if plan.tuning.features_on_disk else ''}"
    )
    lines += [f"  {format_size(plan.idle)} more are reserved for idle actors"] if plan.idle else []
    if plan.numbers("trainer"):
        tuning, on_gpu = plan.tuning, f", {format_size(device)} on its GPU" if device else ""
        held = ["the edges"] * tuning.device_edges
        held += [f"{format_size(tuning.device_cache)} of features"] * (tuning.device_cache > 0)
        on_gpu += f"{' beside' if device else ', a copy of'} {' and '.join(held)}" if held else ""
        has = f"{counted(tuning.samplers, 'sampler')}, prefetch {tuning.prefetch}, cache {format_size(tuning.cache)}"
        has += f", {tuning.gather_threads} gather threads" * (tuning.gather_threads > 1)
        if is_full_graph:
            has = f"up to {format_size(tuning.tables)} of features and activations in memory and the rest on disk"
            on_gpu = ", chunks that fit its GPU" if device else ""
        lines.append(f"  each trainer: {has}, {counted(plan.threads, 'thread')}{on_gpu}")
        if final_pass:
            beyond = f" beyond {format_size(tuning.tables)} a trainer" * (tuning.tables > 0)
            lines.append(f"  final pass, layer by layer: activations{beyond} go to disk")
        if tuning.whole_store:
            lines.append("  the other partitions are read from the store on this node's disk")
        elif tuning.neighbours:
            lines.append("  the other partitions' edges are copied here")
    waves = [listing(wave, 8) for wave in plan.starts[0]]
    return [*lines, f"  order of starts: {'all at once' if len(waves) == 1 else '; then '.join(waves)}"]
