import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from typer.testing import CliRunner

import raygnn
from raygnn.cli import app
from tests.support.graphs import StoreContents
from tests.support.tables import write

ROWS = "".join(
    f"u{at};{at % 7 or ''};{'se' if at % 3 else 'fi'};N{'x' * at};{'ab'[at % 2]};{at / 8};About the user {at}\n"
    for at in range(200)
)
FILES = {
    "data/users.csv": "User;age;land ${x};name;Class;spend;bio\n" + ROWS,
    "data/named.csv": "weight,dst,src\n1,u1,u2\n1,u2,u3\n",
    "data/bare.txt": "".join(f"u{at} u{(at + 1) % 200}\n" for at in range(200)),
}


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, FILES)
    return lambda line: CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.mark.parametrize(
    ("options", "kind", "features", "edges"),
    [
        ("--nodes data/users.csv --edges data/named.csv", "class", ["age", "land ${x}", "spend", "bio"], 4),
        (
            "--nodes data/users.csv --edges data/bare.txt --label spend",
            "number",
            ["age", "land ${x}", "Class", "bio"],
            400,
        ),
        ("--edges data/bare.txt", "link", [], 340),
    ],
)
def test_a_job_guessed_from_tables_builds_its_store(command, options, kind, features, edges):
    result = command(f"init jobs/mine.yaml {options}")
    assert result.exit_code == 0 and ("'name' is no feature" in result.stdout) == bool(features)
    manifest = StoreContents(raygnn.partition("jobs/mine.yaml", output="store").path).manifest
    assert [group.name for group in manifest.node_types[0].features.groups] == features
    assert (manifest.targets.kind, manifest.edges) == (kind, edges)


def test_the_starter_names_its_schema_and_replaces_nothing(command, tmp_path):
    command("init")
    text = (tmp_path / "job.yaml").read_text()
    assert (tmp_path / text.splitlines()[0].split("$schema=")[1]).read_text() == command("schema").stdout
    assert yaml.safe_load(text).keys() <= json.loads(command("schema").stdout)["properties"].keys()
    for line, message in {
        "init": "job.yaml is there already",
        "init b.yaml --nodes data/users.csv": "--edges is missing",
        "init b.yaml --edges ftp://data/a.csv": "--edges: ",
        "init b.yaml --edges data/nmed.csv": "Did you mean 'named.csv'?",
        "init b.yaml --edges data/named.csv --nodes data/users.csv --label spent": "Did you mean 'spend'?",
    }.items():
        assert (result := command(line)).exit_code == 2 and message in result.stderr
    assert (tmp_path / "job.yaml").read_text() == text and not (tmp_path / "b.yaml").exists()


PAIRS = "".join(f"{at},{(at + 1) % 200}\n" for at in range(200))
EDGES = "src,dst\n" + PAIRS


def rows(header, row):
    return header + "".join(row(at) + "\n" for at in range(200))


@pytest.mark.parametrize(
    ("nodes", "edges", "features"),
    [
        (None, "# Directed graph, of nodes\n# From\tTo\n" + PAIRS.replace(",", "\t"), []),
        (None, "% sym unweighted\n" + PAIRS.replace(",", " "), []),
        (rows(",x,label\n", lambda at: f"{at},{at + 0.5},{at % 2}"), rows(",a,b\n", lambda at: f"x,{at},7"), ["x"]),
        (rows("age,user,label\n", lambda at: f"{at % 9},{at},{at % 2}"), EDGES, ["age"]),
        (rows("key,id,y,fold,label\n", lambda at: f"C,{at},{at / 7},{at % 5},{at % 2}"), EDGES, ["key", "y"]),
        (rows("id,name,x,x,no,z,label\n", lambda at: f"{at},{f'N{at}' if at else 1984},1,2,,3,{at % 2}"), EDGES, ["z"]),
        (rows("", lambda at: f"{at},{at / 7}"), EDGES, ["1"]),
    ],
    ids=["snap", "konect", "pandas", "id later", "lookalikes", "no features", "no header"],
)
def test_untidy_tables(command, tmp_path, nodes, edges, features):
    write(tmp_path, {"nodes.csv": nodes or "", "edges.csv": edges})
    assert command("init --edges edges.csv" + " --nodes nodes.csv" * bool(nodes)).exit_code == 0
    manifest = StoreContents(raygnn.partition("job.yaml", output="store").path).manifest
    assert ([group.name for group in manifest.node_types[0].features.groups], manifest.nodes) == (features, 200)


def guessed(command, options, **frames):
    """Return the job that `init` writes for the frames, and its store."""
    for name, frame in frames.items():
        pd.DataFrame(frame).to_csv(f"{name}.csv", index=False, header=isinstance(frame, dict))
    assert (result := command(f"init {options}")).exit_code == 0, result.output
    job = yaml.safe_load(Path("job.yaml").read_text())
    return job, StoreContents(raygnn.partition("job.yaml", output="store").path).manifest


def test_twins_of_the_label_and_masks_are_no_features(command):
    random = np.random.default_rng(0)
    y, split = np.sort(random.integers(3, size=200)), random.integers(3, size=200)
    nodes = {"id": range(200), "noisy": y + random.normal(size=200), "label": y, "crm_id": random.permutation(200)}
    nodes |= {"animal": np.array(["cat", "owl", "elk"])[y], "code": 7 - 2 * y, "is_owl": y == 1}
    nodes |= {"known": np.where(split == 0, y, np.nan), "colour": random.choice(["red", "blue"], 200)}
    nodes |= {f"{name}_mask": split == code for code, name in enumerate(["train", "val", "test"])}
    edges = {"src": range(199), "dst": range(1, 200)}
    job, manifest = guessed(command, "--nodes nodes.csv --edges edges.csv", nodes=nodes, edges=edges)
    assert job["graph"]["nodes"]["features"] == ["noisy", "colour"]
    assert [manifest.targets.size(name) for name in ("train", "val", "test")] == np.bincount(split).tolist()


def ratings(names):
    random = np.random.default_rng(0)
    users, movies = np.divmod(np.sort(random.permutation(600)[:400]), 20)
    columns = users + 1, movies + 1, random.integers(2, 11, 400) / 2, 1_700_000_000 + random.permutation(400)
    return dict(zip(names, columns, strict=True)) if names else list(zip(*columns, strict=True))


@pytest.mark.parametrize(
    ("names", "types"),
    [
        (["userId", "movieId", "rating", "timestamp"], {"user": 30, "movie": 20}),
        (["drug", "protein", "dose", "seen"], {"drug": 30, "protein": 20}),
        (None, {"source": 30, "target": 20}),
        (["user_id", "friend_id", "closeness", "created_at"], {"node": 30}),
        (["from_user", "to_user", "amount", "ts"], {"node": 30}),
    ],
)
def test_users_are_told_from_items(command, names, types):
    job, manifest = guessed(command, "--edges ratings.csv", ratings=ratings(names))
    assert {each.name: each.count for each in manifest.node_types} == types
    assert job["task"] == "link_prediction" and manifest.is_timed


def test_ids_that_never_meet_are_of_two_types(command):
    edges = {"source": [f"u{at % 9}" for at in range(60)], "target": [f"i{at % 7}" for at in range(60)]}
    assert [each.count for each in guessed(command, "--edges edges.csv", edges=edges)[1].node_types] == [9, 7]


def test_a_label_on_edges_with_a_table_for_one_end(command):
    edges = ratings(["userId", "movieId", "rating", "timestamp"])
    edges |= {"liked": edges["rating"] > 3, "device": ["tv", "web"] * 200}
    movies = {"movieId": range(1, 41), "minutes": [90, 100, 120, 95] * 10}
    job, manifest = guessed(command, "--edges e.csv --nodes m.csv --label rating", e=edges, m=movies)
    assert job["task"] == "edge_regression" and job["graph"]["edge_types"]["e"]["features"] == ["device"]
    assert [(each.name, each.count, each.features.width) for each in manifest.node_types] == [
        ("user", 30, 0),
        ("movie", 40, 1),
    ]


def test_triples_have_a_relation(command):
    triples = [(f"e{at % 31}", f"r{at % 3}", f"e{at % 17}") for at in range(100)]
    manifest = guessed(command, "--edges triples.csv", triples=triples)[1]
    assert (manifest.nodes, [each.name for each in manifest.edge_types][:4]) == (31, ["r0", "r1", "r2", "rev_r0"])


def test_a_snap_file_whose_first_edge_is_repeated(command, tmp_path):
    write(tmp_path, {"edges.txt": "# Directed graph: a.txt\n# From\tTo\n" + (PAIRS + "0,1\n").replace(",", "\t")})
    job, manifest = guessed(command, "--edges edges.txt")
    assert job["graph"] == {"edges": {"path": "edges.txt", "comment": "#", "header": False}} and manifest.nodes == 200
