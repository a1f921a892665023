import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_what_the_release_stored_still_works_after_keys_are_added_to_the_spec():
    tests = Path(__file__).with_name("test_stored.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.compatibility.later_keys", tests]
    done = subprocess.run(command, cwd=tests.parents[2], capture_output=True, text=True, timeout=500)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-4000:] + done.stderr[-2000:]
