"""`raygnn check`: find out whether this machine or cluster trains correctly."""

import uuid
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

from raygnn.runtime.backend import backend_for
from raygnn.spec.errors import InputError, counted
from raygnn.spec.job import JobSpec
from raygnn.spec.loading.loader import load_spec
from raygnn.telemetry.events import EventLog

# A job's own defaults are for large graphs, and would make a broken cluster take an hour to check.
_PATIENCE = {"wait_timeout_s": 60, "start_timeout_s": 300, "step_timeout_s": 120, "max_failures": 2}
_SET_BY_THE_CHECK = "resources.executor", "resources.graph_on"


def check(overrides: Mapping[str, Any], say: Callable[[str], None]) -> bool:
    """Run the checks on the cluster that a job would use, `say` each result as it comes, and tell whether all passed.

    `overrides` are keys of a job's `resources`, by their dotted names.
    """
    spec = _read_settings(overrides)
    backend, name, failures = backend_for(spec.resources), f"check-{uuid.uuid4().hex[:6]}", 0
    say("Checking the devices, the all-reduce, training and recovery. This takes about a minute.")
    with backend.booting(), backend.connect(name, EventLog(lambda event: None)) as executor:
        from raygnn.jobs.health.cluster import check_cluster

        with closing(check_cluster(executor, name, spec, say)) as findings:
            for finding in findings:
                failures += finding.has_failed
                say(str(finding))
    say(f"{counted(failures, 'check')} failed." if failures else "Training works here.")
    return not failures


def _read_settings(overrides: Mapping[str, Any]) -> JobSpec:
    """Return a spec of which only `resources` matters."""
    for key in overrides:
        if not key.startswith("resources.") or key in _SET_BY_THE_CHECK:
            raise InputError(
                f"{key}: raygnn check does not take this key. Remove it. It takes those of resources, as in "
                "resources.device=cpu, except executor and graph_on"
            )
    return load_spec({"graph": {"synthetic": {}}, "resources": _PATIENCE}, overrides)
