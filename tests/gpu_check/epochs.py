"""The reference model on a generated graph that is shaped like ogbn-products.

Usage: python -m tests.gpu_check.epochs build STORE NODES
       python -m tests.gpu_check.epochs train|profile STORE [KEY=VALUE ...]
"""

import sys
import tempfile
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


def run(store, overrides, listen):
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
            "model": MODEL,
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
            report(step_ms_by_phase=phases)

    result = run(store, overrides, listen).result
    report(plan=result["plan"], precision=result["precision"], test=result["metrics"]["test"])


def profile(store, *overrides):
    """Profile the second epoch. The local executor keeps the trainer in this process, where the profiler sees it."""
    import torch
    from torch.autograd import DeviceType

    profiler, steps = torch.profiler.profile(activities=torch.profiler.supported_activities()), []

    def listen(event):
        if event["event"] == "step" and event["epoch"] == 2:
            steps.append(event)
        elif event["event"] == "epoch":
            (profiler.start if event["epoch"] == 1 else profiler.stop)()

    run(store, [*overrides, "resources.executor=local", "training.epochs=2"], listen)
    on_gpu = "resources.device=cuda" in overrides
    kind = DeviceType.CUDA if on_gpu else DeviceType.CPU
    # An annotation, such as the optimiser's, spans kernels that are also listed by themselves.
    rows = [row for row in profiler.key_averages() if row.device_type == kind and not row.is_user_annotation]
    times = {row.key: (row.self_device_time_total if on_gpu else row.self_cpu_time_total, row.count) for row in rows}
    if not times:
        raise SystemExit("The profiler recorded no kernel")
    top = [
        {"name": name[:200], "ms_per_step": round(us / 1000 / len(steps), 4), "per_step": round(count / len(steps), 2)}
        for name, (us, count) in sorted(times.items(), key=lambda item: -item[1][0])[:TOP_KERNELS]
    ]
    total_us, launches = map(sum, zip(*times.values(), strict=True))
    report(steps=len(steps), busy_ms_per_step=total_us / 1000 / len(steps), per_step=launches / len(steps), top=top)


if __name__ == "__main__":
    {"build": build, "train": train, "profile": profile}[sys.argv[1]](*sys.argv[2:])
