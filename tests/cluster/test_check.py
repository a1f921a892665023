"""`raygnn check` on two Ray nodes, each of which offers a GPU."""

import tempfile

import pytest
import torch

from raygnn.api.checking import check

pytestmark = pytest.mark.slow


@pytest.mark.skipif(torch.cuda.is_available(), reason="the nodes' GPUs must be unusable")
def test_gpus_that_torch_cannot_use_fail_the_check(cluster):
    lines = []
    assert not check({}, lines.append)
    assert lines[-2].startswith("FAIL  Devices: 2 x GPU on nodes") and "resources.device=cpu" in lines[-2]


def test_the_cpus_pass_every_check_and_no_file_of_raygnns_is_left(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    lines = []
    assert check({"resources.device": "cpu"}, lines.append), "\n".join(lines)
    passed = [line[6:].partition(": ")[0] for line in lines if line.startswith("ok")]
    assert passed == ["Nodes", "Devices", "All-reduce", "Reference", "graph_on", "graph_on", "Recovery", "Kernels"]
    assert all("on 2 trainers differ from the reference by 0 in the losses" in line for line in lines[-5:-2])
    left = [path.name for path in tmp_path.rglob("*") if path.is_file()]
    assert [name for name in left if not name.startswith("torch_geometric.")] == []  # PyG writes one in any process.
