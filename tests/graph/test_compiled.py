import os
import subprocess
import sys

import pytest

ONE_KERNEL = """
import numpy as np
from contextlib import contextmanager
from raygnn.graph import compiled

@contextmanager
def taking_turns(path, patience_s):
    print("locked")
    yield

compiled.taking_turns = taking_turns
compiled.compile_once(lambda: print(compiled.ranges(np.array([5]), np.array([2]))))
"""


@pytest.mark.slow
def test_the_lock_is_taken_only_by_a_process_that_has_to_compile(tmp_path):
    def run():
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", ONE_KERNEL], env=env, text=True, timeout=300)

    assert (run(), run()) == ("locked\n[5 6]\n", "[5 6]\n")
