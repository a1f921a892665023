"""Lets a job that continues a run of raygnn 0.1 keep the defaults that the run began with."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from raygnn.jobs.identity import identify
from raygnn.jobs.job import Job
from raygnn.runs.checkpoints.files import Checkpoints
from raygnn.runs.folder.result_file import load_result, recorded_identity, status_for_resuming
from raygnn.runs.folder.resuming import INPUT, Identity, ResumeDecision, decide_resume
from raygnn.runs.folder.run_folder import CHECKPOINTS
from raygnn.sources.stores.request import StoreRequest
from raygnn.spec.defaults.first_release import DEFAULTS, with_first_defaults, without_first_defaults
from raygnn.spec.errors import InputError
from raygnn.storage.folders import Location
from raygnn.storage.locations import open_folder


def job_in_effect(
    job: Job, output: Location, overwrite: bool, say: Callable[[str], None]
) -> tuple[Job, StoreRequest, Identity]:
    """Return the job as it is to run in `output`, with its store's request and its identity.

    A job that starts afresh there has today's defaults. This only reads the folder. Whether to resume is decided again
    once the folder is locked.
    """
    if (found := _earlier_run(output)) is not None:
        status, recorded = found
        earlier, request, identity = _as_begun(job, recorded)
        latest = Checkpoints(open_folder(output) / CHECKPOINTS, 1, lambda _: None, lambda: None).latest
        try:
            decision = decide_resume(output, status, recorded, identity, latest, overwrite=overwrite)
        except InputError:
            return earlier, request, identity
        if decision != ResumeDecision():
            say("This run began under the defaults of raygnn 0.1, and keeps them. A new output gets today's.")
            return earlier, request, identity
    request = job.store_request()
    return job, request, identify(job, request)


def _earlier_run(output: Location) -> tuple[str, Identity] | None:
    """Return the status and the identity of the run in `output`, if it has other defaults than today's."""
    with suppress(InputError, OSError, KeyError, TypeError, ValueError):  # The run folder reports what is wrong.
        result = load_result(open_folder(output))
        if (identity := recorded_identity(result)).defaults != DEFAULTS:
            return status_for_resuming(result), identity
    return None


def _as_begun(job: Job, recorded: Identity) -> tuple[Job, StoreRequest, Identity]:
    """Return the job with the defaults of raygnn 0.1, with its store's request and its identity."""
    given = job.spec
    spec = with_first_defaults(given)
    if spec.model.import_path and spec.model.layers is None:
        model = spec.model.model_copy(update={"layers": spec.training.hops or recorded.keys["model.layers"]})
        spec = spec.model_copy(update={"model": model})
    earlier = replace(job, spec=spec, has_first_defaults=True)
    request = earlier.store_request()

    def is_this_input(fingerprint: str) -> bool:
        """Accept any spelling of the spec: a table's keys were hashed as written, with or without their defaults."""
        others = (replace(job, spec=each).store_request() for each in (given, without_first_defaults(given)))
        return request.has_input(fingerprint) or any(each.has_input(fingerprint) for each in others)

    identity = identify(earlier, request)
    forms = {**identity.earlier_forms, INPUT: is_this_input}
    return earlier, request, replace(identity, defaults=recorded.defaults, earlier_forms=forms)
