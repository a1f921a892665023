"""Warm starts: a job that begins with the weights of the run that `training.init_from` names."""

import json
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from raygnn.graph.format.manifest import Manifest
from raygnn.jobs.saved.trained_graph import TrainedGraph
from raygnn.runs.folder import run_folder
from raygnn.runs.folder.resuming import INPUT
from raygnn.runs.folder.saved_model import SavedModel
from raygnn.spec.errors import InputError
from raygnn.spec.fields import given_location
from raygnn.spec.graph import Graph
from raygnn.spec.job import JobSpec
from raygnn.storage.folders import Location
from raygnn.training.messages import TrainerSetup

if TYPE_CHECKING:
    from raygnn.graph.partition.incremental import EarlierStore


@dataclass(frozen=True)
class WarmStart:
    """The earlier run's model, result and graph, and the checks that the new job fits them."""

    model: SavedModel
    result: dict[str, Any]
    earlier: TrainedGraph
    graph: Graph
    """The new job's `graph` section, with the conventions of the earlier run's graph."""

    @classmethod
    def read(cls, spec: JobSpec) -> "WarmStart":
        assert spec.training.init_from is not None
        try:
            result = run_folder.read_result(spec.training.init_from)
            model = SavedModel.read(spec.training.init_from, result)
        except InputError as error:
            raise InputError(f"training.init_from: {error}") from None
        targets = model.trained.targets
        _require_same({"task": (model.settings["task"], spec.task.name)})
        if spec.graph.store is None:
            _require_same({"task.transform": (targets.transform, spec.task.transform)})
        earlier = TrainedGraph(spec.training.init_from, result, model)
        return cls(model, result, earlier, earlier.read_alike(spec.graph, learns=True))

    def store(self) -> "EarlierStore":
        """Return the earlier run's store, for `graph.keep_partitions`."""
        from raygnn.graph.partition.incremental import EarlierStore

        graph = self.result["graph"]
        return EarlierStore(given_location(graph["store"]), self.result["identity"][INPUT], graph["partitions"])

    def with_its_ages(self, manifest: Manifest) -> Manifest:
        """Return a store's manifest with the range of ages that the weights were trained with."""
        ages = self.model.trained.targets.age_range or manifest.targets.age_range
        return replace(manifest, targets=replace(manifest.targets, age_range=ages))

    def check_graph(self, given: Graph, store: Location, manifest: Manifest) -> None:
        """Raise if the model would read the new graph differently from the one that it was trained on."""
        self.earlier.check(given, store, self.model.trained.adapt_manifest(manifest), learns=True)

    def check(self, setup: TrainerSetup, manifest: Manifest) -> None:
        """Refuse a model that the weights do not fit. A user's module is checked by the trainer that builds it."""
        settings, trained = self.model.settings, self.model.trained
        args, earlier = json.loads(json.dumps(setup.model_config.args or {}, default=repr)), settings["args"] or {}
        # These two come first, since they change the model's class, and with it the other arguments.
        sizes = {
            f"model.{key}": (earlier.get(key, off), args.get(key, off))
            for key, off in (("norm", "none"), ("residual", False))
        }
        sizes |= {f"the model's {key}": (earlier.get(key), args.get(key)) for key in earlier | args if key != "dropout"}
        has_no_layers = setup.model_config.is_mlp and settings["import"] == setup.model_config.import_path
        _require_same(
            {"the store's labels": (trained.targets.classes, manifest.targets.classes)}
            | {"the store's scale": (trained.targets.scale, manifest.targets.scale)}
            | {"task.transform": (trained.targets.transform, manifest.targets.transform)}
            | {"model.embeddings": (self.model.dims.learned, setup.dims.learned)}
            | ({} if has_no_layers else {"model": (settings["built_in"], setup.model_config.built_in)})
            | {
                "task.decoder": (settings["decoder"], setup.objective.decoder.name),
                "model.edge_age": (settings.get("edge_age", False), setup.schedule.edge_age),
                "task.pair_history": (settings.get("pair_history", 0), setup.schedule.pair_history),
            }
            | (sizes if setup.model_config.built_in else {})
        )


def _require_same(pairs: dict[str, tuple[Any, Any]]) -> None:
    for what, (was, now) in pairs.items():
        if was != now:
            raise InputError(f"training.init_from: {what} was {was} in that run, and is {now} here. Make it the same")
