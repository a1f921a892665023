"""The graph that a finished run was trained on, and checks that a new graph is compatible with its model."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from raygnn.graph.format.manifest import Manifest
from raygnn.graph.format.manifest_file import read_manifest
from raygnn.graph.format.schema import FeatureGroup
from raygnn.graph.format.store_files import open_store
from raygnn.graph.format.symmetry import is_symmetric
from raygnn.runs.folder import run_folder
from raygnn.runs.folder.result_file import defaults_of
from raygnn.runs.folder.resuming import INPUT
from raygnn.runs.folder.saved_model import DAMAGED, SavedModel
from raygnn.sources.conventions import Conventions, conventions_of, feature_dtype_of, with_conventions
from raygnn.sources.stores.cache import is_cached
from raygnn.spec.defaults.first_release import DEFAULTS, with_first_defaults
from raygnn.spec.errors import InputError, counted, listing
from raygnn.spec.fields import location
from raygnn.spec.graph import Graph
from raygnn.spec.job import JobSpec
from raygnn.spec.loading.loader import load_section
from raygnn.spec.loading.variables import changing_text, literal
from raygnn.spec.tables import Table
from raygnn.storage.folders import Location
from raygnn.storage.locations import open_folder

_LEAST_KNOWN = 0.1  # of the ids of a type, in the model or in the new graph, whichever has fewer


@dataclass(frozen=True)
class TrainedGraph:
    """What a run knows of its training graph. Prediction and warm starts read a new graph in the same way."""

    run: Location
    result: dict[str, Any]
    model: SavedModel

    @property
    def has_first_defaults(self) -> bool:
        """Whether the run began with the defaults of raygnn 0.1."""
        return defaults_of(self.result) != DEFAULTS

    @cached_property
    def store(self) -> tuple[Location, Manifest] | None:
        """The run's store, unless it has been deleted, replaced or damaged."""
        with suppress(InputError):
            store = location(self.result["graph"]["store"], Path.cwd())
            if (manifest := read_manifest(store)).fingerprint == self.result["identity"][INPUT]:
                if is_cached(store):
                    open_store(store).close()
                return store, manifest
        return None

    @cached_property
    def conventions(self) -> Conventions:
        """How the graph was read: from model.json or, if that does not say, as far as spec.yaml and the store show."""
        if isinstance(recorded := self.model.settings.get("conventions"), dict):
            return recorded
        values = read_spec(self.run)["graph"]
        values |= {"pyg": {"dataset": ""}} if values.get("pyg") else {}  # Its arguments may name variables.
        graph = self._as_begun(load_section(Graph, values, "graph"))
        return conventions_of(graph, self.store and self.store[1])

    def read_alike(self, graph: Graph, *, learns: bool) -> Graph:
        """Return the `graph` section of a new graph, with the training graph's conventions filled in."""
        if graph.store is None and graph.undirected is None and not self._knows_direction:
            raise InputError(
                f"graph.undirected: the store of {self.run} is gone, and the run does not say whether its edges were "
                "made undirected. Set the key to true or false, as it was then"
            )
        self._check_tables(graph)
        alike = with_conventions(graph, self.conventions)
        kept: dict[str, Any] = {"undirected": alike.undirected}
        if learns and self.has_first_defaults:  # New training heeds splits and times, and is checked for leaks.
            kept |= {"ignore": graph.ignore, "withhold": graph.withhold}
        return self._as_begun(alike).model_copy(update=kept)

    def check(self, given: Graph, store: Location, manifest: Manifest, *, learns: bool) -> None:
        """Raise if a new graph follows other conventions, has no edges, or has too few ids that the model knows.

        The graph must already have the model's node and edge types.
        """
        if manifest.fingerprint == self.result["identity"][INPUT]:
            return
        if manifest.edges == 0 < self.result["graph"]["edges"]:
            raise InputError("graph: no edges are left in it, and the model was trained with some. Give its edges")
        was, now = self.conventions.get("feature_dtype"), feature_dtype_of(manifest)
        if given.store and was and now and was != now:
            raise InputError(
                f"graph.store: its features are {now}, and the model was trained on {was}. Partition the graph again "
                f"with graph.feature_dtype={was}"
            )
        for index, kind in enumerate(manifest.edge_types):
            if kind.source_type == kind.target_type and any(kind.counts):
                self._check_direction(given, store, manifest, index)
        self._check_ids(store, manifest, learns)

    @property
    def _knows_direction(self) -> bool:
        return bool(self.conventions.keys() & {"undirected", "both_ways"})

    def _as_begun(self, graph: Graph) -> Graph:
        return with_first_defaults(JobSpec.model_construct(graph=graph)).graph if self.has_first_defaults else graph

    def _check_tables(self, graph: Graph) -> None:
        trained = self.model.trained
        edges = {name.table or name.relation: columns for name, columns in trained.edges}
        for name, nodes in graph.node_tables.items():
            _check_na_values(graph.node_key(name), nodes, trained.features.get(name, []))
        for name, table in ((name, table) for name, table in graph.edge_tables.items() if name in edges):
            _check_na_values(graph.edge_key(name), table, edges[name].features)
            earlier = self.conventions.get("edges", {}).get(name, {})
            for key in ("weight", "time"):
                if getattr(table, key) and not (getattr(edges[name], key) or earlier.get(key)):
                    raise InputError(
                        f"{graph.edge_key(name)}.{key}: the model was trained on edges without a {key}. Remove the key"
                    )

    def _check_direction(self, given: Graph, store: Location, manifest: Manifest, index: int) -> None:
        """Raise if an edge type is undirected in only one of the two graphs.

        An input that lists each edge in both directions counts as undirected.
        """
        name, names, conventions = manifest.edge_names[index], manifest.edge_names, self.conventions
        if name.reversed() in names or name in [each.reversed() for each in names]:
            return
        key = "graph.store" if given.store else "graph.undirected"
        was_made = conventions.get("undirected") or conventions.get("both_ways")
        if manifest.edge_types[index].reverse == index:
            if (
                (given.undirected or given.store)
                and self._knows_direction
                and not (was_made or self._was_symmetric(index))
            ):
                remedy = "Partition again without graph.undirected" if given.store else "Remove the key"
                raise InputError(
                    f"{key}: the edges {name} are made undirected, and the model was trained on them as they were "
                    f"listed. {remedy}, and list them as they were then"
                )
            return
        is_open = given.undirected is None and given.store is None
        if (was_made or (is_open and self._was_symmetric(index))) and not is_symmetric(store, manifest, index):
            remedy = "Partition again with graph.undirected=true" if given.store else "Set the key to true"
            raise InputError(
                f"{key}: the model was trained with the edges {name} in both directions, and this graph has some in "
                f"only one. {remedy}{'' if was_made else ', or to false to go without the reverses'}"
            )

    def _was_symmetric(self, index: int) -> bool:
        return (
            self.store is not None and any(self.store[1].edge_types[index].counts) and is_symmetric(*self.store, index)
        )

    def _check_ids(self, store: Location, manifest: Manifest, learns: bool) -> None:
        """Raise if the model has learned embeddings for too few of the new graph's ids.

        Training learns the embeddings of new ids, so with `learns` it is enough that those of one node type are known.
        """
        learned, unknown = [at for at, width in enumerate(self.model.dims.learned) if width], []
        for node_type in learned:
            from raygnn.runs.predictions.embeddings import match_learned

            kind, match = (
                manifest.node_types[node_type],
                match_learned(self.model.embeddings, store, manifest, node_type),
            )
            if match.known < _LEAST_KNOWN * min(match.saved, kind.count):
                unknown.append(
                    f"the model has a learned embedding for {match.known:,} of the {counted(kind.count, 'id')} of "
                    f"{kind.name}. Its own are such as {listing(match.examples)}"
                )
        if unknown and (not learns or len(unknown) == len(learned)):
            remedy = "remove training.init_from" if learns else "train on this graph"
            raise InputError(f"graph: {unknown[0]}. Write the ids as they were then, or {remedy}")


def _check_na_values(key: str, table: Table, groups: list[FeatureGroup]) -> None:
    if lost := {value for group in groups for value in group.categories or ()} & {*(table.na_values or ())}:
        raise InputError(f"{key}.na_values: the model knows {listing(sorted(lost), 5)} as a category. Leave that out")


def read_spec(run: Location) -> dict[str, Any]:
    """Return the values of a run's spec.yaml."""
    place = open_folder(run)
    with place.first_contact():
        text = place.read(run_folder.SPEC)
    with suppress(yaml.YAMLError):
        values = yaml.safe_load(text)
        sections = ("graph", "task", "model", "training", "resources")
        if isinstance(values, dict) and all(isinstance(values.get(key), dict) for key in sections):
            return changing_text(values, literal) | {"graph": _with_dataset(values["graph"])}
    raise InputError(f"{place / run_folder.SPEC} {DAMAGED}")


def _with_dataset(graph: dict[str, Any]) -> dict[str, Any]:
    """Escape environment variables in a run's `graph` section, so that a run's files cannot read the caller's.

    Only a PyG dataset's arguments keep theirs, and loading such a dataset needs trust.
    """
    return {key: value if key == "pyg" else changing_text(value, literal) for key, value in graph.items()}
