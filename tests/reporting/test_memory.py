import pytest

import raygnn
from raygnn.planning.placement.layout import NodePlan


@pytest.mark.parametrize("planned", [2**40, 1])
def test_the_result_and_the_report_say_when_memory_passed_the_plan(job, monkeypatch, capsys, planned):
    monkeypatch.setattr(NodePlan, "peak", planned)
    readings = iter(range(0, 2**60, 2**20))
    monkeypatch.setattr("raygnn.runtime.local.executor._memory_in_use", lambda: next(readings))
    run = raygnn.train(job, training={"epochs": 2})
    (node,), is_over = run.result["memory"], planned == 1
    assert node["over_plan"] == is_over == (node["measured_peak"] > node["planned_peak"])
    for text in (capsys.readouterr().out, str(raygnn.report(run.path)), (run.path / "report.html").read_text()):
        assert ("Memory passed the plan on node" in text) == is_over
