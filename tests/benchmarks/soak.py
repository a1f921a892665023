"""Real faults, one after another and often during each other's recovery. The result must not change by a bit.

Usage: python -m tests.benchmarks.soak [FAULTS [SEED]]
"""

import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tests.benchmarks.harness import Goals, connected_cluster
from tests.support.clusters import family, leftovers, shared_files, signal_all, wait_for
from tests.support.victims import NODE, Victim, is_alive

SETTINGS = "resources.heartbeat_timeout_s=5", "resources.max_failures=50"
ODDS = {
    "kill trainer": 8,
    "kill sampler": 4,
    "kill partition": 4,
    "kill NodeAgent": 2,
    "kill StoreWorker": 1,
    "freeze": 3,
    "kill all trainers": 1,
    "kill node": 2,
    "drain node": 2,
    "kill driver": 1,
    "stop driver": 1,
}
_TITLES = {"trainer": "TrainerWorker", "sampler": "SamplerWorker", "partition": "PartitionWorker"}


class Saboteur:
    def __init__(self, cluster, victim, seed):
        self._cluster, self._victim, self._random = cluster, victim, random.Random(seed)
        self.workers = [cluster.add_node(NODE) for _ in range(2)]

    def strike(self, fault):
        """Return whether there was anything to hit. Actors that are still starting are fair game."""
        victim, choice = self._victim, self._random.choice
        if fault.endswith("driver"):
            victim.process.send_signal(signal.SIGKILL if fault == "kill driver" else signal.SIGTERM)
            victim.wait(-signal.SIGKILL if fault == "kill driver" else 75)
            victim.start(*SETTINGS).expect("step", timeout_s=300)
            return True
        if fault.endswith("node"):
            node = choice(self.workers)
            pids = [each.pid for each in family(node.pid)]
            if not (here := [event for event in victim.actors().values() if event["pid"] in pids]):
                return False
            if fault == "drain node":
                self._cluster.drain(here[0]["node"])
                wait_for(lambda: not any(is_alive(event["pid"]) for event in here), "the job to leave the node")
            self._cluster.kill_node(node)
            self.workers[self.workers.index(node)] = self._cluster.add_node(NODE)
            return True
        role = choice(list(_TITLES)) if fault == "freeze" else fault.split()[-1].removesuffix("s")
        if not (targets := actors_titled(_TITLES.get(role, role))):
            return False
        signal_all(
            targets if "all" in fault else [choice(targets)], signal.SIGSTOP if fault == "freeze" else signal.SIGKILL
        )
        return True


def actors_titled(title):
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, IndexError):
            found += [process] if process.cmdline()[0].startswith(f"ray::{title}") else []
    return found


def main(faults=50, seed=0):
    rng, struck, goals = random.Random(seed), Counter(), Goals()
    with tempfile.TemporaryDirectory() as name, connected_cluster(NODE) as cluster:
        shared = shared_files()
        with Victim(Path(name)) as victim:
            saboteur = Saboteur(cluster, victim, seed)
            victim.start(*SETTINGS).expect("step")
            while struck.total() < faults:
                assert victim.process.poll() is None, "the run ended early"
                (fault,) = rng.choices(list(ODDS), list(ODDS.values()))
                if saboteur.strike(fault):
                    struck[fault] += 1
                    print(f"{struck.total():3} {fault} after step {victim.events('step')[-1]['step']}", flush=True)
                time.sleep(rng.choice([0, 0.2, 1, 4]))
                if rng.random() < 0.6:
                    victim.mark()
                    victim.expect("step", timeout_s=300)
            victim.mark()
            victim.expect("step", timeout_s=300)
            result, undisturbed = victim.finish()
        print(dict(struck), f"and {len(victim.events('actor_lost'))} actors lost")
        goals.check(result == undisturbed, f"after {faults} faults, {len(result.losses)} losses and all else are equal")

        def leaks():
            processes = [
                each.pid for title in (*_TITLES.values(), "NodeAgent", "StoreWorker") for each in actors_titled(title)
            ]
            drafts = [*victim.output.rglob(".*"), *(shared_files() - shared)]
            return [*leftovers(), *processes, *drafts]

        with suppress(AssertionError):
            wait_for(lambda: not leaks(), "the clean-up", 60)
        goals.check(not leaks(), f"actors, placement groups, processes and files left behind: {leaks()}")
    goals.exit()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
