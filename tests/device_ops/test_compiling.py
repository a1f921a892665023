import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")


@pytest.mark.slow
def test_every_kernel_compiles_for_a100_and_h100(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.device_ops.compiling", "80", "90"]
    done = subprocess.run(
        command, env=environment | {"TRITON_CACHE_DIR": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    names = ["draw", "claim", "flag", "relabel", "dropout"]
    names += ["layer_inputs", "layer_inputs_gradient", "head_sums", "edge_dots"]
    assert set(done.stdout.splitlines()) == {f"{name} sm_{target}" for name in names for target in (80, 90)}
