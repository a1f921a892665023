"""What holds for every registered model, and so for any that is added."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import raygnn
from raygnn.models.builtin.base import all_models, model_named
from raygnn.spec.registry import MODELS
from tests.support.graphs import untidy_graph
from tests.support.marks import slow_but

HOMOGENEOUS = [name for name, model in all_models().items() if model.pyg_class]


def test_describing_the_models_and_samplers_imports_neither_torch_nor_numba():
    code = (
        "import sys; from raygnn.spec import registry as r\n"
        "[r.look_up(each, name) for each in (r.MODELS, r.SAMPLERS) for name in each]\n"
        "print({'torch', 'numba'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "set()\n"


@pytest.mark.parametrize("name", slow_but(HOMOGENEOUS, "gatv2"))
def test_a_model_is_planned_and_predicts_as_plain_pyg_both_ways(tmp_path, name):
    graph = untidy_graph()
    np.savez(tmp_path / "graph.npz", **graph)
    job = {
        "graph": {"arrays": tmp_path / "graph.npz", "undirected": False, "partitions": 2},
        "model": {"name": name, "hidden": 8, **dict.fromkeys(model_named(name).settings, 2)},
        "training": {"epochs": 2, "num_neighbors": [-1, -1]},
        "resources": {"executor": "local", "device": "cpu"},
    }
    assert raygnn.plan(job).fits
    for inference in ("layerwise", "sampled"):
        run = raygnn.train(job, output=tmp_path / inference, task={"inference": inference})
        assert run.result["inference"] == inference
        plain = run.model(torch.as_tensor(graph["x"]), torch.as_tensor(graph["edge_index"])).softmax(dim=1)
        scores = np.stack(run.predictions.to_pandas()["scores"])
        np.testing.assert_allclose(scores, plain.detach(), atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("key", ["heads", "bases"])
def test_a_setting_that_a_model_would_ignore_is_refused(name, key):
    job = {"graph": {"synthetic": {}}, "model": {"name": name, key: 2}}
    if key in model_named(name).settings:
        assert getattr(raygnn.JobSpec.model_validate(job).model, key) == 2
    else:
        with pytest.raises(raygnn.InputError, match=f"model.{key}: only .* has {key}"):
            raygnn.plan(job)


def test_an_unsplit_layer_with_its_own_dropout_is_not_trained_on_the_whole_graph(tmp_path, monkeypatch):
    monkeypatch.setattr(type(model_named("gatv2")), "prepare", lambda *_: None)
    with pytest.raises(raygnn.InputError, match="has dropout inside it"):
        job = {"graph": {"synthetic": {"nodes": 200}}, "model": "gatv2", "training": {"mode": "full_graph"}}
        raygnn.train(job, output=tmp_path / "run", resources={"executor": "local", "device": "cpu"})


def test_the_exported_typed_model_trains_as_a_users_own(tmp_path):
    arguments = {"in_channels": {"node": 6}, "edge_types": [["node", "to", "node"]], "edge_channels": [0]}
    module = raygnn.TypedGNN("sage", **arguments, hidden_channels=8, num_layers=2, out_channels=3, out_types=["node"])
    np.savez(tmp_path / "graph.npz", **(graph := untidy_graph()))
    run = raygnn.train(
        graph={"arrays": tmp_path / "graph.npz", "undirected": False},
        model=module,
        training={"epochs": 2, "num_neighbors": [-1, -1]},
        resources={"executor": "local", "device": "cpu"},
        output=tmp_path / "run",
    )
    plain = run.model(torch.as_tensor(graph["x"]), torch.as_tensor(graph["edge_index"])).softmax(dim=1)
    np.testing.assert_allclose(np.stack(run.predictions.to_pandas()["scores"]), plain.detach(), atol=1e-5)
