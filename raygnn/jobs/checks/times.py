"""Checks that a graph's times limit what its seeds see, unless the job declares that the graph is static."""

from raygnn.graph.format.manifest import Manifest
from raygnn.graph.format.schema import short_names
from raygnn.sampling.ages import AgeEncoding
from raygnn.sampling.pair_history import history_types
from raygnn.sampling.samplers.base import sampler_named
from raygnn.spec.errors import InputError, listing
from raygnn.spec.job import JobSpec
from raygnn.tasks.ranks import is_of_sources


def check_times(spec: JobSpec, manifest: Manifest) -> None:
    """Raise if the seeds or some edges lack the times that the rest have, since a seed could then see the future."""
    untimed = _untimed_types(manifest) if manifest.is_timed else []
    if spec.graph.static and manifest.is_timed and not untimed:
        raise InputError(
            "graph.static: the seeds and the edges have times, so a seed sees no later edge. Remove this key, or leave "
            "the times out of the graph"
        )
    if untimed and not spec.graph.static:
        raise InputError(
            f"The edges of {listing(untimed)} have no times, so every seed sees them all, even later ones. To prevent "
            f"that, {_how_to_give_times(spec, manifest)}. If they do not change over time, set graph.static: true"
        )
    targets = manifest.targets
    if sampler_named(spec.training.sampling).column == "time" and not (targets.time or targets.edges):
        return  # The edges' times are there for the sampler, which takes the latest edges of the whole graph.
    if not spec.graph.static and (problem := _missing_times(manifest)):
        raise InputError(
            f"{problem}. To prevent that, {_how_to_give_times(spec, manifest)}. If every edge is known when you "
            "predict, because the graph does not change over time, set graph.static: true"
        )


def check_ages(spec: JobSpec, manifest: Manifest) -> None:
    """Raise if the job asks for the ages of edges, and the store cannot give them."""
    keys = {"model.edge_age": spec.model.edge_age, "task.pair_history": spec.task.pair_history}
    for key in (key for key, is_set in keys.items() if is_set):
        if not manifest.is_timed:
            raise InputError(
                f"{key}: an edge's age is its seed's time less its own, so both need times. Give them, or remove "
                "the key"
            )
        if AgeEncoding.of(manifest) is None:
            raise InputError(
                f"{key}: the store does not record the range of its edges' times. Write it again with raygnn partition "
                "--overwrite, or remove the key"
            )
    is_undirected = manifest.targets.edges is not None and any(manifest.targets.edges.symmetric)
    if spec.task.pair_history and is_undirected and any(map(is_of_sources, spec.task.metric)):
        raise InputError(
            "task.metric: with pair_history, an undirected link is ranked only from its source, so there is no list "
            "for each node. Choose mrr or recall@K"
        )
    if spec.task.pair_history and not history_types(manifest):
        raise InputError(
            "task.pair_history: it reads the edges with times that lead from a target to a source, and the graph has "
            "none. Set graph.undirected: true, or remove the key"
        )


def notes_on_times(manifest: Manifest) -> list[str]:
    """Say which edges a seed sees, if the graph has any times."""
    if not manifest.is_timed:
        return [f"{problem}."] if (problem := _missing_times(manifest)) else []
    limit = "strictly before" if manifest.targets.edges else "up to and including"
    notes = [
        f"Seeds have times, so each sees only the edges {limit} its own time, and all predictions are sampled. "
        "An edge without a time takes that of its source node."
    ]
    if (edges := manifest.targets.edges) is not None and edges.keeps_held_out:
        notes.append("task.history is all, so a held-out link sees the earlier held-out ones. Training sees none.")
    if edges is not None and edges.repeats:
        notes.append("Links recur, so ranking leaves out only a source's other links of the same moment.")
    if untimed := _untimed_types(manifest):
        notes.append(f"Every seed sees all edges of {listing(untimed)}, since they and their sources have no times.")
    return notes


def _untimed_types(manifest: Manifest) -> list[str]:
    types = zip(short_names(manifest.edge_names), manifest.edge_types, strict=True)
    return [name for name, each in types if not each.columns.time and any(each.counts)]


def _missing_times(manifest: Manifest) -> str | None:
    """Describe a graph whose times cannot limit sampling. Return None if they can, or if it has none."""
    if bool(manifest.targets.time) == any(each.columns.time for each in manifest.edge_types):
        return None
    seeds = "edges to predict" if manifest.targets.edges else "labels"
    timed, untimed = (seeds, "edges") if manifest.targets.time else ("graph", seeds)
    verb = "have" if manifest.targets.time else "has"
    return f"The {timed} {verb} times and the {untimed} have none, so every seed sees all edges, even later ones"


def _how_to_give_times(spec: JobSpec, manifest: Manifest) -> str:
    """Return where the missing times belong in this job's kind of input, as words for an error message."""
    graph, targets = spec.graph, manifest.targets
    on_edges = bool(targets.time or targets.edges)
    if graph.store and (on_edges or not spec.task.labels):
        return f"partition the graph again with times for the {'edges' if on_edges else 'labels'}"
    if graph.database:
        return "give the tables and the labels their times, with graph.database.tables.TABLE.time"
    if not (graph.edge_tables or graph.store):
        return "give the edges the array edge_time" if on_edges else "give the labelled nodes the array time"
    if not on_edges:
        key = "task.labels" if spec.task.labels else graph.node_key(manifest.node_types[targets.node_type].name)
        return f"name the labels' time column with {key}.time"
    keys = [f"{graph.edge_key(name)}.time" for name, table in graph.edge_tables.items() if not table.time]
    return f"name the edges' time column with {listing(keys)}"
