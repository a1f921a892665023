"""The example jobs on real graphs.

RAYGNN_TEST_SEEDS sets how many seeds the figures are means of. The docs' are of 3.
"""

import os
import shutil
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
import yaml

import raygnn

JOBS = Path(__file__).parents[2] / "jobs"
_GRAPHS = (
    "imdb",
    "chameleon",
    "movielens",
    "cora-text",
    "facebook",
    "college-messages",
    "gowalla",
    "fb15k-237",
    "formula1",
)


def _variables(real_graphs):
    return {f"{name.upper().replace('-', '_')}_DIR": str(real_graphs / name) for name in _GRAPHS}


def use_graphs(cache):
    """For a benchmark: tell the jobs where their graphs are, and give them a cache of their own."""
    if not os.environ.get("RAYGNN_TEST_DATA"):
        raise SystemExit("RAYGNN_TEST_DATA is not set. Set it to the folder that holds the real graphs")
    os.environ.update(_variables(Path(os.environ["RAYGNN_TEST_DATA"]).resolve()), XDG_CACHE_HOME=cache)


def example_run(job, output, **keys):
    return raygnn.train(JOBS / f"{job}.yaml", output=output, resources={"executor": "local", "device": "cpu"}, **keys)


def example_runs(executor, real_graphs, folder, monkeypatch):
    """Return the function that runs a job, by its name, once for each seed."""
    shutil.copytree(real_graphs / "planetoid", folder / "planetoid", copy_function=shutil.copyfile)
    (folder / "planetoid/Cora").chmod(0o755)
    monkeypatch.setenv("PLANETOID_ROOT", str(folder / "planetoid"))
    for name, value in _variables(real_graphs).items():
        monkeypatch.setenv(name, value)
    seeds, resources = range(int(os.environ.get("RAYGNN_TEST_SEEDS", 1))), {"executor": executor, "device": "cpu"}
    return lambda job, **keys: [
        raygnn.train(JOBS / f"{job}.yaml", output=folder / f"{job}-{seed}", seed=seed, resources=resources, **keys)
        for seed in seeds
    ]


def mean_of(runs, metric):
    values = [run.metrics["test"][metric] for run in runs]
    baseline = mean(run.baselines["test"][metric] for run in runs)
    print(runs[0].path.name, metric, np.round(values, 4), f"{mean(values):.4f}, baseline {baseline:.4f}")
    return mean(values)


def check_cora(runs):
    accuracy = mean_of(runs, "accuracy")
    assert accuracy >= 0.80
    return accuracy


def check_facebook(runs, real_graphs):
    mean_of(runs, "accuracy")
    table = runs[0].predictions.to_pandas().merge(pd.read_csv(real_graphs / "facebook/facebook_target.csv"), on="id")
    test = table[table["split"] == "test"]
    assert len(table) == 22_470
    assert (test["prediction"] == test["page_type"]).mean() == runs[0].metrics["test"]["accuracy"] >= 0.93


def check_formula1_future(run, folder, day="2011-06-01"):
    """Predict with the races after `day` changed, and return how far the later scores move. No earlier one may."""
    changed = shutil.copytree(os.environ["FORMULA1_DIR"], folder / "changed", copy_function=shutil.copyfile)
    changed.chmod(0o755)
    races = pd.read_csv(changed / "races.csv")
    for name in ("results", "qualifying", "driver_standings", "constructor_results", "constructor_standings"):
        table = pd.read_csv(changed / f"{name}.csv", dtype=str, keep_default_na=False)
        is_later = table["raceId"].astype(int).isin(races["raceId"][races["date"] > day])
        for column in {"points", "position", "positionOrder", "grid", "laps", "statusId"} & {*table}:
            table.loc[is_later, column] = table[column][is_later].to_numpy()[::-1]
        table[~(is_later & (table.index % 7 == 0))].to_csv(changed / f"{name}.csv", index=False)
    job = yaml.safe_load((JOBS / "formula1.yaml").read_text()) | {"graph": {"database": str(changed)}}
    before, after = (
        each.to_pandas().set_index(["time", "id"])["score"].sort_index()
        for each in (run.predictions, raygnn.predict(run, graph=job, output=folder / "changed-scores"))
    )
    np.testing.assert_allclose(after[:day], before[:day], atol=1e-6)
    return (after - before).abs().max()
