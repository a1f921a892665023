"""Times that differ by nanoseconds keep their order, and come back as they were given."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Data

import raygnn
from raygnn.graph.format import times

START = 1_700_000_000_000_000_001
FORMS = {
    "integers": lambda ns: ns,
    "digits": lambda ns: ns.astype(str),
    "timestamps": lambda ns: pd.to_datetime(ns),
    "zoned": lambda ns: pd.to_datetime(ns, utc=True).tz_convert("+02:00"),
    "text": lambda ns: ns.astype("datetime64[ns]").astype(str),
}
LOCAL = {"executor": "local"}


def test_the_stored_form_keeps_order_and_digits():
    random = np.random.default_rng(0)
    values = np.unique(random.integers(-times.MOST, times.MOST, 200)[:, None] // 10 ** np.arange(19) + [[[0]], [[1]]])
    stored = times.encode(values)
    assert (np.diff(stored) > 0).all() and np.array_equal(times.decode(stored, "int64"), values)


@pytest.mark.parametrize("form", FORMS)
def test_a_label_sees_the_edge_at_its_time_and_not_the_one_a_nanosecond_later(form):
    ids, moments = np.arange(20), START + 3 * np.arange(20)
    labels = pd.DataFrame({"id": ids, "label": ids % 2, "time": FORMS[form](moments)})
    edges = {"source": np.repeat([20, 21], 20), "target": np.tile(ids, 2)}
    edges["time"] = FORMS[form](np.concatenate([moments, moments + 1]))
    graph = {"nodes": pd.DataFrame({"id": range(22)}), "edges": pd.DataFrame(edges)}
    with raygnn.loader({"graph": graph, "task": {"labels": labels}}, resources=LOCAL) as loader:
        (batch,) = loader.batches("train")
    assert sorted(batch.seed_id) == list(range(12)) and batch.n_id[batch.edge_index[0]].tolist() == [20] * 12


@pytest.mark.parametrize("form", ["integers", "timestamps"])
def test_predictions_have_the_times_beside_edges_of_whole_seconds(form, tmp_path):
    ids, moments = np.arange(20), START + np.arange(20) - 10
    labels = pd.DataFrame({"id": ids, "label": ids % 2, "time": FORMS[form](moments)})
    edges = pd.DataFrame({"source": ids, "target": ids[::-1], "time": FORMS[form](np.full(20, START - 1))})
    split = {"test_from": int(moments[15])} if form == "integers" else {"test": 0.25}
    job = {"graph": {"edges": edges, "split": split}, "task": {"labels": labels}, "training": {"epochs": 1}}
    predicted = raygnn.train(job, resources=LOCAL, output=tmp_path / "run").predictions.to_pandas()
    assert predicted.time.equals(labels.time) and list(predicted.split) == ["train"] * 15 + ["test"] * 5
    with raygnn.loader(job, resources=LOCAL) as loader:
        (batch,) = loader.batches("train")
    assert sorted(batch.seed_id[at] for at in batch.edge_index[1] if at < batch.batch_size) == list(range(9, 15))


def test_an_array_of_nanoseconds():
    ring = torch.stack([torch.arange(30), torch.arange(1, 31) % 30])
    data = Data(x=torch.ones(30, 1), y=torch.arange(30) % 2, edge_index=ring, edge_time=START + torch.arange(30))
    piece = raygnn.sample(data, seeds=30, num_neighbors=[-1])
    assert piece.edge_time.tolist() == [START + piece.node_id[source] for source in piece.edge_index[0]]
