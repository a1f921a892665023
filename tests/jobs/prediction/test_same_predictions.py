"""`predict` on a run's own input gives the run's predictions, however it is asked."""

import itertools
import json

import numpy as np
import pytest

import raygnn
from tests.support.scored import LOCAL, random_job

TASKS = "node_classification", "node_regression", "edge_classification", "edge_regression", "link_prediction"
MODELS = "sage", "gcn", "gat", "gatv2", "gin", "rgcn", "mean", "sum", "degrees", "two hops"
SAMPLERS = "uniform", "weighted", "recent"
QUICK = [("node_classification", "degrees", "uniform"), ("link_prediction", "sage", "weighted")]


def combinations():
    for seed, each in enumerate(itertools.product(TASKS, MODELS, SAMPLERS)):
        yield pytest.param(*each, seed, marks=[] if each in QUICK else [pytest.mark.slow], id="-".join(each))


def assert_same_rows(found, expected):
    """`found` may have fewer rows."""
    keys = [name for name in ("id", "source", "target") if name in expected]
    column = next(name for name in ("scores", "score", "prediction") if name in expected)
    wanted = expected.set_index(keys).loc[found.set_index(keys).index, column]
    np.testing.assert_allclose(np.stack(found[column]), np.stack(wanted), atol=2e-5)


@pytest.mark.parametrize(("task", "model", "sampler", "seed"), list(combinations()))
def test_predicting_on_the_runs_own_input_gives_its_predictions(tmp_path, task, model, sampler, seed):
    job, bare = random_job(tmp_path, task, model, sampler, seed, undirected=bool(seed % 2))
    run = raygnn.train(job)
    expected = run.predictions.to_pandas()

    some = raygnn.predict(run, output=tmp_path / "some", seeds=["n7", "n3"]).to_pandas()
    assert 0 < len(some) < len(expected)
    assert_same_rows(some, expected)

    keys = {"training": {"batch_size": 150, "shards": 2}, "resources": LOCAL}
    anew = raygnn.predict(run, output=tmp_path / "anew", graph=bare | {"partitions": 2}, **keys).to_pandas()
    assert len(anew) == len(expected)
    assert_same_rows(anew, expected)
    for name in ("some", "anew"):
        assert json.loads((tmp_path / name / "_SUCCESS").read_text())["inference"] == run.result["inference"]
