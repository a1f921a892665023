"""`SavedModel`: a run's `model/` folder, read and validated."""

from dataclasses import dataclass
from typing import Any

import safetensors

from raygnn.models.dims import ModelDims
from raygnn.runs.folder.run_folder import MODEL, MODEL_SETTINGS, WEIGHTS, read_model_settings
from raygnn.sources.trained import TRAINED_SCHEMA, TrainedGraph
from raygnn.spec.errors import InputError
from raygnn.storage.folders import Folder, Location
from raygnn.storage.locations import open_folder
from raygnn.storage.records import Schema

DAMAGED = "is damaged. Restore it, or run the job again with --overwrite"
MODEL_SCHEMA = Schema(
    {ModelDims: "node_types features learned edge_types edge_features edge_weights wanted outputs"}, TRAINED_SCHEMA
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

    @classmethod
    def read(cls, run: Location) -> "SavedModel":
        folder = open_folder(run) / MODEL
        settings = read_model_settings(run, "args", "built_in", "decoder", "graph", "task", "wiring")
        try:
            trained = MODEL_SCHEMA.load(TrainedGraph, settings["graph"])
            dims = MODEL_SCHEMA.load(ModelDims, settings["wiring"])
        except ValueError:
            raise InputError(f"{folder / MODEL_SETTINGS} {DAMAGED}") from None
        with folder.first_contact():
            weights = folder.read(WEIGHTS)
        try:
            safetensors.deserialize(weights)
        except safetensors.SafetensorError:
            raise InputError(f"{folder / WEIGHTS} {DAMAGED}") from None
        return cls(folder, settings, trained, dims, weights)
