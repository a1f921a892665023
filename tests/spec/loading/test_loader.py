"""Loading a job: defaults, overrides, environment variables, and the messages for mistakes."""

import re
from pathlib import Path

import pytest

from raygnn import InputError
from raygnn.jobs.job import read_job
from raygnn.spec.loading.loader import load_spec, parse_overrides
from raygnn.spec.units import GB, parse_budget, parse_size

ROOT = Path(__file__).parents[3]
GRAPH = "graph:\n  synthetic: {}\n"


def load(tmp_path, text, *overrides):
    (tmp_path / "job.yaml").write_text(text)
    return load_spec(tmp_path / "job.yaml", parse_overrides(overrides))


def test_only_the_graph_is_required(tmp_path):
    spec = load(tmp_path, GRAPH)
    assert (spec.name, spec.model.name, spec.num_neighbors) == ("job", "sage", [15, 10])
    assert load_spec(spec.to_dict()).to_dict() == load_spec(spec).to_dict() == spec.to_dict()


def test_layers_and_fan_outs_follow_each_other(tmp_path):
    assert load(tmp_path, GRAPH, "model.layers=4").num_neighbors == [15, 10, 5, 5]
    assert load(tmp_path, GRAPH, "training.num_neighbors=[-1]").num_layers == 1


def test_overrides_reach_into_lists_and_short_forms(tmp_path):
    text = GRAPH + "model: gat\nresources: {trainers: 2}\ntraining: {num_neighbors: [4, 4]}"
    spec = load(
        tmp_path, text, "model.heads=4", "resources.trainers.max=5", "training.num_neighbors.1=9", "training.lr=1e-4"
    )
    assert (spec.model.name, spec.model.heads, spec.num_neighbors, spec.training.lr) == ("gat", 4, [4, 9], 1e-4)
    assert (spec.resources.trainers.min, spec.resources.trainers.max) == (2, 5)


def test_keywords_are_merged_into_the_job_and_leave_it_unchanged():
    job = {"graph": {"synthetic": {}}, "training": {"epochs": 7, "lr": 0.5}}
    spec = read_job(job, {"training.lr": 0.1}, {"training": {"batch_size": 3, "lr": 0.2}, "seed": 4}).spec
    assert (spec.training.epochs, spec.training.batch_size, spec.training.lr, spec.seed) == (7, 3, 0.1, 4)
    assert job["training"] == {"epochs": 7, "lr": 0.5}


def test_inputs_are_relative_to_the_file_and_values_come_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("DAY", "monday: {x}")
    monkeypatch.chdir("/")
    spec = load(tmp_path, "name: $${DAY}\nseed: ${NO_SUCH_NAME:-3}\ngraph:\n  arrays: ${DAY}/g\noutput: out")
    assert (spec.name, spec.seed, spec.graph.arrays, spec.output) == (
        "${DAY}",
        3,
        tmp_path / "monday: {x}/g",
        Path("/out"),
    )


@pytest.mark.parametrize(
    ("given", "expected"), [("s3://b/a run/", "s3://b/a run"), ("gs://b", "gs://b"), ("/a", Path("/a"))]
)
def test_stores_and_outputs_may_be_uris(given, expected):
    spec = load_spec({"graph": {"store": given, "cache_dir": given}, "output": given})
    for each in (spec, load_spec(spec), load_spec(spec.to_dict())):
        assert each.output == each.graph.store == each.graph.cache_dir == expected


def test_sizes():
    assert parse_size("10240MB") == parse_size("10GB") == parse_size("10 GiB") == parse_size(10 * GB) == 10 * GB
    assert (parse_size("1.5g"), parse_size(0), parse_budget("25%", 8 * GB)) == (1.5 * GB, 0, 2 * GB)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GRAPH + "training:\n  lr: 1\n  epoch: 3", "line 5: training.epoch: unknown key. Did you mean 'epochs'?"),
        ("grahp: {}", "line 1: grahp: unknown key. Did you mean 'graph'?"),
        ("name: x", "graph: is missing"),
        ("graph: {}", "say where the graph is"),
        (GRAPH + "  arrays: a", "the graph already comes from arrays"),
        (GRAPH + "model: {name: sagee}", "line 3: model.name: 'sagee' is not known. Did you mean 'sage'?"),
        (
            GRAPH + "model: {layers: 3}\ntraining:\n  num_neighbors: [5]",
            "line 5: training.num_neighbors: [5] has 1 fan-out",
        ),
        (GRAPH + "model: {import: a.b}", "module:Name"),
        (GRAPH + "model: {import: 'a:b', hidden: 3}", "model.hidden: is for built-in models"),
        (GRAPH + "model: {name: gat, heads: 3}", "must divide hidden"),
        (GRAPH + "training: {epochs: ten}", "training.epochs: should be a valid integer, not 'ten'"),
        (GRAPH + "training: {epochs: yes}", "expected a number, not true"),
        (GRAPH + "training: {lr: .nan}", "training.lr"),
        (GRAPH + "training: {shards: 1}\nresources: {trainers: 2}", "2 trainers cannot share 1 shard"),
        (GRAPH + "resources: {trainers: {min: 3, max: 2}}", "min: is more than max"),
        (GRAPH + "resources: {memory_per_node: 8}", "Add a unit, as in 8GB"),
        (GRAPH + "resources: {memory_per_node: 120%}", "at most 100%"),
        (GRAPH + "resources: {feature_cache: lots}", "is not a size"),
        (GRAPH + "  split: {train: 0.8, test: 0.3}", "add up to 1.1"),
        (GRAPH + "output: ftp://host/run", "line 3: output: ftp://host/run is not a place that raygnn can use"),
        (GRAPH + "output: s3://", "Write s3://BUCKET/PREFIX"),
        (GRAPH + "output: gs://bucket/a//b", "Write gs://BUCKET/PREFIX"),
        (GRAPH + "output: s3:/bucket/run", "has lost a slash"),
        (GRAPH + "output: s3://key:secret@bucket/run", "may not hold credentials"),
        ("graph: {arrays: 's3://bucket/arrays'}", "graph.arrays: s3://bucket/arrays is a URI"),
        (GRAPH + "output: ${NO_SUCH_NAME}", "line 3: output: the environment variable NO_SUCH_NAME is not set"),
        (GRAPH + "seed: 1\nseed: 2", "line 4: seed is also set on line 3"),
        (GRAPH + "version: 2\nnovelty: 1", "Upgrade raygnn"),
        (GRAPH + "model: [a\nseed: 1", "not valid YAML"),
        (GRAPH + "  split: {val_from: 01/02/2024}", "may be 2024-02-01 or 2024-01-02. Write it with the year first"),
        (GRAPH + "  split: {val_from: 30/02/2024}", "expected a number or a date"),
        ("- a", "a job file is a YAML mapping"),
        ("a: &a [*a]", "levels of nesting"),
    ],
)
def test_a_mistake_names_its_location_and_remedy(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        load(tmp_path, text)
    assert str(caught.value).startswith(str(tmp_path / "job.yaml"))


@pytest.mark.parametrize(
    ("override", "message"),
    [("training.epoch=3", r"training.epoch \(overridden\): unknown key"), ("epochs", "Write KEY=VALUE")],
)
def test_a_bad_override_is_refused(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, GRAPH, override)


def test_all_unknown_keys_are_reported_at_once_with_what_was_meant(tmp_path):
    lines = {
        "epochs: 3": "'training.epochs'",
        "training:": None,
        "  learning_rate: 0.1": "'lr'",
        "  fanout: [5, 5]": "'num_neighbors'",
        "  hidden_channels: 8": "'model.hidden'",
        "  seed: 1": "'seed'",
        "model:": None,
        "  num_layers: 2": "'layers'",
        "  in_channels: 2": "takes it from the data",
        "  1: 2": "Choose from",
        "graph:": None,
        "  edge_types: {a: {path: a.csv, src: u}}": "'source'",
        "  nodes:": None,
        "    features:": None,
        "      colum: a": "'column'",
    }
    with pytest.raises(InputError) as caught:
        load(tmp_path, "\n".join(lines))
    wanted = [(line, hint) for line, hint in enumerate(lines.values(), 1) if hint]
    for (line, hint), message in zip(wanted, str(caught.value).splitlines(), strict=True):
        assert f"line {line}: " in message and hint in message


@pytest.mark.parametrize("day", ["13/01/2024", "01/13/2024", "2024/01/13", "'Jan 13, 2024'", "13 Jan 2024 01:00 +01"])
def test_a_split_may_begin_on_a_date_in_any_form(tmp_path, day):
    assert load(tmp_path, GRAPH + f"  split: {{test_from: {day}}}").graph.split.starts == [1_705_104_000] * 2


@pytest.mark.parametrize("job", sorted((ROOT / "jobs").glob("*.yaml")), ids=lambda job: job.name)
def test_the_example_jobs_load(job, monkeypatch):
    for name in (
        "FACEBOOK",
        "IMDB",
        "CHAMELEON",
        "MOVIELENS",
        "COLLEGE_MESSAGES",
        "CORA_TEXT",
        "GOWALLA",
        "FB15K_237",
        "FORMULA1",
    ):
        monkeypatch.setenv(f"{name}_DIR", "/data")
    assert load_spec(job).name == job.stem
