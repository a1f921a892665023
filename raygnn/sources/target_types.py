"""Resolve `task.target`: the node type or the edge types that a task predicts."""

from collections.abc import Collection, Sequence

from raygnn.graph.format.schema import EdgeName, find_edge_types, find_node_type, short_names
from raygnn.spec.errors import InputError, listing
from raygnn.spec.task import Task


def target_node_type(task: Task, names: Sequence[str], labelled: Sequence[str]) -> str:
    """Return the node type to predict. By default it is the only type, or the only one with labels."""
    if task.target is not None:
        return names[find_node_type(task.target, names, "task.target")]
    if len(candidates := labelled or names) > 1:
        raise InputError(f"task.target: say which node type {task.name} is about. Choose from: {listing(candidates)}")
    return candidates[0]


def target_edge_types(task: Task, names: Sequence[EdgeName], labelled: Collection[EdgeName]) -> list[EdgeName]:
    """Return the edge types to predict. There can be several only if they are relations of one table.

    A reverse type is chosen only if `task.target` names it.
    """
    if task.target is not None:
        found = [names[index] for index in find_edge_types(task.target, names, "task.target")]
    else:
        reverses, labelled = {name.reversed() for name in names}, set(labelled)
        found = [name for name in names if name not in reverses and (name in labelled or not labelled)]
    if len({name.table or name for name in found}) > 1:
        short = dict(zip(names, short_names(names), strict=True))
        choices = listing(dict.fromkeys((task.target is None and name.table) or short[name] for name in found))
        raise InputError(f"task.target: say which edge type {task.name} is about. Choose from: {choices}")
    return found
