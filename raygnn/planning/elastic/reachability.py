"""Which nodes a job gives up when the network between some of them has failed."""

from collections.abc import Iterable, Mapping, Sequence


def nodes_to_leave(
    broken: Iterable[tuple[str, str]], trainers: Mapping[str, int], by_preference: Sequence[str]
) -> dict[str, list[str]]:
    """Return nodes without which no link is broken, each with the nodes that it is cut off from.

    The choice is greedy: the node that is cut off from most trainers goes first.

    Args:
        broken: Pairs of node ids. A link that fails in one direction is of no use in the other.
        trainers: How many each node has.
        by_preference: All the nodes. Of two that are otherwise equal, the earlier stays.
    """
    cut_from: dict[str, set[str]] = {node: set() for node in reversed(by_preference)}
    for one, other in broken:
        cut_from[one].add(other)
        cut_from[other].add(one)
    missed = {node: sum(trainers.get(other, 0) for other in others) for node, others in cut_from.items()}
    leaving = {}
    while candidates := [node for node, others in cut_from.items() if others]:
        worst = max(candidates, key=lambda node: (missed[node], -trainers.get(node, 0)))
        leaving[worst] = sorted(cut_from.pop(worst))
        for other in leaving[worst]:
            cut_from[other].remove(worst)
            missed[other] -= trainers.get(worst, 0)
    return leaving
