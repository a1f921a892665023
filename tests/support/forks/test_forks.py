import os
import signal
import subprocess

import pytest

from tests.support import forks
from tests.support.clusters import family, wait_for
from tests.support.victims import is_alive

pytestmark = pytest.mark.slow
WAIT = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(75))
print(os.getpid())
time.sleep(600)
"""


def test_a_fork_has_its_clients_arguments_variables_folder_streams_and_status(tmp_path):
    (tmp_path / "mine.py").write_text("import os, sys; print(sys.argv[1:], os.environ['MINE'], input()); sys.exit(3)")
    command, env = [*forks.python(), "-c", "import mine", "a b"], os.environ | {"MINE": "set"}
    done = subprocess.run(command, cwd=tmp_path, env=env, input="typed", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "['a b'] set typed\n")
    done = subprocess.run([*forks.python(), "-"], input="assert False, 'mine'", capture_output=True, text=True)
    assert done.returncode == 1 and "AssertionError: mine" in done.stderr


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 75), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_fork_is_of_its_clients_family_and_gets_its_signals(number, status):
    with subprocess.Popen([*forks.python(), "-c", WAIT], stdout=subprocess.PIPE) as client:
        pid = int(client.stdout.readline())
        wait_for(lambda: [each.pid for each in family(client.pid)] == [pid, client.pid], "the fork's record")
        client.send_signal(number)
        assert client.wait(60) == status
    wait_for(lambda: not is_alive(pid), "the fork's end")
