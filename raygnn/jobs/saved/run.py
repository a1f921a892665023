"""`Run` and `load_run`: read the metrics, predictions and model in a run folder."""

import os
import tempfile
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raygnn.jobs.saved.trust import CallerContext
from raygnn.runs.folder import run_folder
from raygnn.runs.scores import describe_metrics
from raygnn.spec.errors import InputError
from raygnn.spec.fields import given_location
from raygnn.storage.folders import Location
from raygnn.storage.locations import open_folder

if TYPE_CHECKING:
    from torch.nn import Module

    from raygnn.jobs.saved.predictions import Predictions


class Run:
    """One execution of a job. `raygnn.train` and `raygnn.load_run` return it."""

    def __init__(self, location: Location, caller: CallerContext | None = None) -> None:
        self.path = location
        self.result: dict[str, Any] = run_folder.read_result(location)
        """What `result.json` holds."""
        self._caller = caller or CallerContext()

    @property
    def metrics(self) -> dict[str, dict[str, float]]:
        """`val` and `test` metrics, of the best epoch's model."""
        self._require_success("final scores", 'The validation scores so far are in run.result["epochs"]')
        metrics: dict[str, dict[str, float]] = self.result["metrics"]
        return metrics

    @property
    def baselines(self) -> dict[str, dict[str, Any]]:
        """The same metrics for simpler predictors. A run of raygnn 0.1 has none.

        `baselines["test"]` has those of the commonest class, the mean, or popularity. Where they apply,
        `baselines["features"]["test"]` has those of a model of the features alone, and `baselines["repeat"]["test"]`
        those of repeating the past.
        """
        return dict(self.result.get("baselines", {}))

    @cached_property
    def predictions(self) -> "Predictions":
        """The predictions that the run wrote."""
        from raygnn.jobs.saved.predictions import Predictions

        self._require_success("predictions", "raygnn.predict writes those of its best model so far")
        return Predictions((open_folder(self.path) / run_folder.PREDICTIONS).location)

    @cached_property
    def model(self) -> "Module":
        """The best epoch's model, as a plain PyG module on the CPU, in evaluation mode.

        If the run has not finished, it is the best model so far, from the newest checkpoint.
        """
        from raygnn.jobs.saved.code import SavedCode
        from raygnn.models.building import load_saved
        from raygnn.runs.folder.best_so_far import BestSoFar

        self._look_again()
        weights = None if self.result["status"] == "succeeded" else BestSoFar(self.path, self.result).weights()
        make, model_config = SavedCode(self.path, self.result, self._caller).find()
        if weights is not None:
            with tempfile.NamedTemporaryFile(suffix=".safetensors") as file:
                Path(file.name).write_bytes(weights)
                return load_saved(Path(file.name), make, model_config)
        with (open_folder(self.path) / run_folder.MODEL).fetched([run_folder.WEIGHTS]) as local:
            return load_saved(local / run_folder.WEIGHTS, make, model_config)

    @cached_property
    def decoder(self) -> "Module":
        """The module that turns `model`'s outputs into predictions.

        For a task on links or edges, it takes the outputs of the sources and of the targets.
        """
        from raygnn.runs.folder.saved_model import SavedModel
        from raygnn.tasks.base import DecoderConfig
        from raygnn.tasks.heads import load_saved_decoder
        from raygnn.tasks.registry import task_for

        self._look_again()
        saved = SavedModel.read(self.path, self.result)
        task = task_for(saved.settings["task"], saved.trained.targets)
        config = DecoderConfig(saved.settings["decoder"], saved.settings.get("temperature") or 1.0)
        return load_saved_decoder(task, config, saved.weights, str(saved.folder))

    def __repr__(self) -> str:
        status = self.result["status"]
        outcome = describe_metrics(self.result) if status == "succeeded" else status
        stopped = f", stopped at step {stop['step']}" if (stop := self.result.get("stopped")) else ""
        return f"Run({str(self.path)!r}: {outcome}{stopped})"

    def _repr_html_(self) -> str:
        from raygnn.reporting.report import outcome_as_html

        return outcome_as_html(self.path)

    def _look_again(self) -> None:
        """Read `result.json` again if the run had not finished, since it may have gone on."""
        if self.result["status"] != "succeeded":
            self.result = run_folder.read_result(self.path)
            for name in ("model", "decoder") if self.result["status"] == "succeeded" else ():
                vars(self).pop(name, None)

    def _require_success(self, wanted: str, instead: str) -> None:
        from raygnn.runs.folder.best_so_far import to_finish

        self._look_again()
        if (status := self.result["status"]) != "succeeded":
            raise InputError(f"{self.path} has no {wanted}: its status is {status}. {instead}. {to_finish(self.path)}")


def load_run(path: str | os.PathLike[str], *, model: "Module | None" = None, trust_code: bool = False) -> Run:
    """Open a run folder, by its path or its URI.

    `Run.model` is built by the code that trained, or refused. That may be a torch module of an installed package, or
    your own files, if they have the hashes that the run recorded.

    Args:
        path: The run folder.
        model: For a run whose model was passed to `train` as an object, an object like it. `Run.model` is a copy of
            that with the trained weights.
        trust_code: Allow the run to execute code: its own copy of the model's source, and whatever its files name.
    """
    return Run(given_location(path), CallerContext(model, trusts_code=trust_code))
