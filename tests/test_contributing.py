"""The model and the sampler that CONTRIBUTING.md shows work as they are written."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import raygnn
from raygnn.sampling.neighbors.subgraphs import SubgraphSampler
from raygnn.sampling.samplers.base import sampler_named
from raygnn.spec.registry import MODELS, SAMPLERS
from tests.support.graphs import make_store, untidy_graph
from tests.support.samplers import check_sampler

PAGE = Path(__file__).parents[1] / "CONTRIBUTING.md"


@pytest.fixture
def register(tmp_path, monkeypatch):
    """The spec has read the registry's names already, so the example takes the place of an entry."""

    def register(heading, registry, name):
        code, entry = re.findall(r"```python\n(.*?)```", PAGE.read_text().split(f"## {heading}\n")[1], re.DOTALL)[:2]
        module, attribute = re.search(r"(\w+):(\w+)", entry).groups()
        (tmp_path / f"{module}.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setitem(registry, name, f"{module}:{attribute}")

    return register


@pytest.mark.parametrize(("fan_out", "inference"), [(-1, "layerwise"), (2, "sampled")])
def test_the_model(register, tmp_path, fan_out, inference):
    register("Add a model", MODELS, "gin")
    np.savez(tmp_path / "graph.npz", **(graph := untidy_graph()))
    run = raygnn.train(
        graph={"arrays": tmp_path / "graph.npz", "undirected": False},
        model={"name": "gin", "hidden": 8},
        training={"epochs": 2, "num_neighbors": [fan_out] * 2},
        resources={"executor": "local", "device": "cpu"},
        output=tmp_path / "run",
    )
    assert type(run.model).__name__ == "EdgeCNN" and run.result["inference"] == inference
    plain = run.model(torch.as_tensor(graph["x"]), torch.as_tensor(graph["edge_index"])).softmax(dim=1).detach()
    assert np.allclose(np.stack(run.predictions.to_pandas()["scores"]), plain, atol=1e-5) == (fan_out < 0)


def test_the_sampler_on_mapped_and_remote_partitions(register, tmp_path):
    register("Add a sampler", SAMPLERS, "recent")
    check_sampler(sampler := sampler_named("recent"))
    graph = untidy_graph()
    graph["edge_weight"] = np.random.default_rng(0).random(graph["edge_index"].shape[1], np.float32)
    store = make_store(tmp_path / "store", graph, 3)

    def weights(fan_out):
        (edges,) = SubgraphSampler(store.view(local=[0]), sampler).subgraph({0: store.global_id()}, [fan_out], 0).edges
        return [sorted(each) for each in np.split(edges.weight, edges.indptr[1:-1])]

    assert max(map(len, weights(-1))) > 4
    assert weights(2) == [each[-2:] for each in weights(-1)]
