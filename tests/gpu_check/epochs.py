"""The reference model on a generated graph that is shaped like ogbn-products.

Usage: python -m tests.gpu_check.epochs build STORE NODES
       python -m tests.gpu_check.epochs train STORE [KEY=VALUE ...]
       python -m tests.gpu_check.epochs profile STORE DEVICE
"""

import sys
import tempfile
from collections import defaultdict
from itertools import pairwise
from statistics import median

import raygnn
from raygnn.graph.format.manifest_file import read_manifest
from raygnn.jobs.execution import execute
from raygnn.jobs.job import read_job
from raygnn.spec.loading.loader import parse_overrides
from raygnn.telemetry.events import EventLog
from tests.gpu_check.runner import report

EPOCHS, TOP_KERNELS = 4, 30
DEGREE, TRAINING_SHARE = 56.5, 197_000 / 2_449_029  # That degree leaves 50.6 once repeated edges are merged.
MODEL = {"name": "sage", "hidden": 256, "layers": 3, "dropout": 0.5}
_OF_PYG = {"hidden_channels": 256, "num_layers": 3, "dropout": 0.5}
PROFILED = {
    "sage": MODEL,
    "gcn": MODEL | {"name": "gcn"},
    "gat": MODEL | {"name": "gat", "heads": 4},
    "imported": {"import": "torch_geometric.nn:GraphSAGE", "args": _OF_PYG},
    "residual": {
        "import": "tests.benchmarks.residual_net:ResidualNet",
        "args": {"width": 256, "layers": 3, "dropout": 0.5},
    },
}
TRAINING = {"epochs": EPOCHS, "batch_size": 1024, "num_neighbors": [15, 10, 5], "lr": 0.003}


def build(store, nodes):
    """Without validation seeds, the time from one epoch's end to the next is all training."""
    graph = {
        "synthetic": {"nodes": int(nodes), "degree": DEGREE},
        "split": {"train": TRAINING_SHARE, "val": 0, "test": 0.002},
        "partitions": 1,
    }
    manifest = read_manifest(raygnn.partition(graph=graph, output=store).path)
    report(nodes=manifest.nodes, edges=manifest.edges, seeds=manifest.targets.size("train"))


def run(store, overrides, listen, model=MODEL):
    """Train with one trainer. Return the run."""

    def show(event):
        listen(event)
        if event["event"] == "note":
            print(event["text"])
        elif event["event"] == "kernels":
            report(kernels=event["trainers"][0])

    with tempfile.TemporaryDirectory() as folder:
        job = {
            "graph": {"store": store},
            "task": {"predict": ["test"], "inference": "sampled"},
            "model": model,
            "training": TRAINING,
            "resources": {"trainers": 1},
            "output": f"{folder}/run",
        }
        return raygnn.load_run(execute(read_job(job, parse_overrides(overrides), {}), False, EventLog(show)))


def train(store, *overrides):
    """Time the epochs after the first, on Ray and by the driver's clock."""
    epochs, phases = [], {}

    def listen(event):
        if event["event"] == "epoch":
            epochs.append(event)
            times = [round(later["time"] - earlier["time"], 4) for earlier, later in pairwise(epochs)]
            report(first_epoch_loss=epochs[0]["loss"], last_epoch_loss=event["loss"], epochs_s=times)
            report(**{"epoch_s": median(times)} if times else {})
        elif event["event"] == "timing" and epochs:
            phases.update(
                {name: round(1000 * s / event["steps"], 3) for name, s in event["ranks"][0]["seconds"].items()}
            )
            replayed = event["ranks"][0]["counts"].get("replayed_shards", 0) / event["steps"]
            report(step_ms_by_phase=phases, replayed_share=round(replayed, 3))

    result = run(store, overrides, listen).result
    report(plan=result["plan"], precision=result["precision"], test=result["metrics"]["test"])


def profile(store, device):
    for name, model in PROFILED.items():
        report(**{name: profile_of(store, device, model)})


def profile_of(store, device, model):
    """Time the second epoch, and profile the third.

    The local executor keeps the trainer in this process, where the profiler sees it.
    """
    import torch
    from torch.autograd import DeviceType

    activities, steps, ends = torch.profiler.ProfilerActivity, [], []
    profiler = torch.profiler.profile(activities=[activities.CUDA if device == "cuda" else activities.CPU])

    def listen(event):
        if event["event"] == "step" and event["epoch"] == 3:
            steps.append(event)
        elif event["event"] == "epoch":
            ends.append(event["time"])
            if event["epoch"] > 1:
                (profiler.start if event["epoch"] == 2 else profiler.stop)()

    resources = f"resources.device={device}", "resources.graph_on=device", "resources.executor=local"
    run(store, [*resources, "training.epochs=3"], listen, model)
    kind, times = DeviceType.CUDA if device == "cuda" else DeviceType.CPU, defaultdict(list)
    for event in profiler.profiler.kineto_results.events():  # `key_averages` would take longer than the epochs.
        if event.device_type() == kind and not event.is_user_annotation():
            times[event.name()[:200]].append(event.duration_ns() / 1e6 / len(steps))
    if not times:
        raise SystemExit("The profiler recorded no kernel")
    kernels = [
        {"name": name, "ms_per_step": round(sum(each), 4), "per_step": round(len(each) / len(steps), 2)}
        for name, each in sorted(times.items(), key=lambda item: -sum(item[1]))
    ]
    return {
        "epoch_s": round(ends[1] - ends[0], 4),
        "steps": len(steps),
        "busy_ms_per_step": round(sum(map(sum, times.values())), 3),
        "per_step": round(sum(map(len, times.values())) / len(steps)),
        "top": kernels[:TOP_KERNELS],
    }


if __name__ == "__main__":
    {"build": build, "train": train, "profile": profile}[sys.argv[1]](*sys.argv[2:])
