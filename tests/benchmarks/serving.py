"""`raygnn.Scorer` and `raygnn serve` on the Facebook pages, with fan-outs of 15 and 10.

Usage: python -m tests.benchmarks.serving [scorer] [load]
"""

import io
import json
import os
import time
from contextlib import redirect_stdout
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import raygnn
from tests.benchmarks.example_jobs import run_parts
from tests.support.examples import example_run
from tests.support.serving import send_load, served

FAN_OUTS, PAGES, REQUESTS = [15, 10], 22_470, 4000


@cache
def _run(folder):
    return example_run("facebook", folder / "run")


def _new_page(number):
    """Return a page with the features of an existing one, and links to five others."""
    random, features = np.random.default_rng(number), _features()[str(number)]
    edges = [[PAGES, int(other)] for other in random.choice(PAGES, 5, replace=False)]
    return {"nodes": [{"id": PAGES, "facebook_features.json": features}], "edges": edges}


@cache
def _features():
    return json.loads(Path(os.environ["FACEBOOK_DIR"], "facebook_features.json").read_text())


def _with_page(folder, new):
    """Return the overrides for a copy of the graph that has a new page."""
    given = Path(os.environ["FACEBOOK_DIR"])
    nodes, edges = (pd.read_csv(given / f"facebook_{name}.csv") for name in ("target", "edges"))
    pd.concat([nodes[["id"]], pd.DataFrame({"id": [PAGES]})]).to_csv(folder / "nodes.csv", index=False)
    pd.concat([edges, pd.DataFrame(new["edges"], columns=edges.columns)]).to_csv(folder / "edges.csv", index=False)
    (folder / "x.json").write_text(json.dumps(_features() | {str(PAGES): new["nodes"][0]["facebook_features.json"]}))
    nodes = {"path": str(folder / "nodes.csv"), "features": [{"path": str(folder / "x.json")}]}
    return {"nodes": nodes, "edges": {"path": str(folder / "edges.csv"), "source": "id_1", "target": "id_2"}}


def scorer(goals, folder):
    run, ids = _run(folder), np.random.default_rng(0).choice(PAGES, 200).tolist()
    capped, exact, store = raygnn.Scorer(run, num_neighbors=FAN_OUTS), raygnn.Scorer(run), run.result["graph"]["store"]

    @torch.no_grad()
    def by_hand(page):
        with redirect_stdout(io.StringIO()):
            data = raygnn.sample(store, seeds=[page], num_neighbors=FAN_OUTS)
        return run.model(data.x, data.edge_index)[0].softmax(0)

    ways = {
        "sample and model": by_hand,
        "scorer": lambda page: capped.score([page]),
        "scorer, a new node": lambda page: capped.score(**new_pages[page]),
        "scorer, all neighbours": lambda page: exact.score([page]),
        "scorer, 100 ids": lambda page: capped.score(range(page // 2, page // 2 + 100)),
    }
    new_pages, seconds = {page: _new_page(page) for page in ids}, {name: [] for name in ways}
    for first in range(0, len(ids), 20):  # In turns, so that a change in the machine's load reaches every way.
        for (name, way), page in product(ways.items(), ids[first : first + 20]):
            began = time.perf_counter()
            way(page)
            seconds[name].append(time.perf_counter() - began)
    ms = {name: 1000 * np.percentile(each[10:], [50, 99]) for name, each in seconds.items()}
    for name, (median, tail) in ms.items():
        print(f"       {name}: median {median:.2f} ms, 99th percentile {tail:.2f} ms")
    ratio = ms["sample and model"][0] / ms["scorer"][0]
    goals.check(ratio >= 10, f"the scorer is {ratio:.1f} times faster than raygnn.sample and run.model, goal 10")

    new = _new_page(7)
    for title, own, keys in (("all neighbours", exact, {}), ("fan-outs", capped, {"num_neighbors": FAN_OUTS})):
        with redirect_stdout(io.StringIO()):
            whole = raygnn.predict(
                run, graph=_with_page(folder, new), seeds=[PAGES], output=folder / title, training=keys
            )
        gap = np.abs(np.subtract(own.score(**new)[0]["scores"], whole.to_pandas()["scores"][0])).max()
        goals.check(gap < 1e-5, f"with {title}, a new node's scores differ from predict's by {gap:.1e}")


def load(goals, folder):
    run, ids = _run(folder), np.random.default_rng(0).choice(PAGES, 500).tolist()
    own = raygnn.Scorer(run, num_neighbors=FAN_OUTS)
    bodies = [_new_page(page) if at % 10 == 0 else {"ids": [page]} for at, page in enumerate(ids)]
    cases = [(body, own.score(**body)) for body in bodies]
    with served(run.path, "--replicas", "2", "--num-neighbors", ",".join(map(str, FAN_OUTS))) as server:
        time.sleep(20)  # The cluster's dashboard starts meanwhile.
        send_load(server, cases, 500, clients=8)
        for title, clients, kill_at in (("1 client", 1, None), ("8 clients", 8, None), ("8 clients, a kill", 8, 1000)):
            found = send_load(server, cases, REQUESTS, clients, kill_at)
            median, tail, worst = 1000 * np.percentile(found.seconds, [50, 99, 100])
            goals.check(
                found.wrong == found.lost == 0,
                f"{title}: {REQUESTS / found.took:.0f} requests a second, median {median:.1f} ms, 99th percentile "
                f"{tail:.1f} ms, longest {worst:.0f} ms. {found.wrong} wrong, {found.retried} retried, "
                f"{found.lost} lost",
            )


if __name__ == "__main__":
    run_parts({"scorer": scorer, "load": load})
