import json

from tests.gpu_check.runner import Part, Runner
from tests.gpu_check.verdict import goals, pytest_figures
from tests.support.clusters import wait_for
from tests.support.victims import is_alive

HANG = """setsid sleep 600 & echo "figures: {\\"child\\": $!}"; touch "$0"; wait"""


def test_a_part_that_fails_or_hangs_is_recorded_and_the_next_still_runs(tmp_path, monkeypatch):
    def time_out_once_started(process, timeout):
        monkeypatch.undo()
        wait_for((tmp_path / "started").exists, "the part to start")
        process.wait(0)

    file = tmp_path / "out" / "gpu-check.json"
    with Runner(file, {"rehearsal": True}) as runner:
        assert not runner.run(Part("fails", ["sh", "-c", "echo no GPU; exit 1"], 600))
        monkeypatch.setattr("subprocess.Popen.wait", time_out_once_started)
        assert not runner.run(Part("hangs", ["sh", "-c", HANG, str(tmp_path / "started")], 600))
        assert runner.run(Part("reads", ["cat", str(file)], 600))
        assert not runner.finish([])
    written = json.loads(file.read_text())
    parts = written["parts"]
    assert (written["rehearsal"], written["status"]) == (True, "failed")
    assert [part["status"] for part in parts.values()] == ["failed", "timed out", "passed"]
    assert parts["fails"]["output"] == ["no GPU"]
    wait_for(lambda: not is_alive(parts["hangs"]["child"]), "the part's child to end", 20)
    meanwhile = json.loads("\n".join(parts["reads"]["output"]))
    assert (meanwhile["status"], meanwhile["parts"]["reads"]) == ("unfinished", {"status": "running"})


def test_goals_are_missed_by_slow_or_absent_figures_and_not_judged_in_a_rehearsal():
    def met(results, rehearsal=False):
        return [goal["met"] for goal in goals(results, rehearsal=rehearsal)[:4]]

    outcomes = "PASSED a.py::test_a[x y]", "FAILED a.py::test_b", "SKIPPED a.py::test_c"
    tests = pytest_figures(["a.py::test_a[x y] ", *(f"[gw0] [ 33%] {each} " for each in outcomes)])
    assert tests == {"passed": 1, "failed": ["a.py::test_b"], "skipped": ["a.py::test_c"]}
    host = {"epoch_s": 3.0, "first_epoch_loss": 2.0}
    fast = {"tests": tests, "host": host, "device": {"epoch_s": 0.9, "first_epoch_loss": 2.001}}
    slow = {"tests": pytest_figures([]), "host": host, "device": {"epoch_s": 1.1, "first_epoch_loss": 2.1}}
    assert met(fast) == [True] * 4
    assert met(slow) == met({}) == [False] * 4
    assert met(fast, rehearsal=True) == [None, True, None, None]
