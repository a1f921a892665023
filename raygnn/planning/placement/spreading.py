"""Places users' own actors, which need not be near each other, on the nodes with most free memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from raygnn.planning.memory.admission import StartRequest
from raygnn.planning.memory.footprint import NODE_AGENT, one_at_a_time
from raygnn.planning.nodes import Node, ResourcesUnavailable
from raygnn.spec.errors import InputError
from raygnn.spec.units import format_size


@dataclass(frozen=True)
class Request:
    """What one actor needs: its memory, CPUs, GPUs and node labels."""

    start: StartRequest
    cpus: float
    gpus: float
    selector: Mapping[str, str]


@dataclass
class Share:
    """The actors placed on one node."""

    node: Node
    budget: int
    requests: list[Request] = field(default_factory=list)

    def steady(self, *more: Request) -> int:
        return NODE_AGENT + sum(request.start.footprint.steady for request in (*self.requests, *more))

    def needed(self, *more: Request) -> int:
        starting = one_at_a_time(request.start.footprint for request in (*self.requests, *more))
        return max(self.steady(*more), NODE_AGENT + starting)

    def has_processors_for(self, request: Request) -> bool:
        everyone = (*self.requests, request)
        devices: list[float] = []  # A fraction of a GPU cannot span two.
        for share in sorted((each.gpus for each in everyone if 0 < each.gpus < 1), reverse=True):
            index = next((index for index, used in enumerate(devices) if used + share <= 1 + 1e-6), len(devices))
            devices[index : index + 1] = [share + sum(devices[index : index + 1])]
        gpus = len(devices) + sum(each.gpus for each in everyone if each.gpus >= 1)
        return sum(each.cpus for each in everyone) <= self.node.free_cpus + 1e-6 and gpus <= self.node.free_gpus


def spread(requests: Sequence[Request], nodes: Sequence[Node], memory_per_node: str | None) -> list[Share]:
    """Place the actors, and return the share of each node that gets any.

    Raise `ResourcesUnavailable` if they would fit once other jobs have ended, and `InputError` if they never would.
    """
    try:
        return _spread(requests, nodes, memory_per_node)
    except InputError as error:
        _spread(requests, [node.idle() for node in nodes], memory_per_node)
        raise ResourcesUnavailable(f"resources that other jobs hold ({str(error).partition('. ')[0]})") from None


def _spread(requests: Sequence[Request], nodes: Sequence[Node], memory_per_node: str | None) -> list[Share]:
    shares = [Share(node, node.budget(memory_per_node)) for node in nodes]
    largest_first = sorted(requests, key=lambda r: (not r.selector, -r.gpus, -r.start.footprint.peak))
    for request in largest_first:
        name = request.start.name
        able = [share for share in shares if share.node.matches(request.selector) and share.has_processors_for(request)]
        if not able:
            labels = f" and the labels {dict(request.selector)}" if request.selector else ""
            raise InputError(
                f"{name} needs {request.cpus:g} CPUs, {request.gpus:g} GPUs{labels}, and no node has that left. "
                "Ask for fractions, or add nodes"
            )
        able.sort(key=lambda share: share.steady() - share.budget)
        home = next((share for share in able if share.needed(request) <= share.budget), None)
        if home is None:
            raise InputError(
                f"{name} does not fit: with it node {able[0].node.name} needs {format_size(able[0].needed(request))} "
                f"and has {format_size(able[0].budget)} available. Raise memory_per_node, or add nodes"
            )
        home.requests.append(request)
    return [share for share in shares if share.requests]
