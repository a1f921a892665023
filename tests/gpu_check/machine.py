"""The first part: describe the machine, and refuse one without a GPU unless this is a rehearsal."""

import os
import platform
import sys
from importlib import metadata

import psutil
import torch

from raygnn.runtime.node.hardware import find_gpus
from tests.gpu_check.runner import report

PACKAGES = "torch-geometric", "triton", "ray", "numba", "numpy"

if __name__ == "__main__":
    versions = {name: next((each.version for each in metadata.distributions(name=name)), None) for name in PACKAGES}
    report(
        cores=len(os.sched_getaffinity(0)),
        memory=psutil.virtual_memory().total,
        kernel=platform.release(),
        versions={"python": platform.python_version(), "torch": torch.__version__, **versions},
    )
    if sys.argv[1] == "cuda":
        if not torch.cuda.is_available():
            raise SystemExit("torch finds no GPU. `raygnn check` says why, and GPU_CHECK_ARGS=--rehearse uses the CPU")
        report(gpu=torch.cuda.get_device_name(), driver=find_gpus().driver, nccl=torch.cuda.nccl.version())
