"""Whole jobs of each kind on a GPU, against the same jobs on the CPU. They need no Ray."""

import numpy as np
import pandas as pd
import pytest
import torch

import raygnn
from raygnn.device_ops.selection import ops_for
from tests.support import messages, triples
from tests.support.graphs import save_arrays, untidy_graph
from tests.support.on_device import own_steps
from tests.support.shops import LINKS, shop

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
SMALL, SHARED = (
    {"hidden": 8, "dropout": 0.3},
    {"name": "link_prediction", "negatives": {"shared": 8}, "loss": "softmax"},
)
EMBEDDED = SMALL | {"embeddings": 4}

CASES = {
    "deep": ("plain", {"model": SMALL | {"norm": "layer", "residual": True}}),
    "stored sum": ("plain", {"model": SMALL, "training": {"num_neighbors": [3, -1]}}),
    "labor": ("plain", {"model": SMALL, "training": {"sampling": "labor"}}),
    "own sums": ("plain", {"model": own_steps("sums") | {"layers": 3}, "training": {"num_neighbors": [3, 2, 2]}}),
    "own attention": ("plain", {"model": own_steps("attention") | {"layers": 2}}),
    "own, untrimmed": (
        "plain",
        {"model": {"import": "tests.support.models:Stateful"}, "training": {"num_neighbors": [3]}},
    ),
    "links": ("plain", {"model": SMALL | {"name": "gcn"}, "task": SHARED}),
    "lightgcn": ("edges", {"model": {"name": "lightgcn", "embeddings": 4}, "task": SHARED}),
    "typed nodes": ("shop", {"model": EMBEDDED}),
    "typed gat": ("shop", {"model": EMBEDDED | {"name": "gat", "heads": 2}, "task": LINKS}),
    "hgt": ("shop", {"model": EMBEDDED | {"name": "hgt", "heads": 2}, "task": LINKS}),
    "rgcn": ("triples", {"model": EMBEDDED | {"name": "rgcn"}, "task": SHARED | {"decoder": "distmult"}}),
    "compgcn": ("triples", {"model": EMBEDDED | {"name": "compgcn"}, "task": SHARED | {"decoder": "complex"}}),
    "temporal": ("messages", {"model": SMALL | {"edge_age": True}, "task": messages.TASK | {"pair_history": 5}}),
}
GRAPHS = {
    "plain": lambda folder: {"graph": {"arrays": str(save_arrays(folder / "input", untidy_graph()))}},
    "edges": lambda folder: {
        "graph": {"edges": pd.DataFrame(untidy_graph()["edge_index"].T, columns=["source", "target"])}
    },
    "shop": lambda folder: {"data": shop(), "graph": {"undirected": True}},
    "triples": lambda folder: {"graph": triples.graph_of(triples.triples(rows=100), "column")},
    "messages": lambda folder: {"graph": messages.graph_of(messages.EVENTS)},
}


@pytest.mark.parametrize("case", CASES)
def test_a_job_gives_what_it_does_on_the_cpu(tmp_path, capsys, caplog, case):
    graph, keys = CASES[case]
    training = {"epochs": 3, "batch_size": 26, "num_neighbors": [3, 2], "shards": 2} | keys.get("training", {})
    job = GRAPHS[graph](tmp_path) | keys | {"training": training}
    data = job.pop("data", None)
    on_cpu, on_gpu = (
        raygnn.train(data, **job, resources={"executor": "local", "device": device}, output=tmp_path / str(at))
        for at, device in enumerate(("cpu", "cuda"))
    )
    assert "1 trainer on GPUs" in capsys.readouterr().out
    np.testing.assert_allclose(
        *([each["loss"] for each in run.result["epochs"]] for run in (on_gpu, on_cpu)), atol=1e-3
    )
    found, expected = (
        run.predictions.to_pandas().drop(columns="prediction", errors="ignore") for run in (on_gpu, on_cpu)
    )
    pd.testing.assert_frame_equal(found, expected, atol=1e-2, rtol=0)
    assert ops_for(torch.device("cuda", 0)).why_torch is None and "slower" not in caplog.text
