"""Whole jobs of users' models: what the log says about trimming, resuming, and `torch.compile`."""

import bdb
import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from torch_geometric.nn import GraphSAGE

import raygnn
from raygnn.models.compilation import compiled_in_place
from raygnn.models.dims import ModelDims
from raygnn.models.traits import Trimming
from raygnn.models.user.calling import possible_calls
from tests.support import trimmed_models
from tests.support.graphs import untidy_graph
from tests.support.marks import slow_but

SAGE = {"import": "torch_geometric.nn:GraphSAGE", "args": {"hidden_channels": 8, "num_layers": 2, "dropout": 0.3}}


def events(run, kind):
    lines = (run.path / "events.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def losses(run):
    return [event["loss"] for event in events(run, "step")]


def train(job, name, model, epochs=2, **training):
    keys = {"model": model, "training": job["training"] | {"epochs": epochs, **training}}
    return raygnn.train(job | keys | {"output": f"{job['output']}-{name}"})


@pytest.mark.parametrize("name", slow_but(["GraphSAGE", "GAT"], "GraphSAGE"))
def test_pygs_model_by_import_trains_as_the_built_in_one_with_dropout(job, name):
    own = train(job, "own", SAGE | {"import": f"torch_geometric.nn:{name}"}, 25)
    built_in = train(job, "built-in", job["model"] | {"name": name.removeprefix("Graph").lower()}, 25)
    assert len(losses(own)) >= 100 and not events(own, "untrimmed")
    np.testing.assert_allclose(losses(own), losses(built_in), atol=1e-4)


@pytest.mark.slow
def test_every_neighbour_equals_the_whole_graph_with_dropout(job):
    model = {"import": "tests.support.trimmed_models:Residual", "args": {"dropout": 0.3}, "layers": 4}
    sampled = train(job, "sampled", model, 100, num_neighbors=[-1] * 4, batch_size=100, lr=0.003)
    job["training"] = {"mode": "full_graph", "lr": 0.003}
    np.testing.assert_allclose(losses(sampled), losses(train(job, "whole", model, 100)), atol=1e-4)


@pytest.mark.parametrize("precision", slow_but(["fp32", "bf16"], "fp32"))
def test_without_dropout_the_losses_are_those_of_the_untrimmed_module(job, precision):
    model, keys = {"import": "tests.support.trimmed_models:Residual"}, {"num_neighbors": [3, 2, 2]}
    one, other = (train(job, trim, model | {"trim": trim}, 5, precision=precision, **keys) for trim in (True, False))
    np.testing.assert_allclose(losses(one), losses(other), atol=1e-4 if precision == "fp32" else 0.05)


def test_a_model_that_prints_does_so_at_every_step_and_the_job_says_what_that_costs(job, capsys):
    run = train(job, "print", {"import": "tests.support.trimmed_models:Between", "args": {"kind": "print"}})
    (event,), log = events(run, "untrimmed"), capsys.readouterr().out
    assert event["reason"] == "its forward calls print" and event["rows"] > 1
    assert log.count(f"Between is not trimmed, so its layers compute {event['rows']:g} times the rows") == 1
    assert log.count("in forward") >= 2 * len(losses(run))


def test_a_debugger_stops_in_forward_at_every_step_and_changes_no_result(job):
    seen, keys = [], {"num_neighbors": [3, -1]}

    class Debugger(bdb.Bdb):
        def stop_at_forward(self, frame, event, arg):
            if frame.f_code is GraphSAGE.forward.__code__:
                seen.append((type(frame.f_locals["x"]), frame.f_locals["self"].training))

    before = sys.gettrace()
    sys.settrace(Debugger().stop_at_forward)
    try:
        run = train(job, "debugged", SAGE, **keys)
    finally:
        sys.settrace(before)
    assert losses(run) == losses(train(job, "plain", SAGE, **keys)) and not events(run, "untrimmed")
    assert seen.count((torch.Tensor, True)) >= len(losses(run))
    assert all(issubclass(kind, torch.Tensor) for kind, _ in seen), "It must not stop while the model is traced"


@pytest.mark.parametrize("trim", slow_but([False, True], False))
def test_a_run_that_began_untrimmed_goes_on_so(job, monkeypatch, trim):
    with monkeypatch.context() as patch:
        if not trim:
            patch.setattr("raygnn.jobs.trials.trimming.try_trimming", lambda *_, **__: Trimming(obstacle="it prints"))
        train(job, "resumed", SAGE, 1)
    assert losses(train(job, "resumed", SAGE)) == losses(train(job, "plain", SAGE | {"trim": trim}))


@pytest.mark.parametrize("how", slow_but(["whole", "object", "parts", "in place", "function", "batch norm"], "whole"))
def test_a_compiled_model_trains_predicts_exactly_and_is_saved_under_plain_names(job, how, tmp_path):
    args = {"how": "whole", "norm": "batch_norm"} if how == "batch norm" else {"how": how}
    model = {"import": "tests.support.trimmed_models:compiled", "args": args}
    job["task"] = {"predict": ["all"]}
    run = raygnn.train(job, model=trimmed_models.compiled(6, 3, "whole")) if how == "object" else train(job, how, model)
    assert run.result["inference"] == "layerwise" and len(events(run, "untrimmed")) == (how == "batch norm")

    plain, graph = GraphSAGE(6, 8, 2, 3, norm=args.get("norm")).eval(), untidy_graph()
    plain.load_state_dict(safetensors.torch.load_file(run.path / "model/model.safetensors"))
    expected = plain(torch.as_tensor(graph["x"]), torch.as_tensor(graph["edge_index"])).softmax(dim=1).detach()
    for predictions in (run.predictions, raygnn.predict(run, output=tmp_path / "again")):
        np.testing.assert_allclose(np.stack(predictions.to_pandas().sort_values("id")["scores"]), expected, atol=1e-5)


def test_weights_that_were_saved_under_the_wrappers_names_load(job):
    run = train(job, "named", {"import": "tests.support.trimmed_models:compiled", "args": {"how": "parts"}}, 1)
    weights = safetensors.torch.load((file := run.path / "model/model.safetensors").read_bytes())
    wrapped = trimmed_models.compiled(6, 3, "parts").state_dict()
    renamed = {name: weights[name.replace("_orig_mod.", "")] for name in wrapped}
    assert renamed.keys() != weights.keys()
    file.write_bytes(safetensors.torch.save(renamed))
    torch.testing.assert_close(dict(raygnn.load_run(run.path, trust_code=True).model.state_dict()), weights)


@pytest.mark.parametrize(("how", "first_release"), [("whole", True), ("whole", False), ("in place", True)])
def test_a_released_model_is_not_given_the_weights_that_its_wrapper_hid(how, first_release):
    module, dims = (
        compiled_in_place(trimmed_models.compiled(6, 3, how)),
        replace(ModelDims.plain(), edge_weights=[True]),
    )
    call = possible_calls(module, dims, by_type=False, first_release=first_release)[0]
    assert ("edge_weight" not in call.parts) == (how == "whole" and first_release)
