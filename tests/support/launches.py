"""Counts what a step would ask of a GPU, on CPU tensors: kernel launches, and waits of the host for the device."""

import threading
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from raygnn.device_ops.with_triton import TritonOps
from raygnn.sampling.schedule.steps import Step
from raygnn.training.data.device_loading import DeviceLoader
from raygnn.training.data.staging import Staging
from raygnn.training.loop.trainer import Trainer
from tests.support.on_device import CPU, compute_as_on_a_gpu, generation, triton_ops
from tests.support.ranks import setup_for

# These allocate or describe memory, and run nothing on a device.
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "lift_fresh"}
# The host needs a value, or the size of the result, from the device.
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Launches(TorchDispatchMode):
    """Counts operators by name. A Triton kernel is one, and so is an operator that launches several, such as a sort."""

    def __init__(self, launches, waits):
        super().__init__()
        self.launches, self.waits = launches, waits

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if not (operator.is_view or name in _FREE or operator.namespace == "profiler"):
            self.launches[name] += 1
        if _WAITING_TAGS & {*operator.tags} and "output_size" not in kwargs:
            self.waits[name] += 1
        return operator(*args, **kwargs)


@contextmanager
def counting():
    """Yield counters of launches and of waits, which this thread and the loads on a feeder's thread add to."""
    launches, waits, load, launch = Counter(), Counter(), DeviceLoader.load, TritonOps.launch
    inside = threading.local()

    def counted_load(*arguments):
        with Launches(launches, waits):
            return load(*arguments)

    def counted_launch(self, kernel, *arguments, **constants):
        launches[f"triton {kernel.fn.__name__}"] += 1
        inside.kernel = True
        with _disable_current_modes():  # The interpreter's own copies do not count.
            launch(self, kernel, *arguments, **constants)
        inside.kernel = False

    def copying_to_host(name):
        """These reach no operator for a tensor that is on the CPU already."""
        method = getattr(torch.Tensor, name)

        def counted(tensor, *arguments):
            for counter in () if getattr(inside, "kernel", False) else (launches, waits):
                counter[name] += 1
            return method(tensor, *arguments)

        return patch.object(torch.Tensor, name, counted)

    with (
        patch.object(DeviceLoader, "load", counted_load),
        patch.object(TritonOps, "launch", counted_launch),
        copying_to_host("cpu"),
        copying_to_host("tolist"),
        Launches(launches, waits),
    ):
        yield launches, waits


def steady_step(store, batch_size, tile=2**18):
    """Return the launches and waits of one step of the reference model, with the load of one batch."""
    training = {"batch_size": batch_size, "num_neighbors": [15, 10, 5], "epochs": 1}
    setup = setup_for(store, model={"hidden": 256, "layers": 3, "dropout": 0.5}, training=training)
    trainer, loads = Trainer(setup, CPU, "127.0.0.1"), threading.Semaphore(0)
    with counting() as counters, pytest.MonkeyPatch.context() as patched:

        def load_when_told(*arguments, load=DeviceLoader.load):
            assert loads.acquire(timeout=1800)
            return load(*arguments)

        compute_as_on_a_gpu(patched, triton_ops(tile))
        patched.setattr(Staging, "crosses_bus", property(lambda _: True, lambda *_: None), raising=False)
        patched.setattr(DeviceLoader, "load", load_when_told)
        with generation(trainer, store, setup, "all"):
            try:
                for index in range(2):  # The first step also compares its kernels and its sample.
                    for counter in counters:
                        counter.clear()
                    loads.release()
                    trainer.learn(Step("train", index, 0))
                return [counter.copy() for counter in counters]
            finally:
                loads.release(2)
