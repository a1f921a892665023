"""Whole searches on the local executor, which drives Ray Tune's searchers and schedulers without a cluster."""

import json
import sys
from pathlib import Path

import pytest
import torch
import yaml
from ray import tune
from ray.tune.schedulers import ASHAScheduler, HyperBandScheduler, PopulationBasedTraining
from ray.tune.search import Searcher
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE
from typer.testing import CliRunner

import raygnn
from raygnn.api.reporting import list_runs
from raygnn.cli import app
from raygnn.storage.folders import LocalFolder
from tests.support.clusters import events
from tests.support.graphs import untidy_graph
from tests.support.places import bucket, s3_server  # noqa: F401

slow = pytest.mark.slow
RATES = {"training.lr": tune.grid_search([0.03, 1e-6, 1e30])}


@pytest.fixture
def job(job):
    return job | {
        "graph": {"synthetic": {"nodes": 150, "degree": 4, "features": 8, "classes": 3, "signal": 1}},
        "training": {"epochs": 4, "batch_size": 45, "num_neighbors": [3, 2]},
        "resources": {"executor": "local", "device": "cpu"},
    }


def by_number(search, field):
    return [trial[field] for trial in sorted(search.trials, key=lambda trial: trial["number"])]


def assert_same_run(run, other):
    assert run.metrics == other.metrics
    assert [epoch["loss"] for epoch in run.result["epochs"]] == [epoch["loss"] for epoch in other.result["epochs"]]
    torch.testing.assert_close(run.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)
    assert run.predictions.to_arrow().equals(other.predictions.to_arrow())


def test_a_search_stops_poor_trials_outlives_failed_ones_and_ends_with_the_best_run(job, tmp_path, capsys):
    search = raygnn.tune(job, RATES)
    assert search.best_params == {"training.lr": 0.03}
    assert by_number(search, "status") == ["finished", "stopped", "failed"]
    assert by_number(search, "epochs")[:2] == [4, 1]
    assert "The loss is" in by_number(search, "error")[2]
    assert list(search.to_pandas()["training.lr"]) == [0.03, 1e-6, 1e30]
    printed = capsys.readouterr().out
    assert all(line in printed for line in repr(search).splitlines())
    assert "test accuracy" not in printed.partition("Best epoch")[0] and printed.count("Best epoch") == 1
    poor = raygnn.load_run(by_number(search, "path")[1])
    assert (poor.result["status"], poor.result["metrics"], events(poor.path, "predicting")) == ("trained", {}, [])
    assert_same_run(search.best_run, raygnn.train(job, overrides=search.best_params, output=tmp_path / "alone"))

    assert raygnn.tune(job, RATES).trials == search.trials
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(raygnn.InputError, match="another search, which differs in the space"):
        raygnn.tune(job, {"training.lr": tune.grid_search([0.03, 1e-5])})
    with pytest.raises(raygnn.InputError, match=r"differs in model\.hidden \(was 8, now 4\)"):
        raygnn.tune(job, RATES, model={"hidden": 4})
    with pytest.raises(raygnn.InputError, match=r"differs in tune\.scheduler\.args"):
        raygnn.tune(job, RATES, scheduler={"name": "asha", "args": {"grace_period": 4}})
    listed = list_runs(str(search.path))
    assert "training.lr=0.03" in listed and "graph." not in listed
    with pytest.raises(raygnn.InputError, match="is not a run folder"):
        raygnn.train(job)
    with pytest.raises(raygnn.InputError, match=f"Its runs are in {search.path}/trials"):
        raygnn.report(search)
    with pytest.raises(raygnn.InputError, match="is not a search's folder"):
        raygnn.tune(job, RATES, output=tmp_path / "alone")
    lock = LocalFolder(search.path).try_lock(print)
    with pytest.raises(raygnn.InputError, match="is writing to"):
        raygnn.tune(job, RATES)
    lock.release()

    (notes := poor.path / "notes.txt").write_text("mine")
    raygnn.tune(job, {"seed": tune.choice([5])}, overwrite=True, training={"epochs": 1})
    assert sorted(path.name for path in (search.path / "trials").iterdir()) == ["001", "002"]
    assert list(poor.path.iterdir()) == [notes]
    record = json.loads((search.path / "search.json").read_text())
    (search.path / "search.json").write_text(json.dumps(record | {"version": 2}))
    with pytest.raises(raygnn.InputError, match="Upgrade raygnn"):
        raygnn.tune(job, RATES)
    record["trials"].append(record["trials"][0] | {"number": 2, "params": {}})
    (search.path / "search.json").write_text(json.dumps(record))
    with pytest.raises(raygnn.InputError, match="is damaged"):
        raygnn.tune(job, RATES)


class Shrinking(Searcher):
    """Suggests a tenth of the rate each time, and notes what it is told."""

    def __init__(self):
        super().__init__()
        self.rate, self.told = 0.5, []

    def set_search_properties(self, metric, mode, config, **spec):
        self._metric, self._mode = metric, mode
        return True

    def suggest(self, trial_id):
        self.rate /= 10
        return {"training.lr": self.rate, "model.dropout": 0.1}

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.told.append(result and result[self.metric])


@slow
@pytest.mark.parametrize("make_searcher", [lambda: None, Shrinking], ids=["random", "adaptive"])
def test_an_interrupted_search_equals_an_uninterrupted_one(job, tmp_path, make_searcher):
    space, seen = {"training.lr": tune.grid_search([0.05, 0.03, 0.02, 1e-5]), "model.dropout": tune.uniform(0, 0.5)}, []
    whole = raygnn.tune(job, space, trials=4, searcher=(first := make_searcher()), output=tmp_path / "whole")
    assert "stopped" in by_number(whole, "status")[2:]  # So the scheduler must remember the first two.

    def interrupt(event):
        seen.append(event)
        if event["event"] == "step" and [each.get("step") for each in seen].count(1) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match="resumes the search"):
        raygnn.tune(job, space, trials=3, searcher=make_searcher(), callbacks=[interrupt])
    before = [(Path(job["output"]) / f"trials/00{number}/events.jsonl").read_text() for number in (1, 2)]
    resumed = raygnn.tune(job, space, trials=4, searcher=(second := make_searcher()))
    assert repr(resumed) == repr(whole)
    assert first is None or second.told == first.told
    assert_same_run(resumed.best_run, whole.best_run)
    for path, text in zip(by_number(resumed, "path"), before, strict=False):
        assert len(events(path, "step")) == text.count('"event": "step"')
    assert events(by_number(resumed, "path")[2], "resumed")[0]["step"] == 1


@slow
def test_a_trial_that_wins_after_it_was_stopped_is_trained_to_the_end(job, tmp_path):
    data = Data(**{name: torch.as_tensor(array) for name, array in untidy_graph().items()})
    keys = {"model": GraphSAGE(6, 8, 2, 3, dropout=0.3), "training": job["training"], "resources": job["resources"]}
    space = {"training": {"lr": tune.grid_search([0.01, 0.02]), "weight_decay": 0.001}}
    search = raygnn.tune(data, space, scheduler=ASHAScheduler(max_t=2), output=job["output"], **keys)
    assert sorted(by_number(search, "epochs")) in ([1, 4], [2, 4])
    assert_same_run(search.best_run, raygnn.train(data, overrides=search.best_params, output=tmp_path / "one", **keys))


@pytest.mark.parametrize("kind", ["epoch", pytest.param("step", marks=slow)])
def test_a_trial_that_wins_after_the_users_callback_stopped_it_stays_stopped(job, tmp_path, kind):
    def scheduler(event):  # Its name does not make it the search's.
        return event["event"] == kind and event[kind] == 3

    search = raygnn.tune(job, {"training.lr": tune.choice([0.03])}, callbacks=[scheduler])
    alone = raygnn.train(job, overrides=search.best_params, callbacks=[scheduler], output=tmp_path / "alone")
    assert alone.result["stopped"] and search.best_run.result["stopped"] == alone.result["stopped"]
    assert_same_run(search.best_run, alone)
    more = raygnn.tune(job, {"training.lr": tune.choice([0.03])}, trials=2, callbacks=[scheduler])
    assert_same_run(more.best_run, alone)


@slow
def test_models_with_and_without_relations_share_a_store_in_a_bucket(job, tmp_path, bucket):  # noqa: F811
    data = Data(**{name: torch.as_tensor(array) for name, array in untidy_graph().items()})
    space = {"model.name": tune.grid_search(["sage", "gin"])}
    keys = {"training": {"epochs": 1}, "resources": job["resources"], "graph": {"cache_dir": tmp_path / "stores"}}
    search = raygnn.tune(data, space, output=(bucket / "search").location, **keys)
    assert len(list((tmp_path / "stores").iterdir())) == 1
    assert search.best_run.path.startswith("s3://") and search.best_run.metrics["test"]
    data.edge_type = torch.arange(data.num_edges) % 2
    with pytest.raises(raygnn.InputError, match="only some of its models use the graph's edge_type"):
        raygnn.tune(data, space, output=job["output"], **keys)


def test_if_every_trial_fails_the_cause_is_given(job):
    with pytest.raises(raygnn.RunError, match=r"Every trial failed\. Trial 1 \(training\.lr=1e\+30\): The loss is"):
        raygnn.tune(job, {"training.lr": tune.choice([1e30])})
    with pytest.raises(raygnn.RunError, match=r"Every trial failed\..*stopped it in its first epoch"):
        raygnn.tune(job, {"training.lr": tune.choice([0.1])}, callbacks=[lambda event: True])


class WithToken(GraphSAGE):
    def __init__(self, token, width=8):
        assert (token, width) == ("SECRET-value", 4)
        super().__init__(8, width, 2, 3)


def test_a_drawn_section_keeps_its_secrets_and_the_keys_drawn_within_it(job, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HUB_TOKEN", "SECRET-value")
    model = {"import": f"{__name__}:WithToken", "args": {"token": "${HUB_TOKEN}"}}
    job["tune"] = {"space": {"model.args.width": {"choice": [4]}, "model": {"choice": [model]}}}
    job["training"]["epochs"] = 1
    search, run = raygnn.tune(job), raygnn.train(job, output=tmp_path / "as written")
    assert search.best_params["model"] == model and "SECRET" not in capsys.readouterr().out
    files = [file for folder in (search.path, run.path) for file in folder.rglob("*.*") if file.suffix != ".py"]
    assert not [file for file in files if file.is_file() and b"SECRET" in file.read_bytes()]


@slow
def test_the_command_reads_the_space_from_the_file_and_run_leaves_it(job, tmp_path):
    space = {"training.lr": {"loguniform": ["1e-3", 0.1]}, "model": {"hidden": {"grid_search": [4, 8]}}}
    (file := tmp_path / "job.yaml").write_text(yaml.safe_dump(job | {"tune": {"space": space}}))
    done = CliRunner().invoke(app, ["tune", str(file), "training.epochs=1"])
    assert done.exit_code == 0, done.output
    trials = json.loads((Path(job["output"]) / "search.json").read_text())["trials"]
    assert [trial["params"]["model.hidden"] for trial in trials] == [4, 8]
    done = CliRunner().invoke(app, ["run", str(file), "training.epochs=1", f"output={tmp_path / 'one'}"])
    assert done.exit_code == 0 and "raygnn tune runs the search" in done.output


TWO = tune.choice([1, 2])
PBT = PopulationBasedTraining(hyperparam_mutations={"training.lr": [0.1]})


@pytest.mark.parametrize(
    ("space", "keys", "message"),
    [
        (None, {}, "tune.space is missing"),
        ({"training.lr": 0.1}, {}, "nothing to vary"),
        ({"training.learning_rate": TWO}, {}, r"training\.learning_rate: unknown key.*lr"),
        ({"model.dropout": tune.uniform(0, 1.01)}, {}, r"model\.dropout cannot be 1\.01"),
        ({"model.dropout": tune.quniform(0, 1, 0.001)}, {}, r"model\.dropout cannot be 1\."),
        ({"model.name": tune.choice(["sage", "gcnn"])}, {}, "cannot be gcnn.*Did you mean 'gcn'"),
        ({"model.layers": tune.randint(2, 4)}, {}, "cannot be 3.*Give one per layer"),
        ({"model.hidden": tune.choice([])}, {}, "no values"),
        ({"model.args.act": tune.choice([torch.relu])}, {}, "a job file could not hold"),
        ({"graph.split.seed": TWO}, {}, "one graph and one split"),
        ({"task": tune.choice([{"metric": "loss"}])}, {}, r"task\.metric cannot vary"),
        ({"seed": TWO}, {"task": "link_prediction"}, "validation's negatives"),
        ({"seed": TWO}, {"overrides": {"seed": 3}}, "also given as an override"),
        ({"seed": TWO}, {"trials": 0}, r"tune\.trials"),
        ({"seed": tune.grid_search(range(10_001))}, {}, "10,001 points"),
        ({"seed": TWO}, {"scheduler": PBT}, "changes a trial's settings"),
        ({"seed": TWO}, {"scheduler": HyperBandScheduler()}, "pauses trials"),
        ({"seed": TWO}, {"scheduler": "pbt"}, "Choose from: asha"),
        ({"seed": TWO}, {"scheduler": ASHAScheduler(metric="loss", mode="min")}, "has a metric or a mode"),
        ({"seed": TWO}, {"scheduler": {"name": "asha", "args": {"time_attr": "epochs"}}}, "Choose from: training_it"),
        (
            {"seed": TWO},
            {"tune": {"scheduler": "median"}, "overrides": {"tune.scheduler.args.grace_period": "x"}},
            "grace_period: is 'x'. Give a number",
        ),
        ({"seed": tune.grid_search(5)}, {}, "takes a list of values"),
        (None, {"tune": {"space": {"training.lr": {"quniform": [0, 1, 0]}}}}, r"takes \[lower, upper, step\]"),
        ({"seed": TWO}, {"searcher": "optunna"}, "Did you mean 'optuna'"),
        ({"training.sampling": tune.choice(["uniform", "recent"])}, {}, "cannot be recent.*needs edges with a time"),
        ({"seed": TWO}, {"graph": {"split": {"test": 0.2}}}, "validation split, and there is none"),
        ({"task.class_weights": tune.choice([None, "balanced"])}, {"task": {"metric": "loss"}}, "changes the loss"),
        (None, {"tune": {"space": {"training.lr": {"logunifrom": [1, 2]}}}}, "Did you mean 'loguniform'"),
        (None, {"tune": {"space": {"training.lr": {"loguniform": [0, 2]}}}}, r"takes \[lower, upper\]"),
        (None, {"tune": {"space": {"seed": {"choice": [{"eval": "1"}]}}}}, "not a plain value"),
    ],
)
def test_mistakes_are_refused_before_any_trial(job, space, keys, message):
    with pytest.raises(raygnn.InputError, match=message):
        raygnn.tune(job, space, **keys)
    assert not Path(job["output"]).exists()


def test_a_searcher_that_fails_on_a_list_of_distributions_is_explained(job):
    class Flat(Searcher):
        def set_search_properties(self, metric, mode, config):
            raise TypeError("sequence item 1: expected str instance, int found")  # as OptunaSearch does

    with pytest.raises(raygnn.InputError, match=r"training\.num_neighbors has a distribution within a list"):
        raygnn.tune(job, {"training.num_neighbors": [tune.randint(2, 5), 3]}, searcher=Flat())


def test_without_ray_tune_the_extra_is_named(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "raygnn.jobs.tuning.search", None)
    with pytest.raises(raygnn.InputError, match=r"raygnn\[tune\]"):
        raygnn.tune(job, RATES)
