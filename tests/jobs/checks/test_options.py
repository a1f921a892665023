"""What a run records of the faster settings that it could use."""

import pytest

import raygnn
from tests.support.clusters import events
from tests.support.scored import random_job


@pytest.mark.parametrize(
    ("keys", "overrides", "allowed"),
    [
        ({}, {}, {"labor", "stored_sum", "half_features"}),
        ({"sampler": "weighted", "feature_dtype": "fp16"}, {"training.sampling": "auto"}, set()),
        ({"task": "link_prediction", "sampler": "recent"}, {"training.sampling": "uniform"}, {"half_features"}),
        ({}, {"training.mode": "full_graph"}, {"half_features"}),
    ],
)
def test_a_run_records_the_faster_settings_that_it_allows(tmp_path, keys, overrides, allowed):
    job, _ = random_job(tmp_path, **keys)
    run = raygnn.train(job, overrides=overrides | {"task.predict": []})
    (options,) = events(run.path, "options")
    assert {key for key, value in options.items() if value is True} == allowed
    assert options["edges"] == run.result["graph"]["edges"] == round(options["degree"] * run.result["graph"]["nodes"])
