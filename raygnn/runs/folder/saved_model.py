"""`SavedModel`: a run's `model/` folder or, if the run has not finished, its best model so far."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import safetensors

from raygnn.models.dims import ModelDims
from raygnn.runs.folder.best_so_far import BestSoFar
from raygnn.runs.folder.run_folder import MODEL_SETTINGS, WEIGHTS, model_folder, read_model_settings
from raygnn.runs.folder.text_models import with_saved_text_models
from raygnn.sources.trained import TRAINED_SCHEMA, TrainedGraph
from raygnn.spec.errors import InputError
from raygnn.storage.folders import Folder, Location
from raygnn.storage.records import Schema

DAMAGED = "is damaged. Restore it, or run the job again with --overwrite"
MODEL_SCHEMA = Schema(
    {
        ModelDims: "node_types features learned edge_types edge_features edge_weights wanted outputs edge_relations "
        "relation_numbers?"
    },
    TRAINED_SCHEMA,
)
"""The stored form of the keys `graph` and `wiring` of model.json."""


@dataclass(frozen=True)
class SavedModel:
    """A trained model's `model.json` and its weights, still serialised, so that reading it needs no torch."""

    folder: Folder
    settings: dict[str, Any]
    trained: TrainedGraph
    dims: ModelDims
    weights: bytes
    so_far: BestSoFar | None = None
    """Where the weights are from, if the run has not finished."""

    @property
    def embeddings(self) -> Folder:
        """The folder that has the model's learned embeddings."""
        return self.so_far.embeddings if self.so_far and any(self.dims.learned) else self.folder

    def hold(self) -> None:
        """Copy the learned embeddings out of the checkpoint now. A run that is still going will soon delete it."""
        _ = self.embeddings

    @classmethod
    def read(cls, run: Location, result: Mapping[str, Any]) -> "SavedModel":
        folder, so_far = model_folder(run, result), None if result["status"] == "succeeded" else BestSoFar(run, result)
        settings = read_model_settings(folder, "args", "built_in", "decoder", "graph", "task", "wiring")
        try:
            trained = MODEL_SCHEMA.load(TrainedGraph, settings["graph"])
            dims = MODEL_SCHEMA.load(ModelDims, settings["wiring"])
        except ValueError:
            raise InputError(f"{folder / MODEL_SETTINGS} {DAMAGED}") from None
        with folder.first_contact():
            weights = so_far.weights() if so_far else folder.read(WEIGHTS)
        try:
            safetensors.deserialize(weights)
        except safetensors.SafetensorError:
            raise InputError(f"{folder / WEIGHTS} {DAMAGED}") from None
        return cls(folder, settings, with_saved_text_models(trained, folder), dims, weights, so_far)
