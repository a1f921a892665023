"""Have a release of raygnn write what a user would have stored with it, from made-up data.

Run it with the Python of an environment in which that release is installed, and name the folder to make:

    RELEASE/.venv/bin/python tests/compatibility/write_fixtures.py tests/compatibility/releases/42836a8/stored

It starts Ray, and takes some minutes. Runs record absolute paths, so it works in /srv/raygnn-example, which it must
be able to create, and which it deletes. Never write a release's folder again or edit it: add one for a later release.

Each example's folder holds:

    *.csv, tables.yaml    the input, and the job on it
    store, store.yaml     what `raygnn partition` wrote, and the same job on that
    finished              a run of the job
    interrupted           one that SIGTERM stopped in the middle of an epoch
    scores, new-scores    `raygnn predict` on the run's own graph, and with `--graph tables.yaml`
    expected.json         what the release gave when it resumed, continued and warm-started from copies of these
"""

import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import yaml

PLACE = Path("/srv/raygnn-example")
RAYGNN = [sys.executable, "-m", "raygnn"]


def write_csv(file, header, rows):
    file.write_text("".join(",".join(map(str, row)) + "\n" for row in [header.split(), *rows]))


def pages(folder):
    """Classes of one node type, with text ids, a scaled number that is sometimes missing, a category and a date."""
    rng, count = random.Random(1), 90
    rows = [
        (
            f"p{page}",
            ("blog", "news", "shop")[page % 3] if page < 84 else "",
            round(rng.gauss(40 + 10 * (page % 3), 8), 1) if page % 11 else "",
            rng.choice(["de", "fr", "it"]),
            f"2024-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}",
        )
        for page in range(count)
    ]
    write_csv(folder / "pages.csv", "id kind words country created", rows)
    links = [(page, (page + rng.choice([1, 3, 6, 9, 12, 15])) % count) for page in range(count) for _ in range(3)]
    write_csv(folder / "links.csv", "source target", [(f"p{source}", f"p{target}") for source, target in links])
    nodes = {"path": "pages.csv", "label": "kind", "features": ["words", "country", "created"]}
    return {
        "name": "pages",
        "graph": {
            "nodes": nodes | {"scale": "standard", "missing": "mean"},
            "edges": "links.csv",
            "undirected": True,
            "partitions": 2,
        },
        "model": {"name": "sage", "hidden": 8, "layers": 2, "dropout": 0.2},
        "training": {"epochs": 3, "batch_size": 4, "num_neighbors": [3, 2], "shards": 2, "lr": 0.01},
        "checkpoints": {"keep": 1},
    }


def shop(folder):
    """Links between two node types. Users have only learned embeddings, and items have features too."""
    rng = random.Random(2)
    items = [(100 + item, round(rng.uniform(1, 50), 2), ("books", "games", "tools")[item % 3]) for item in range(24)]
    write_csv(folder / "items.csv", "id price aisle", items)
    orders = [(f"u{user}", 100 + user % 3 + 3 * item) for user in range(30) for item in rng.sample(range(8), 4)]
    write_csv(folder / "orders.csv", "source target", orders)
    item = {"path": "items.csv", "features": [{"column": "price", "scale": "log"}, "aisle"]}
    return {
        "name": "shop",
        "graph": {
            "node_types": {"user": {}, "item": item},
            "edge_types": {"buys": {"path": "orders.csv", "source_type": "user", "target_type": "item"}},
            "undirected": True,
            "split": {"train": 0.7, "val": 0.15, "test": 0.15},
            "partitions": 2,
        },
        "task": {"name": "link_prediction", "negatives": 3, "decoder": "distmult", "k": [5]},
        "model": {"name": "sage", "hidden": 12, "layers": 2, "dropout": 0.1, "embeddings": {"user": 4, "item": 2}},
        "training": {
            "epochs": 4,
            "batch_size": 8,
            "num_neighbors": [3, 2],
            "shards": 2,
            "lr": 0.02,
            "embedding_lr": 0.05,
        },
        "checkpoints": {"keep": 1},
    }


def raygnn(*arguments):
    subprocess.run([*RAYGNN, *map(str, arguments)], check=True)


def events(run, name):
    file = run / "events.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []  # The last may be half written.
    return [event for event in map(json.loads, lines) if event["event"] == name]


def interrupt(job, run):
    """Stop a run within its second epoch. The steps that are queued still finish, so it can take several tries."""
    for _ in range(5):
        with subprocess.Popen([*RAYGNN, "run", job, f"output={run}"]) as process:
            while process.poll() is None and not any(step["epoch"] == 2 for step in events(run, "step")):
                time.sleep(0.002)
            process.terminate()
        per_epoch = sum(step["epoch"] == 1 for step in events(run, "step"))
        if process.returncode == 75 and events(run, "checkpoint")[-1]["step"] % per_epoch:
            return
        shutil.rmtree(run)
    raise SystemExit("No run stopped in the middle of an epoch")


def outcome(job, run, *overrides, copy_of=None):
    """Run the job, and return the steps that this added and the result."""
    if copy_of:
        shutil.copytree(copy_of, run)
    before = len(events(run, "step"))
    raygnn("run", job, f"output={run}", *overrides)
    result = json.loads((run / "result.json").read_text())
    return {
        "step_losses": {step["step"]: step["loss"] for step in events(run, "step")[before:]},
        "epoch_losses": [epoch["loss"] for epoch in result["epochs"]],
        "best_epoch": result["best_epoch"],
        "metrics": result["metrics"],
    }


def write_example(example, job, *new_scores):
    folder, scratch = PLACE / "stored" / example.__name__, PLACE / "scratch" / example.__name__
    folder.mkdir(parents=True)
    os.chdir(folder)
    spec = example(folder)
    Path("tables.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    Path("store.yaml").write_text(yaml.safe_dump(spec | {"graph": {"store": "store"}}, sort_keys=False))
    raygnn("partition", "tables.yaml", "--output", "store")
    raygnn("run", job, "output=finished")
    interrupt(job, folder / "interrupted")
    raygnn("predict", "finished", "--output", "scores", "--embeddings")
    raygnn("predict", "finished", "--output", "new-scores", "--graph", "tables.yaml", *new_scores)
    expected = {
        "resumed": outcome(job, scratch / "resumed", copy_of="interrupted"),
        "continued": outcome(job, scratch / "continued", "training.epochs=5", copy_of="finished"),
        "warm": outcome(job, scratch / "warm", "training.epochs=1", f"training.init_from={folder / 'finished'}"),
    }
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


@contextmanager
def writing(place, result, destination):
    """Work in `place`, which is deleted afterwards, and copy its folder `result` to `destination` with checksums."""
    if destination.exists():
        raise SystemExit(f"{destination} exists, and what a release wrote is never replaced")
    place.mkdir()
    try:
        os.environ |= {"XDG_CACHE_HOME": str(place / "cache"), "RAY_ADDRESS": "local"}
        yield place / result
        shutil.copytree(place / result, destination)
    finally:
        shutil.rmtree(place)
    files = sorted(file for file in destination.rglob("*") if file.is_file())
    sums = [f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.relative_to(destination)}\n" for file in files]
    (destination / "SHA256SUMS").write_text("".join(sums))


def main(destination):
    with writing(PLACE, "stored", destination):
        write_example(pages, "tables.yaml", "--seeds", "p3,p11,p40,p89")
        write_example(shop, "store.yaml", "--seeds", "u0,u7,u29", "--top-k", "3")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
