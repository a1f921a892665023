"""How long training stops when a trainer or a node dies, or a trainer joins. Ray Train meets the same kill.

Usage: python -m tests.benchmarks.recovery
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import yaml

from tests.benchmarks.harness import Goals, connected_cluster
from tests.support.clusters import family, signal_all, wait_for
from tests.support.victims import NODE, Victim

REPEATS = 3
MODEL = {"name": "sage", "hidden": 128, "layers": 2}
JOB = {
    "graph": {"synthetic": {"nodes": 50_000}, "partitions": 3},
    "model": MODEL,
    "training": {"epochs": 100_000, "batch_size": 768},
    "resources": {"trainers": {"min": 1, "max": 3}},
}


def longest_pause(victim, start, end):
    times = [event["time"] for event in victim.events("step") if start <= event["time"] <= end]
    return max(later - earlier for earlier, later in pairwise(times))


def pause_for_join(victim):
    """The longest time between two steps around the resize. Validation between epochs counts too."""
    resized = victim.expect("resized", trainers=3)["time"]
    victim.expect("step", trainers=3)
    before = [event["time"] for event in victim.events("step") if event["time"] < resized][-1]
    time.sleep(2)
    return longest_pause(victim, before, resized + 2)


def with_raygnn(folder):
    times = {"trainer": [], "join": [], "node": [], "silent node": []}
    with connected_cluster(NODE, NODE, NODE) as cluster, Victim(folder) as victim:
        victim.job.write_text(yaml.safe_dump(JOB | {"output": str(victim.output)}))
        victim.start().expect("step", trainers=3)

        def until_next_step(strike):
            victim.mark()
            struck = time.time()
            strike()
            return victim.expect("step", trainers=2)["time"] - struck

        for turn in range(REPEATS):
            time.sleep(3)
            times["trainer"].append(until_next_step(lambda turn=turn: victim.strike(f"trainer {turn}")))
            times["join"].append(pause_for_join(victim))
        head = cluster.node_of(victim.actors()["trainer 0"]["pid"])
        for kind, number in [("node", signal.SIGKILL), ("silent node", signal.SIGSTOP)] * REPEATS:
            nodes = (cluster.node_of(event["pid"]) for event in victim.actors("trainer").values())
            node = next(each for each in nodes if each is not head)
            processes = family(node.pid)
            times[kind].append(until_next_step(lambda each=processes, number=number: signal_all(each, number)))
            cluster.kill_node(node)
            cluster.add_node(NODE)
            times["join"].append(pause_for_join(victim))
        victim.process.kill()
        return times, victim.redone()


def ray_train_loop(config):
    """The same model, on one batch that stays in memory, so that Ray Train has no data to load again."""
    import ray.train.torch
    import torch
    from torch_geometric.nn import GraphSAGE

    torch.set_num_threads(1)
    x, edge_index = torch.randn(10_000, 100), torch.randint(10_000, (2, 30_000))
    model = ray.train.torch.prepare_model(GraphSAGE(100, MODEL["hidden"], MODEL["layers"], 47, dropout=0.5))
    optimizer, step = torch.optim.Adam(model.parameters()), 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, moments, step = torch.load(Path(folder) / "state.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    while True:
        optimizer.zero_grad()
        model(x, edge_index)[:256].logsumexp(1).sum().backward()
        optimizer.step()
        step += 1
        with Path(config["log"]).open("a") as log:
            print(time.time(), os.getpid(), file=log)
        if step % 20 == 0:
            with tempfile.TemporaryDirectory() as folder:
                torch.save((model.state_dict(), optimizer.state_dict(), step), Path(folder) / "state.pt")
                first = ray.train.get_context().get_world_rank() == 0
                ray.train.report({}, ray.train.Checkpoint.from_directory(folder) if first else None)


def run_ray_train(folder):
    import ray.train.torch

    ray.init()
    ray.train.torch.TorchTrainer(
        ray_train_loop,
        train_loop_config={"log": f"{folder}/steps"},
        scaling_config=ray.train.ScalingConfig(num_workers=3),
        run_config=ray.train.RunConfig(storage_path=folder, failure_config=ray.train.FailureConfig(max_failures=-1)),
    ).fit()


def with_ray_train(folder):
    def steps(since):
        lines = (folder / "steps").read_text().split("\n")[:-1] if (folder / "steps").exists() else []
        return [(float(at), int(pid)) for at, pid in map(str.split, lines) if float(at) > since]

    times, struck = [], 0
    with connected_cluster(NODE, NODE, NODE), (folder / "log").open("w") as log:
        driver = subprocess.Popen([sys.executable, "-m", __spec__.name, folder], stdout=log, stderr=log)
        try:
            for turn in range(REPEATS):
                wait_for(lambda since=struck: len(steps(since)) > 150, "Ray Train's steps", 300)
                old = sorted({pid for _, pid in steps(0)[-30:]})
                struck = time.time()
                os.kill(old[turn], signal.SIGKILL)
                new = wait_for(
                    lambda old=old, at=struck: [t for t, pid in steps(at) if pid not in old], "a restart", 300
                )
                times.append(new[0] - struck)
        finally:
            driver.kill()
    return times


def main():
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        (times, redone), peer = with_raygnn(Path(ours)), with_ray_train(Path(theirs))
    goals = Goals()
    for kind, limit in {"trainer": 3, "node": 20, "silent node": 20, "join": 2}.items():
        text = f"{kind}: median {median(times[kind]):.2f} s, longest {max(times[kind]):.2f} s, against {limit} s"
        goals.check(max(times[kind]) < limit, text)
    goals.check(redone == 0, f"{redone} committed steps were redone")
    ratio = median(peer) / median(times["trainer"])
    goals.check(ratio >= 10, f"Ray Train needs {median(peer):.1f} s after the same kill, {ratio:.1f} times as long")
    goals.exit()


if __name__ == "__main__":
    run_ray_train(sys.argv[1]) if sys.argv[1:] else main()
