from unittest import mock

import pytest
import ray
import torch

from raygnn import InputError
from raygnn.control.calls import WorkerLost
from raygnn.runtime.ray import actors
from raygnn.runtime.ray.actors import assigned_gpu
from raygnn.runtime.workers.store import StoreWorker
from raygnn.training.data import devices


@pytest.mark.parametrize(
    ("listed", "ids", "number"),
    [
        ("3", [3], 0),
        ("GPU-8f", ["GPU-8f"], 0),
        (None, [], 0),
        (None, [3], 3),
        ("4,6,7", ["6"], 1),
        ("GPU-8f,GPU-a3", ["GPU-a3"], 1),
    ],
)
def test_an_actor_finds_its_gpu_whether_or_not_ray_hides_the_others(monkeypatch, listed, ids, number):
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: ids)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if listed is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert assigned_gpu() == number


def test_a_trainer_takes_that_gpu_or_says_that_it_is_missing(monkeypatch):
    current = []
    stand_ins = {"is_available": lambda: True, "device_count": lambda: 2, "memory_allocated": lambda device: 0}
    for name, function in (stand_ins | {"set_device": current.append}).items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(devices, "_held_by_caller", {})
    assert [devices.prepare("auto", None, torch.get_num_threads(), 1)] == current == [torch.device("cuda", 1)]
    with pytest.raises(InputError, match=r"Ray gave a trainer GPU 2 .* --num-gpus=2"):
        devices.prepare("auto", None, torch.get_num_threads(), 2)


def test_a_worker_that_was_never_admitted_answers_with_the_cause(monkeypatch):
    monkeypatch.setattr(actors, "start_when_admitted", mock.Mock(side_effect=(lost := WorkerLost("agent", "It died"))))
    store = actors.worker_actor(StoreWorker).__ray_actor_class__(mock.Mock(), mock.Mock())
    assert store.read("nodes.npy", 0).error is lost
