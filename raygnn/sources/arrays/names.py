"""The array names that raygnn reads, and the notes and errors about arrays with other names."""

import difflib
import re
from collections.abc import Collection, Iterable

from raygnn.graph.format.build_config import BuildConfig
from raygnn.sources.arrays.labels import SPLIT_NAMES
from raygnn.spec.errors import InputError, excerpt, listing
from raygnn.spec.graph import Graph

NODE_ARRAYS = ["x", "y", "time", *SPLIT_NAMES]
EDGE_ARRAYS = ["edge_index", "edge_attr", "edge_weight", "edge_time", "edge_label", "edge_label_index", "edge_type"]
ARRAY_NAMES = [*EDGE_ARRAYS, *NODE_ARRAYS]
AFTER_LINK_SPLIT = "as after RandomLinkSplit. Give the graph from before that"

_PART, _MEMBERS = "(train(ing)?|val(id(ation)?)?|dev|test)", "(masks?|idx|index|indices|n?ids?|nodes)"
_LIKE_A_SPLIT = re.compile(rf"(edge_|node_)?(splits?|{_PART}(_edge|_node)?_{_MEMBERS}|{_MEMBERS}_{_PART})", re.I)
_LIKE_A_TIME = re.compile(r"(edge_|node_)?(timestamps?|times|ts?)|node_time", re.I)
_LIKE_HELD_OUT_LINKS = re.compile(r"(pos|neg)_edge_label_index")


def is_read(name: str, graph: Graph) -> bool:
    """Return whether `graph.ignore` lets an array be read. The wildcard `"*"` ignores only `edge_type`."""
    if name == "edge_type":
        return not graph.ignores(name)
    return name not in (each.strip().lower() for each in graph.ignore)


def describe_unused(
    unused: Iterable[str], used: Collection[str], origin: str, graph: Graph, build_config: BuildConfig
) -> list[str]:
    """Return a note that names the `unused` arrays. Refuse one that looks like a split or times which the job lacks."""
    names = sorted(set(unused))
    needs_split = build_config.split is None and sum(name in used for name in SPLIT_NAMES) < 3
    needs_times = "edge_time" not in used and (build_config.task.on_edges or "time" in used)
    for name in (name for name in names if build_config.learns and not graph.ignores(name)):
        remedy = f"To train without it, set graph.ignore: [{name}]"
        if build_config.task.on_edges and _LIKE_HELD_OUT_LINKS.fullmatch(name):
            raise InputError(f"{origin} has {name}, {AFTER_LINK_SPLIT}. graph.split holds edges out")
        if needs_split and _LIKE_A_SPLIT.fullmatch(name):
            raise InputError(
                f"{origin}: {name} looks like a split, and is not read by that name. Give the split as train_mask, "
                f"val_mask and test_mask, or as train_idx and so on. {remedy}"
            )
        if needs_times and _LIKE_A_TIME.fullmatch(name):
            raise InputError(
                f"{origin}: {name} looks like times, and is not read by that name. Call it edge_time, or time if it "
                f"is the nodes'. {remedy}"
            )
    absent = [name for name in ARRAY_NAMES if name not in used and name not in names]
    guesses = [
        f" Did you mean {close[0]!r} for {name}?"
        for name in names
        if name not in ARRAY_NAMES and (close := difflib.get_close_matches(name, absent, 1, 0.75))
    ]
    return [f"Not used: the arrays {listing(map(excerpt, names))}.{''.join(guesses[:1])}"] if names else []
