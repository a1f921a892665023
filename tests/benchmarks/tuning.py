"""Eight trials of `raygnn tune` beside eight `raygnn run` commands, and the memory that the trials' graph takes.

Usage: python -m tests.benchmarks.tuning [TRIALS [NODES]]

The time is the quickstart's, with no trial stopped early and the store cached for both. The memory is that of a graph
of NODES nodes and 256 features: the PSS of the store's mappings in all processes, in which a shared page counts once.
"""

import json
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from raygnn.spec.units import MB
from tests.benchmarks.harness import Goals
from tests.benchmarks.one_host import python
from tests.benchmarks.peers import ROOT

MOST_TIME, MOST_COPIES = 0.5, 1.05


def write_job(folder, trials, **sections):
    job = yaml.safe_load((ROOT / "jobs/quickstart.yaml").read_text()) | sections
    space = {"training.lr": {"grid_search": [0.002 * (index + 1) for index in range(trials)]}}
    (file := Path(folder, "job.yaml")).write_text(json.dumps(job | {"tune": {"space": space, "scheduler": "fifo"}}))
    return file


def compare_times(goals, folder, trials):
    job = write_job(folder, trials)

    def raygnn(command, output, *settings):
        return python(ROOT, "-m", "raygnn", command, job, f"output={folder}/{output}", *settings, XDG_CACHE_HOME=folder)

    raygnn("run", "first", "resources.executor=local", "training.epochs=1")
    search_s = raygnn("tune", "search")
    record = json.loads(Path(folder, "search/search.json").read_text())
    runs_s, is_same = 0, True
    for trial in record["trials"]:
        runs_s += raygnn("run", trial["number"], f"training.lr={trial['params']['training.lr']}")
        epochs = json.loads(Path(folder, str(trial["number"]), "result.json").read_text())["epochs"]
        errors = [abs(epoch["val"]["loss"] - val["loss"]) for epoch, val in zip(epochs, trial["val"], strict=True)]
        is_same &= max(errors) < 1e-4
    goals.check(
        search_s <= MOST_TIME * runs_s,
        f"{trials} trials took {search_s:.1f} s and {trials} runs {runs_s:.1f} s: {search_s / runs_s:.2f}, "
        f"goal {MOST_TIME}",
    )
    goals.check(is_same, "each trial has its run's validation losses, within 1e-4")


def mapped(stores):
    """Return the RSS and the PSS of the store's mappings, for each of this process's descendants that has any."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if maps := [each for each in process.memory_maps() if each.path.startswith(str(stores))]:
                found.append((sum(each.rss for each in maps), sum(each.pss for each in maps)))
    return found


def measure_graph(goals, folder, trials, nodes):
    graph = {"synthetic": {"nodes": nodes, "degree": 20, "features": 256, "classes": 8}}
    job = write_job(folder, trials, graph=graph, training={"epochs": 2}, task={"predict": []})
    stores, readings, done = Path(folder, "raygnn/stores"), [], threading.Event()

    def watch():
        while not done.wait(0.5):
            readings.append(mapped(stores))

    (watcher := threading.Thread(target=watch)).start()
    try:
        python(ROOT, "-m", "raygnn", "tune", job, f"output={folder}/search", XDG_CACHE_HOME=folder)
    finally:
        done.set()
        watcher.join()
    size = sum(file.stat().st_size for file in stores.rglob("*") if file.is_file())
    fullest = max(readings, key=lambda reading: sum(rss for rss, _ in reading))
    rss, pss = map(sum, zip(*fullest, strict=True))
    readers = sum(rss > size / 2 for rss, _ in fullest)
    goals.check(
        readers > 1 and pss <= MOST_COPIES * size and len(list(stores.iterdir())) == 1,
        f"{readers} trials at once mapped {rss / MB:.0f}MB of a store of {size / MB:.0f}MB, which took "
        f"{pss / MB:.0f}MB (PSS): {pss / size:.2f} copies, goal {MOST_COPIES}",
    )


def main(trials="8", nodes="200000"):
    goals = Goals()
    python(ROOT, "-m", "compileall", "-q", "raygnn")
    python(ROOT, "-m", "raygnn", "precompile")
    with tempfile.TemporaryDirectory() as folder:
        compare_times(goals, folder, int(trials))
    with tempfile.TemporaryDirectory() as folder:
        measure_graph(goals, folder, int(trials), int(nodes))
    goals.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
