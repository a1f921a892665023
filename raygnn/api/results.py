"""`Run`: a run folder, read."""

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raygnn.learning.recipe import Recipe
from raygnn.runs import folder
from raygnn.runs.progress import describe_metrics
from raygnn.spec.errors import InputError
from raygnn.spec.fields import given_location
from raygnn.storage.folders import Location, open_folder

if TYPE_CHECKING:
    from torch.nn import Module

    from raygnn.runs.predictions import Predictions


class Run:
    """One execution of a job. `raygnn.train` and `raygnn.load_run` return it."""

    def __init__(self, location: Location, module: "Module | None" = None, folders: tuple[Path, ...] = ()) -> None:
        """`folders` are where the user's own code may be."""
        self.path = location
        self.result: dict[str, Any] = folder.read_result(location)
        """What `result.json` holds."""
        self._module, self._code_folders = module, folders

    @property
    def metrics(self) -> dict[str, dict[str, float]]:
        """`val` and `test` metrics, of the best epoch's model."""
        self._require_success("metrics")
        metrics: dict[str, dict[str, float]] = self.result["metrics"]
        return metrics

    @cached_property
    def predictions(self) -> "Predictions":
        from raygnn.runs.predictions import Predictions

        self._require_success("predictions")
        return Predictions((open_folder(self.path) / folder.PREDICTIONS).location)

    @cached_property
    def model(self) -> "Module":
        """The best epoch's model, as a plain PyG module on the CPU, in evaluation mode."""
        from raygnn.learning.modules import load_saved

        self._require_success("model")
        saved = open_folder(self.path) / folder.MODEL
        settings = folder.read_model_settings(self.path, "import", "args")
        if self._module is None and settings["args"] is None:
            raise InputError(
                f"The model of {self.path} was passed as an object ({settings['import']}), and code is never "
                "stored. Pass one like it: raygnn.load_run(path, model=...)"
            )
        recipe = Recipe(settings["import"], settings["args"])
        with saved.fetched([folder.WEIGHTS]) as local:
            return load_saved(local / folder.WEIGHTS, recipe, self._module, self._folders)

    @cached_property
    def decoder(self) -> "Module":
        """What turns `model`'s outputs into predictions: for links and edges, it takes those of sources and targets."""
        from raygnn.learning.modules import load_saved_decoder
        from raygnn.runs.saved_model import SavedModel

        self._require_success("model")
        saved = SavedModel.read(self.path)
        return load_saved_decoder(saved.weights, saved.trained.targets, saved.settings["decoder"], str(saved.folder))

    @property
    def _folders(self) -> tuple[Path, ...]:
        """Where the user's own code may be, with where it was when the job ran."""
        return *self._code_folders, *map(Path, folder.read_model_settings(self.path).get("folders", ()))

    def __repr__(self) -> str:
        status = self.result["status"]
        return f"Run({str(self.path)!r}: {describe_metrics(self.metrics) if status == 'succeeded' else status})"

    def _repr_html_(self) -> str:
        from raygnn.api.reporting import outcome_as_html

        return outcome_as_html(self.path)

    def _require_success(self, wanted: str) -> None:
        if self.result["status"] != "succeeded":
            raise InputError(f"{self.path} has no {wanted}: its status is {self.result['status']}. Run the job again")


def load_run(path: str | os.PathLike[str], *, model: "Module | None" = None) -> Run:
    """Open a run folder, by its path or its URI.

    A model that was passed to `train` as an object has only its weights saved. For such a run, pass an object
    like it as `model`, and `Run.model` is a copy of that with the trained weights.
    """
    return Run(given_location(path), model)
