"""Reads `result.json`, and fills in what version 1 of that format did not record."""

import re
import shlex
from contextlib import suppress
from typing import Any

from raygnn.runs.folder.resuming import FUNCTIONS, PARTITIONS, SHARDS, SOURCES, Identity
from raygnn.runs.predictions.destination import PREDICTION_FILE
from raygnn.spec.errors import InputError
from raygnn.storage import records
from raygnn.storage.folders import Folder

RUN_FORMAT, RUN_VERSION = "raygnn-run", 2
RESULT, SEARCH, TRIALS = "result.json", "search.json", "trials"
_FILE_OF_VERSION_1 = re.compile(
    rf"predictions/(?:{PREDICTION_FILE})|model/(?:model\.json|model\.safetensors|embeddings/[^/]+/part-00000\.parquet)"
)


class NotARun(InputError):
    """A folder has no `result.json`, or one that raygnn cannot have written."""


def load_result(folder: Folder) -> dict[str, Any]:
    with suppress(FileNotFoundError):
        if result := records.decode(folder.read(RESULT), RUN_FORMAT):
            records.check_version(folder, result, RUN_VERSION)
            return result
    with suppress(OSError):
        if SEARCH in folder.names():
            raise NotARun(
                f"{folder} is not a run folder, but a search's. Its runs are in {folder / TRIALS}, and this lists "
                f"them: raygnn runs {shlex.quote(str(folder))}"
            )
    raise NotARun(f"{folder} is not a run folder: it has no {RESULT} written by raygnn. Check the path")


def status_for_resuming(result: dict[str, Any]) -> str:
    """Return the run's status, or `stopped` if it succeeded after a callback had cut its training short."""
    return "stopped" if result["status"] == "succeeded" and result.get("stopped") else str(result["status"])


def defaults_of(result: dict[str, Any]) -> int:
    """Return the revision of the defaults that the run began under."""
    return int(result.get("defaults", 1))


def recorded_identity(result: dict[str, Any]) -> Identity:
    """Return the identity of the job that wrote `result`."""
    keys = dict(result["identity"])
    if result["version"] > 1:
        return Identity(keys, result["auto"], result["builder"], defaults_of(result))
    keys.pop("training.init_from", None)
    # Version 1 does not say which of these two were `auto`.
    return Identity(
        keys,
        {key: keys[key] for key in (PARTITIONS, SHARDS)},
        builder=1,
        defaults=1,
        unknown=frozenset([SOURCES, FUNCTIONS]),
    )


def recorded_files(folder: Folder, result: dict[str, Any]) -> list[str]:
    """Return the files that raygnn has written in `model/` and `predictions/`."""
    if result["version"] == 1:
        return sorted(filter(_FILE_OF_VERSION_1.fullmatch, folder.sizes()))
    return list(result["files"])
