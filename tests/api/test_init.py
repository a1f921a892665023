import json

import pytest
import yaml
from typer.testing import CliRunner

import raygnn
from raygnn.cli import app
from tests.support.graphs import StoreContents
from tests.support.tables import write

ROWS = "".join(
    f"u{at};{at % 7 or ''};{'se' if at % 3 else 'fi'};Name of u{'x' * at};{'ab'[at % 2]};{at / 8}\n"
    for at in range(200)
)
FILES = {
    "data/users.csv": "User;age;land ${x};name;Class;spend\n" + ROWS,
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
        ("--nodes data/users.csv --edges data/named.csv", "class", ["age", "land ${x}", "spend"], 4),
        ("--nodes data/users.csv --edges data/bare.txt --label spend", "number", ["age", "land ${x}", "Class"], 400),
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
        "init b.yaml --edges data/a.json": "is JSON",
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
