import shutil

import pytest

from raygnn.reporting.tensorboard import logging_to
from raygnn.telemetry.events import EventLog


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_run_outlives_its_tensorboard_folder(tmp_path):
    pytest.importorskip("tensorboard")
    heard = []
    with logging_to(tmp_path / "board", events := EventLog(heard.append)):
        shutil.rmtree(tmp_path / "board")
        for step in range(50):
            events.emit("step", step=step, loss=1.0, trainers=1)
            events.emit("timing", warm_up=True)
    (note,) = (event["text"] for event in heard if event["event"] == "note")
    assert note.startswith("Warning: nothing more is logged for TensorBoard")
