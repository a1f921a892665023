"""`make gpu-check`: everything that needs one GPU, in under 8 minutes and with no network.

It writes gpu-check.json, in the folder $OUT or else here, again after each part.
"""

import argparse
import os
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.gpu_check.runner import Part, Runner
from tests.gpu_check.verdict import goals, pytest_figures

ROOT = Path(__file__).parents[2]
TOTAL_S = 460
NODES, REHEARSAL_NODES = 2_449_029, 25_000


def read_options():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_check", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, with a hundredth of the graph")
    parser.add_argument("--seconds", type=float, default=TOTAL_S, help="stretch all deadlines, to end after this long")
    return parser.parse_args()


def python(module, *arguments):
    return [sys.executable, "-m", module, *map(str, arguments)]


def lanes(device, nodes, store):
    """Return the parts that are not timed. The lists run side by side."""
    # Collecting every test file would import packages that such a machine lacks.
    files = [file for file in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in file.read_text()]
    pytest = python("pytest", "-mgpu", "-n5", "-v", "--tb=short", "--timeout=150", "-pno:cacheprovider", *files)
    return [
        [Part("check", python("raygnn", "check", f"resources.device={device}"), 230)],
        [Part("two_trainers", python("tests.gpu_check.two_trainers", device), 230)],
        [Part("tests", pytest, 230, pytest_figures)],
        [Part("graph", python("tests.gpu_check.epochs", "build", store, nodes), 230)],
    ]


def timed_parts(device, store):
    """Return the parts that need the machine to themselves, the most telling first."""

    def epochs(action, *overrides):
        return python("tests.gpu_check.epochs", action, store, f"resources.device={device}", *overrides)

    on_device, on_host = "resources.graph_on=device", "resources.graph_on=host"
    return [
        Part("device", epochs("train", on_device), 265),
        Part("host", epochs("train", on_host), 300),
        Part("profile", python("tests.gpu_check.epochs", "profile", store, device), 380),
        Part("plain_pyg", python("tests.gpu_check.plain_pyg", store, device), 410),
        Part("device_bf16", epochs("train", on_device, "training.precision=bf16"), 435),
        Part("host_no_cache", epochs("train", on_host, "resources.feature_cache=0"), TOTAL_S),
    ]


def main():
    options = read_options()
    device, nodes = ("cpu", REHEARSAL_NODES) if options.rehearse else ("cuda", NODES)
    file = Path(os.environ.get("OUT") or ".").resolve() / "gpu-check.json"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch, ThreadPoolExecutor() as threads:
        os.environ.update(RAY_ADDRESS="local", XDG_CACHE_HOME=scratch, PYTHONUNBUFFERED="1")
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # The bundle has no bytecode, and every actor imports Ray.
        store, stretch = Path(scratch) / "store", options.seconds / TOTAL_S
        with Runner(file, {"rehearsal": options.rehearse}, stretch) as runner:
            if not runner.run(Part("machine", python("tests.gpu_check.machine", device), 60)):
                raise SystemExit(1)
            for lane in [threads.submit(list, map(runner.run, parts)) for parts in lanes(device, nodes, store)]:
                lane.result()
            for part in timed_parts(device, store):
                runner.run(part)
            has_passed = runner.finish(goals(runner.results, rehearsal=options.rehearse))
    raise SystemExit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
