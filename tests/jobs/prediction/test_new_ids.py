"""Pairs with ids that the graph lacks."""

import numpy as np
import pandas as pd
import pytest

import raygnn
from raygnn.spec.errors import InputError

RANDOM = np.random.default_rng(0)
EDGES = pd.DataFrame({name: RANDOM.integers(20, size=200) for name in ("source", "target", "time")})
ALONE = 20
"""A node without edges, which a new one must equal."""


def train(folder, graph, task="link_prediction", **model):
    keys = {"training": {"epochs": 1, "num_neighbors": [3, 2]}, "resources": {"executor": "local", "device": "cpu"}}
    return raygnn.train(graph=graph, task=task, model={"hidden": 8, **model}, output=folder / "run", **keys)


@pytest.mark.parametrize(
    ("edges", "task", "model"),
    [
        ({"path": EDGES.rename(columns={"time": "size"}), "weight": "size"}, {}, {"name": "gcn"}),
        ({"path": EDGES, "time": "time"}, {"pair_history": 9}, {"name": "gat", "edge_age": True}),
    ],
)
def test_a_new_id_scores_as_a_node_without_edges(tmp_path, capsys, edges, task, model):
    graph = {"nodes": {"path": pd.DataFrame({"id": range(ALONE + 1)})}, "edges": edges, "partitions": 2}
    run = train(tmp_path, graph, {"name": "link_prediction", **task}, embeddings=0, **model)
    pairs = [pair for node in range(ALONE) for pair in ((node, 77), (88, node))] + [(77, 88), (1, 2)]
    known = [tuple(min(node, ALONE) for node in pair) for pair in pairs]
    new, alone = (
        raygnn.predict(run, pairs=each, output=tmp_path / name).to_pandas()
        for name, each in (("new", pairs), ("alone", known))
    )
    assert list(zip(new.source, new.target, strict=True)) == pairs
    assert new.score.tolist() == pytest.approx(alone.score.tolist(), rel=1e-6)
    assert new.score.nunique() > 10
    assert "targets, the graph has no node '77' (2 such ids in all)" in "".join(capsys.readouterr())
    for id_, message in (("bob", "which are int64.* 'bob'"), ("012", "Write '012' as 12")):
        with pytest.raises(InputError, match=message):
            raygnn.predict(run, pairs=[("7", id_)], output=tmp_path / "refused")


def test_only_a_type_without_inputs_may_have_new_ids(tmp_path):
    items = pd.DataFrame({"id": range(20), "price": RANDOM.random(20)})
    buys = {"path": EDGES[["source", "target"]].assign(source="u" + EDGES.source.astype(str))}
    graph = {
        "node_types": {"user": {}, "item": {"path": items, "features": "price"}},
        "edge_types": {"buys": buys | {"source_type": "user", "target_type": "item"}},
    }
    run = train(tmp_path, graph, embeddings={"user": 0})
    found = raygnn.predict(run, pairs=[("u1", 3), ("newcomer", 3)], output=tmp_path / "scores").to_pandas()
    assert found.source.tolist() == ["u1", "newcomer"]
    with pytest.raises(InputError, match=r"no item '99' .* needs each item's features"):
        raygnn.predict(run, pairs=[("newcomer", 99)], output=tmp_path / "refused")


def test_a_learned_embedding_cannot_be_made_up(tmp_path):
    run = train(tmp_path, {"edges": {"path": EDGES[["source", "target"]]}})
    with pytest.raises(InputError, match=r"no node '99' .* learned embedding.* model\.embeddings: 0"):
        raygnn.predict(run, pairs=[(1, 99)], output=tmp_path / "refused")
