"""What the log says that a seed sees in time is what the sampler gives it."""

import pandas as pd
import pytest

import raygnn

NODE, LINK = "node_classification", "link_prediction"
EARLIER, SAME, LATER = -1, 0, 1
# Every pair of 12 nodes is an edge. Nodes and edges each have the times 0 to 3.
NODES = pd.DataFrame({"id": range(12), "age": range(12), "label": [0, 1] * 6, "time": [at // 3 for at in range(12)]})
PAIRS = [(source, target, (source + target) % 4) for source in range(12) for target in range(source)]
EDGES = pd.DataFrame(PAIRS, columns=["source", "target", "time"])


def table(rows, has_time, **keys):
    return {"path": rows, "time": "time", **keys} if has_time else {"path": rows.drop(columns="time"), **keys}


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
        (NODE, "edges", "Give the labels a time", {EARLIER, SAME, LATER}),
        (NODE, "labels", "Give the edges a time", {EARLIER, SAME, LATER}),
        (LINK, "edges", "strictly before its own time", {EARLIER}),
        (LINK, "nodes edges", "strictly before its own time", {EARLIER}),
        (LINK, "nodes", "Give the edges to predict a time", {EARLIER, SAME, LATER}),
    ],
)
def test_the_log_says_what_a_seed_sees(capsys, task, timed, note, seen):
    nodes, edges = table(NODES, "nodes" in timed, features=["age"]), table(EDGES, "edges" in timed)
    labels = {"labels": table(NODES, True)} if "labels" in timed else {}
    found = set()
    with loader({"nodes": nodes, "edges": edges, "undirected": True}, {"name": task, **labels}) as batches:
        for batch in batches.batches("train"):
            own = batch.n_id[0] // 3 if task == NODE else edge_time(*batch.n_id[batch.edge_label_index[:, 0]])
            source, target = batch.n_id[batch.edge_index]
            times = source // 3 if timed == "nodes" else edge_time(source, target)
            found.update((times - own).sign().tolist())
    assert found == seen
    assert note in "".join(capsys.readouterr())


def test_the_log_names_the_edge_types_without_times(capsys):
    ends = {"source_type": "user", "target_type": "user"}
    graph = {
        "node_types": {"user": table(NODES, False, features=["age"])},
        "edge_types": {"pays": table(EDGES, True, **ends), "knows": table(EDGES, False, **ends)},
        "undirected": True,
    }
    with loader(graph, {"name": NODE, "labels": table(NODES, True)}):
        assert "Every seed sees all edges of knows, since" in "".join(capsys.readouterr())
