"""Five jobs on a cluster with room for two: their order, the node's memory, and what a waiting driver holds.

Usage: python -m tests.benchmarks.sharing [EPOCHS]
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import ray

from raygnn.runtime.ray.registry import RayRegistry
from raygnn.spec.units import GB, MB
from tests.benchmarks.harness import Goals, connected_cluster
from tests.support.clusters import BIN, events, wait_for

JOB = Path(__file__).parents[2] / "jobs/quickstart.yaml"
MEMORY, JOBS, TIMEOUT_S = 4 * GB, 5, 3000


def submit(folder, index, epochs, stack):
    """Start a job as the guide does, and return its process once it has arrived. Later jobs train for longer."""
    keys = [f"name=try{index}", f"seed={index}", "resources.trainers=1", "resources.cpus_per_trainer=1"]
    keys += [f"training.epochs={epochs * index}", f"output={folder / str(index)}"]
    log = stack.enter_context((folder / f"{index}.log").open("w"))
    process = subprocess.Popen([BIN / "raygnn", "run", JOB, *keys], stdout=log, stderr=log)
    stack.callback(process.kill)
    wait_for(lambda: "The graph has" in Path(log.name).read_text(), f"job {index} to arrive", TIMEOUT_S)
    return process


def main(epochs=20):
    goals, most_trainers, most_waiting = Goals(), 0, 0
    with connected_cluster(["--num-cpus=2", f"--memory={MEMORY}"]), ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # The jobs find the cores taken, however slowly they are submitted.
        earlier = ray.util.placement_group([{"CPU": 2}], name="earlier-000000 trainer 0")
        assert earlier.wait(TIMEOUT_S)
        drivers = [submit(folder, index, epochs, stack) for index in range(1, JOBS + 1)]
        ray.util.remove_placement_group(earlier)
        end = time.monotonic() + TIMEOUT_S
        while any(driver.poll() is None for driver in drivers) and time.monotonic() < end:
            reserved = {each.name for each in RayRegistry().reserved() if each.name.startswith("try")}
            most_trainers = max(most_trainers, sum("trainer" in name for name in reserved))
            if any(job.startswith(f"try{JOBS}") for job in RayRegistry().entries()):
                with suppress(psutil.NoSuchProcess):
                    most_waiting = max(most_waiting, psutil.Process(drivers[-1].pid).memory_full_info().uss)
            time.sleep(0.5)
        print(*(line for line in (folder / f"{JOBS}.log").read_text().splitlines() if "Waiting" in line), sep="\n")
        statuses = [driver.poll() for driver in drivers]
        goals.check(statuses == [0] * JOBS, f"the jobs ended with the statuses {statuses}")
        if goals.missed:
            print(*(log.read_text() for log in sorted(folder.glob("*.log"))), sep="\n")
            goals.exit()
        runs = [folder / str(index) for index in range(1, JOBS + 1)]
        for kind, verb in (("planned", "started"), ("run_ended", "ended")):
            order = [run.name for run in sorted(runs, key=lambda run: events(run, kind)[0]["time"])]
            goals.check(order == sorted(order), f"they {verb} in the order {', '.join(order)}")
        nodes = [node for run in runs for node in json.loads((run / "result.json").read_text())["memory"]]
    goals.check(most_trainers == 2, f"at most {most_trainers} ran at once")
    share = max(node["measured_peak"] / node["budget"] for node in nodes)
    two = sum(sorted(node["measured_peak"] for node in nodes)[-2:])
    goals.check(share <= 1, f"a job used at most {share:.0%} of its budget")
    goals.check(two <= MEMORY, f"the two highest peaks add up to {two / MB:.0f}MB of the node's {MEMORY / MB:.0f}MB")
    least = min(node["measured_peak"] for node in nodes)
    goals.check(most_waiting < least / 3, f"a waiting driver held {most_waiting / MB:.0f}MB, a job {least / MB:.0f}MB")
    goals.exit()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
