"""A seed sees in time what the log says, and it sees later edges only if the job declares its graph static."""

import pandas as pd
import pytest

import raygnn
from tests.support.clusters import events
from tests.support.graphs import save_arrays

NODE, LINK = "node_classification", "link_prediction"
EARLIER, SAME, LATER = -1, 0, 1
# Every pair of 12 nodes is an edge. Nodes and edges each have the times 0 to 3.
NODES = pd.DataFrame({"id": range(12), "age": range(12), "label": [0, 1] * 6, "time": [at // 3 for at in range(12)]})
PAIRS = [(source, target, (source + target) % 4) for source in range(12) for target in range(source)]
EDGES = pd.DataFrame(PAIRS, columns=["source", "target", "time"])


def table(rows, has_time, **keys):
    return {"path": rows, "time": "time", **keys} if has_time else {"path": rows.drop(columns="time"), **keys}


def sections(task, timed, **graph):
    """Return the `graph` and the `task` of a job that has times in the tables that `timed` names."""
    nodes, edges = table(NODES, "nodes" in timed, features=["age"]), table(EDGES, "edges" in timed)
    labels = {"labels": table(NODES, True)} if "labels" in timed else {}
    return {"graph": {"nodes": nodes, "edges": edges, "undirected": True, **graph}, "task": {"name": task, **labels}}


def loader(graph, task):
    training = {"batch_size": 1, "num_neighbors": [-1]}
    return raygnn.loader(graph=graph, task=task, training=training, resources={"executor": "local"})


def edge_time(source, target):
    return (source + target) % 4


@pytest.mark.parametrize(
    ("task", "timed", "note", "seen"),
    [
        (NODE, "nodes", "up to and including its own time", {EARLIER, SAME}),
        (NODE, "nodes edges", "up to and including its own time", {EARLIER, SAME}),
        (NODE, "labels edges", "up to and including its own time", {EARLIER, SAME}),
        (NODE, "edges", "the labels have none, so every seed sees all edges", {EARLIER, SAME, LATER}),
        (NODE, "labels", "the edges have none, so every seed sees all edges", {EARLIER, SAME, LATER}),
        (LINK, "edges", "strictly before its own time", {EARLIER}),
        (LINK, "nodes edges", "strictly before its own time", {EARLIER}),
        (LINK, "nodes", "the edges to predict have none, so every seed sees all edges", {EARLIER, SAME, LATER}),
    ],
)
def test_the_log_says_what_a_seed_sees(capsys, task, timed, note, seen):
    found = set()
    with loader(**sections(task, timed, static=LATER in seen)) as batches:
        for batch in batches.batches("train"):
            own = batch.n_id[0] // 3 if task == NODE else edge_time(*batch.n_id[batch.edge_label_index[:, 0]])
            source, target = batch.n_id[batch.edge_index]
            times = source // 3 if timed == "nodes" else edge_time(source, target)
            found.update((times - own).sign().tolist())
    assert found == seen
    assert note in "".join(capsys.readouterr())


def test_edge_types_without_times_must_be_declared_static(capsys):
    ends = {"source_type": "user", "target_type": "user"}
    graph = {
        "node_types": {"user": table(NODES, False, features=["age"])},
        "edge_types": {"pays": table(EDGES, True, **ends), "knows": table(EDGES, False, **ends)},
        "undirected": True,
    }
    task = {"name": NODE, "labels": table(NODES, True)}
    with pytest.raises(raygnn.InputError, match=r"edges of knows have no times.*knows\.time.*graph\.static: true"):
        loader(graph, task)
    with loader(graph | {"static": True}, task):
        assert "Every seed sees all edges of knows, since" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("task", "timed", "key"),
    [(NODE, "labels", "graph.edges.time"), (NODE, "edges", "graph.nodes.time"), (LINK, "nodes", "graph.edges.time")],
)
def test_times_that_would_not_limit_sampling_are_refused_with_both_remedies(task, timed, key, tmp_path):
    with pytest.raises(raygnn.InputError, match=f"time column with {key}.* set graph.static: true"):
        raygnn.train(**sections(task, timed), resources={"executor": "local"}, output=tmp_path)


def test_edges_may_have_times_for_the_sampler_alone():
    keys = {"training": {"sampling": "recent"}, "resources": {"executor": "local"}}
    assert raygnn.plan(**sections(NODE, "edges"), **keys)
    with pytest.raises(raygnn.InputError, match=r"set graph\.static: true"):
        raygnn.plan(**sections(LINK, "nodes"), **keys)


def test_the_refusal_names_the_array_that_is_missing(tmp_path):
    arrays = {"edge_index": EDGES[["source", "target"]].T, "edge_time": EDGES.time, "x": NODES.age, "y": NODES.label}
    graph = {"arrays": save_arrays(tmp_path / "input", {name: each.to_numpy() for name, each in arrays.items()})}
    with pytest.raises(raygnn.InputError, match="give the labelled nodes the array time"):
        loader(graph, NODE)


def test_a_graph_whose_times_limit_sampling_is_not_static():
    with pytest.raises(raygnn.InputError, match=r"graph\.static: the seeds and the edges have times"):
        loader(**sections(NODE, "labels edges", static=True))


def test_a_run_continues_and_predicts_on_the_same_store_without_the_key(tmp_path):
    def train(epochs, **graph):
        job = sections(NODE, "labels", **graph)
        return raygnn.train(**job, training={"epochs": epochs}, resources={"executor": "local"}, output=tmp_path / "a")

    first = train(1, static=True)
    store = first.result["graph"]["store"]
    assert raygnn.plan(first.path / "spec.yaml")
    run = train(2)
    assert events(run.path, "resumed") and run.result["graph"]["store"] == store
    assert raygnn.predict(run.path, output=tmp_path / "b").to_pandas().equals(run.predictions.to_pandas())
