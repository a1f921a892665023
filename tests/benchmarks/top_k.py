"""The top 20 places for all of Gowalla's users through `raygnn.predict`, against a plain product and `topk`.

Usage: python -m tests.benchmarks.top_k [ROUNDS]

The model has no layers, is 64 wide, and is trained for one epoch. Both sides run in this process on one thread, and are
timed in CPU seconds. raygnn's time is the whole call with the local executor: opening the run, planning, loading the
embeddings, leaving out known links, ranking, and writing Parquet under the users' ids. It has no imports, no start of
Ray and no compiling. The peer's time is only the products and `topk`, on embeddings in memory, at its best block size.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import torch

import raygnn
from tests.benchmarks.harness import Goals

GOAL, K, BLOCKS = 1.5, 20, (128, 1024)
RESOURCES = {"executor": "local", "trainers": 1, "device": "cpu", "cpus_per_trainer": 1}


def train(visits, folder):
    edges = {
        "path": visits[["user", "item"]],
        "source": "user",
        "target": "item",
        "source_type": "user",
        "target_type": "place",
    }
    return raygnn.train(
        graph={"edge_types": {"visits": edges}, "split": {"val": 0.001, "test": 0.001}},
        task={"name": "link_prediction", "negatives": {"shared": 64}, "loss": "softmax", "predict": "embeddings"},
        model={"layers": 0, "embeddings": 64, "hidden": 64},
        training={"epochs": 1, "batch_size": 8192, "lr": 0.02},
        resources=RESOURCES,
        output=folder / "run",
    )


def timed(function, *args, **keys):
    began = time.process_time()
    result = function(*args, **keys)
    return time.process_time() - began, result


def plain(users, places, block):
    return torch.cat([(part @ places.t()).topk(K).indices for part in users.split(block)])


def agreement(top, visits, users, places):
    """Return the share of some users' recommendations that a plain product finds too, among the unvisited places."""
    some = users.iloc[::100]
    scores = pd.DataFrame(np.stack(some).astype(float) @ np.stack(places).T, some.index, places.index)
    found, visited = (
        table.groupby(user)[item] for table, user, item in ((top, "source", "target"), (visits, "user", "item"))
    )
    best = (scores.loc[user].drop(visited.get_group(user)).nlargest(K).index for user in some.index)
    return np.mean([each.isin(found.get_group(user)).mean() for user, each in zip(some.index, best, strict=True)])


def main(rounds="3"):
    goals, visits = Goals(), pd.read_parquet(Path(os.environ["RAYGNN_TEST_DATA"], "gowalla/visits.parquet"))
    visits, ours, theirs = visits[visits["split"] == "train"], [], {block: [] for block in BLOCKS}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        run = train(visits, Path(folder))
        users, places = (
            run.predictions.embeddings[each].to_pandas().set_index("id")["embedding"] for each in ("user", "place")
        )
        matrices = [torch.from_numpy(np.stack(each)) for each in (users, places)]
        torch.set_num_threads(1)
        for number in range(int(rounds)):
            seconds, top = timed(raygnn.predict, run, output=f"{folder}/{number}", top_k=K, resources=RESOURCES)
            ours.append(seconds)
            for block, times in theirs.items():
                times.append(timed(plain, *matrices, block)[0])
        share = agreement(table := top.to_pandas(), visits, users, places)
    peer = min(map(median, theirs.values()))
    goals.check(
        len(table) == K * len(users) and share > 0.999, f"{len(table):,} rows, and {share:.2%} of those checked agree"
    )
    goals.check(
        median(ours) <= GOAL * peer,
        f"top {K} of {len(places):,} places for {len(users):,} users: {median(ours):.1f} CPU s, against "
        f"{peer:.1f} s for a product and topk, a ratio of {median(ours) / peer:.2f}, goal {GOAL}",
    )
    goals.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
