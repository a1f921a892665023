"""`raygnn serve` and `raygnn.serve_app`: a `Scorer` behind HTTP, on Ray Serve."""

import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import psutil
from pydantic import BeforeValidator

from raygnn.spec.errors import InputError, RunError, counted
from raygnn.spec.fields import AtMost, OutputPath, Positive, Section
from raygnn.spec.loading import yaml_text
from raygnn.spec.loading.loader import load_section

if TYPE_CHECKING:
    from raygnn.scoring.endpoint import Endpoint
    from raygnn.scoring.scorer import Scorer


def _fan_outs(given: Any) -> Any:
    """On a command line they are text, such as `15,10`."""
    if not isinstance(given, str):
        return given
    return yaml_text.parse(given if given.lstrip()[:1] in "[{" else f"[{given}]", "num_neighbors")[0]


class _Settings(Section):
    run: OutputPath
    graph: OutputPath | None = None
    num_neighbors: Annotated[Any, BeforeValidator(_fan_outs)] = None
    trust_code: bool = False
    replicas: Annotated[Positive, AtMost(256)] = 1

    def scorer(self) -> "Scorer":
        from raygnn.scoring.scorer import Scorer

        return Scorer(self.run, graph=self.graph, num_neighbors=self.num_neighbors, trust_code=self.trust_code)


def serve_app(args: Mapping[str, Any]) -> Any:
    """Return the Ray Serve application for a run. A Serve config names it as `import_path: raygnn:serve_app`.

    `args` has `run`, and optionally `graph`, `num_neighbors` and `trust_code` as for `Scorer`, and `replicas`.
    """
    _require_extra()
    from raygnn.runtime.ray.serving import application

    settings = load_section(_Settings, dict(args), "args")
    return application(partial(_endpoint, settings, None), settings.replicas, cpus=1)


def serve(args: Mapping[str, Any], host: str, port: int) -> None:
    """Serve a run on this machine until Ctrl-C or SIGTERM. `args` are as for `serve_app`."""
    _require_extra()
    from raygnn.runtime.ray.serving import application, check_address, serving

    settings, say = load_section(_Settings, dict(args), "raygnn serve"), partial(print, flush=True)
    check_address(host, port)
    with settings.scorer() as scorer:  # This reports a mistake at once, and builds a new graph's store only once.
        app = application(partial(_endpoint, settings, scorer.version), settings.replicas, cpus=0)
    del scorer
    with serving(app, host, port, say) as head_pid, suppress(KeyboardInterrupt):
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        say(f"Serving {settings.run} at {address} with {counted(settings.replicas, 'replica')}. Ctrl-C stops it.")
        head = psutil.Process(head_pid)
        while head.is_running() and head.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
        raise RunError("The Ray cluster that served the run has ended. Start it again")


def _endpoint(settings: _Settings, version: str | None) -> "Endpoint":
    from raygnn.scoring.endpoint import Endpoint

    scorer = settings.scorer()
    if version not in (None, scorer.version):
        raise RunError("The run or its graph has changed, and this replica would answer differently. Serve it again")
    return Endpoint(scorer)


def _require_extra() -> None:
    try:
        import ray.serve  # noqa: F401
    except ImportError:
        raise InputError("Serving needs Ray Serve. Run pip install 'raygnn[serve]'") from None
