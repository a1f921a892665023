import signal
import subprocess
import sys
import time

import psutil

from raygnn.control.calls import Deadline
from raygnn.runtime.node.liveness import ProcessWatch
from tests.support.clusters import wait_for


def test_a_process_that_runs_between_two_looks_is_not_frozen():
    child = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        watch, process = ProcessWatch("sampler", child.pid, Deadline(0.01, "key")), psutil.Process(child.pid)
        for _ in range(4):
            used = process.cpu_times()
            child.send_signal(signal.SIGCONT)
            wait_for(lambda used=used: process.cpu_times() != used, "it to run")
            child.send_signal(signal.SIGSTOP)
            wait_for(lambda: process.status() == psutil.STATUS_STOPPED, "it to stop")
            time.sleep(0.02)
            assert watch.newly_lost() is None
        assert watch.take_paused_s() >= 4 * 0.02 and watch.take_paused_s() == 0
        assert wait_for(watch.newly_lost, "the loss of the process").frozen
    finally:
        child.kill()
        child.wait(30)
