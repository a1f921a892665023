"""Jobs on a relation column: when they get one, and that their results are those of a type for each relation."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.nn import FastRGCNConv

import raygnn
from raygnn.jobs.job import read_job
from raygnn.spec.defaults.first_release import with_first_defaults
from tests.support.graphs import make_store
from tests.support.triples import graph_of, triples

LOCAL = {"executor": "local"}
TASK = {"name": "link_prediction", "decoder": "distmult"}


class Relational(torch.nn.Module):
    def __init__(self, in_channels, num_relations):
        super().__init__()
        self.a, self.b = FastRGCNConv(in_channels, 8, num_relations), FastRGCNConv(8, 8, num_relations)

    def forward(self, x, edge_index, edge_type):
        return self.b(self.a(x, edge_index, edge_type).relu(), edge_index, edge_type)


class ByType(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 8)

    def forward(self, x_dict, edge_index_dict):
        x, (source, target) = self.linear(x_dict["node"]), next(iter(edge_index_dict.values()))
        return {"node": x.index_add(0, target, x[source])}


def own(kind):
    return {"import": f"{__name__}:{kind.__name__}", "embeddings": 8}


def job_of(folder, graph, model, name="run", **training):
    training = {"epochs": 2, "batch_size": 150, "num_neighbors": [-1, -1]} | training
    training = {key: value for key, value in training.items() if key != "num_neighbors" or model.get("layers") != 0}
    graph = graph | {"cache_dir": folder / "cache"}
    return {
        "graph": graph,
        "task": TASK,
        "model": model,
        "training": training,
        "resources": LOCAL,
        "output": folder / name,
    }


@pytest.mark.parametrize(
    ("model", "fan_outs", "layout"),
    [
        ({"name": "rgcn"}, None, "auto"),
        ({"layers": 0}, None, "auto"),
        (own(Relational), None, "auto"),
        ({"name": "rgcn"}, {"default": [5], "rev_to": [2], "node__to__node": [3]}, "auto"),
        ({"name": "rgcn"}, {"default": [5], "r03": [2]}, "types"),
        ({"name": "gat"}, None, "types"),
        (own(ByType), None, "types"),
    ],
)
def test_auto_is_left_open_only_if_the_job_can_use_a_column(model, fan_outs, layout):
    keys = {"graph": graph_of(triples()), "task": TASK, "model": model, "training": {"num_neighbors": fan_outs}}
    job = read_job(keys, None, {})
    assert job.graph.relations == layout
    assert (
        with_first_defaults(job.spec.model_copy(update={"graph": type(job.graph)(edges="e.csv")})).graph.relations
        == "types"
    )


def test_auto_makes_a_column_of_over_16_relations(tmp_path):
    stores = [make_store(tmp_path, task=TASK, **graph_of(triples(relations=count))) for count in (16, 17)]
    assert [len(each.manifest.edge_types) for each in stores] == [16, 1]


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        ({"name": "gat"}, {}, "gat needs an edge type for each relation"),
        (own(ByType), {}, "takes no edge_type_dict"),
        ({"name": "rgcn"}, {"training.num_neighbors": {"default": [2], "r03": [1]}}, "'r03' is in the relation column"),
        ({"name": "rgcn"}, {"resources.graph_on": "device"}, "graph.relations to types"),
    ],
)
def test_what_cannot_use_a_column_is_refused(tmp_path, model, keys, message):
    with pytest.raises(raygnn.InputError, match=message):
        raygnn.train(job_of(tmp_path, graph_of(triples(), "column"), model), overrides=keys)


@pytest.mark.slow
@pytest.mark.parametrize("model", [{"name": "rgcn", "hidden": 8, "embeddings": 8, "dropout": 0}, own(Relational)])
def test_training_ranks_and_predictions_are_those_of_types(tmp_path, model):
    table = triples(relations=6)
    graphs = {each: graph_of(table, each, reverse=True) | {"partitions": 2} for each in ("column", "types")}
    column, types = (raygnn.train(job_of(tmp_path, graph, model, name)) for name, graph in graphs.items())
    assert column.result["inference"] == types.result["inference"] == "layerwise"
    assert column.result["metrics"]["test"] == pytest.approx(types.result["metrics"]["test"], abs=1e-4)
    pd.testing.assert_frame_equal(column.predictions.to_pandas(), types.predictions.to_pandas(), atol=1e-4)
    if "name" in model:
        return
    later = pd.concat([table[table.kind != "r00"], table[:9].assign(kind="new")])
    graph, pairs = graph_of(later), table[:20]
    for name, keys in {"top": {"top_k": 3}, "pairs": {"pairs": pairs, "graph": graph}}.items():
        found = [
            raygnn.predict(run, output=run.path.parent / f"{name}-{at}", **keys)
            for at, run in enumerate((column, types))
        ]
        pd.testing.assert_frame_equal(*(each.to_pandas() for each in found), atol=1e-4)
    assert found[0].to_pandas().relation.tolist() == pairs.kind.tolist()
    with pytest.raises(raygnn.InputError, match="trained on a relation column"):
        raygnn.predict(column, output=tmp_path / "refused", graph=graph | {"relations": "types"})


@pytest.mark.slow
@pytest.mark.parametrize("fan_outs", [[4], {"default": [4], "r03": [1]}])
def test_a_lost_store_is_built_again_in_its_layout(tmp_path, fan_outs):
    triples(relations=17).to_csv(tmp_path / "edges.csv", index=False)
    model = {"name": "sage", "hidden": 8, "embeddings": 8}
    run = raygnn.train(job_of(tmp_path, graph_of(tmp_path / "edges.csv"), model, num_neighbors=fan_outs, epochs=1))
    shutil.rmtree(tmp_path / "cache")
    pd.testing.assert_frame_equal(
        raygnn.predict(run, output=tmp_path / "again").to_pandas(), run.predictions.to_pandas()
    )


def test_a_loaders_batches_name_the_relation_of_each_edge_and_pair(tmp_path):
    table = triples(relations=6)
    arrays = {"edge_index": table[["source", "target"]].to_numpy().T, "edge_type": 3 * table.kind.factorize()[0]}
    store = make_store(tmp_path, arrays, task=TASK, relations="column")
    given = set(zip(*arrays["edge_index"].tolist(), arrays["edge_type"].tolist(), strict=True))
    with raygnn.loader(graph={"store": store.path}, task=TASK, training={"batch_size": 50}, resources=LOCAL) as loader:
        batch = next(loader.batches())
    assert loader.relations == {number: str(number) for number in range(0, 18, 3)}
    edges = set(zip(*batch.n_id[batch.edge_index].tolist(), batch.edge_type.tolist(), strict=True))
    pairs = list(zip(*batch.n_id[batch.edge_label_index].tolist(), batch.edge_label_type.tolist(), strict=True))
    assert len(edges) > 100 and edges <= given and set(pairs[:50]) <= given - edges
    np.testing.assert_array_equal(*batch.edge_label_type.reshape(2, 50))
    sample = raygnn.sample(store.path, seeds=5)
    ends = np.array(sample.node_id)[sample.edge_index].tolist()
    assert set() < set(zip(*ends, sample.edge_type.tolist(), strict=True)) <= given
