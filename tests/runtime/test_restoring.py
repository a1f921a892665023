import gc
import os
import sys
from pathlib import Path

import pytest
import torch

from raygnn.models.code import importing
from raygnn.models.code.sources import ModuleSearch
from raygnn.runtime.workers import restoring
from raygnn.storage.local_copy import KeptCopies, LocalCopy


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Import a model's file as a trainer does, and return what `restore` says. This process keeps its own state."""
    monkeypatch.setattr(restoring.devices, "reset", lambda device: gc.collect())
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(importing, "_isolated", {})
    for name in ("_FIRST", "_LAST"):
        monkeypatch.setattr(importing, name, importing._Finder({}))

    def run(text):
        (tmp_path / "a_runs_model.py").write_text(text)
        before = restoring.ProcessState(torch.device("cpu"))
        importing.keep_serving(ModuleSearch([tmp_path]).collect(["a_runs_model"]), first=True)
        __import__("a_runs_model")
        return before.restore()

    return run


def test_a_runs_modules_variables_and_folder_are_gone(run):
    folder = Path.cwd()
    assert run("import os\nos.environ['SET_BY_A_MODEL'] = '1'\nos.chdir('/')\ndef forward(): pass") is None
    assert "SET_BY_A_MODEL" not in os.environ and Path.cwd() == folder
    with pytest.raises(ModuleNotFoundError):
        __import__("a_runs_model")


def test_pygs_sequential_does_not_count_as_a_patch(run):
    text = "from torch_geometric.nn import Sequential\ndef own(x): return x\nSequential('x', [(own, 'x -> x')])"
    assert run(text) is None


def test_a_patched_library_is_noticed(run, monkeypatch):
    monkeypatch.setattr(torch, "relu", torch.relu)
    assert "refers to leaky" in run("import torch\ndef leaky(x): return x\ntorch.relu = leaky")


def test_a_changed_setting_is_noticed(run):
    try:
        assert "default dtype" in run("import torch\ntorch.set_default_dtype(torch.float64)")
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_copy_is_kept_for_the_same_content_and_dropped_before_another_is_made(tmp_path):
    kept, sizes_meanwhile = KeptCopies(), []

    def make():
        sizes_meanwhile.append(kept.size)
        return LocalCopy({"x": 3}, lambda name, size: iter([b"abc"]), tmp_path)

    first = kept.get("one", make)
    kept.mark_unused()
    assert kept.size == 3 and kept.get("one", make) is first
    kept.mark_unused()
    assert kept.get("another", make) is not first and sizes_meanwhile == [0, 0]
