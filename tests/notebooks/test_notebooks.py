"""The notebooks of the docs, in a real kernel, each with the clusters that raygnn starts for itself."""

import os
import re
import sys
import threading
from pathlib import Path

import nbformat
import psutil
import pytest
from nbclient import NotebookClient

import raygnn
from tests.support.clusters import events, wait_for

pytestmark = pytest.mark.slow
NOTEBOOKS = Path(__file__).parents[2] / "docs/guides/notebooks"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, forked_workers):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    before = set(psutil.pids())
    yield tmp_path
    wait_for(
        lambda: not [p for p in psutil.process_iter() if p.pid not in before and "raylet" in p.name()], "Ray's end", 60
    )


def shown(cell, kind="text/html"):
    return "".join(output.get("data", {}).get(kind, "") for output in cell.outputs)


def test_training_after_an_interrupted_cell(home):
    notebook = nbformat.read(NOTEBOOKS / "train.ipynb", 4)
    endless = f"raygnn.train(data, model=Net(), training={{'epochs': 10**6}}, output={str(home / 'endless')!r})"
    notebook.cells.insert(2, nbformat.v4.new_code_cell(endless, metadata={"tags": ["raises-exception"]}))
    client = NotebookClient(notebook, timeout=240, resources={"metadata": {"path": home}})

    def interrupt():
        wait_for(lambda: len(events(home / "endless", "epoch")) > 5, "some epochs")
        os.killpg(client.km.provisioner.pgid, 2)  # as Jupyter's button does

    threading.Thread(target=interrupt, daemon=True).start()
    client.execute()
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    _, interrupted, trained, table, accuracy, compared, from_tables = cells
    assert interrupted.outputs[-1]["ename"] == "Interrupted"
    [line] = interrupted.outputs[-1]["traceback"]
    assert "is saved" in line and str(home / "endless") in line and "\n" not in line
    assert "is saved" in shown(interrupted) and "<polyline" in shown(interrupted)
    assert raygnn.load_run(home / "endless").result["status"] == "interrupted"
    assert "validation accuracy" in shown(trained) and "<th>test baseline</th>" in shown(trained)
    assert "<th>prediction</th>" in shown(table) and float(shown(accuracy, "text/plain")) > 0.85
    assert "With 2 trainers instead of 1" in shown(compared)
    assert float(re.search(r"^test +([\d.]+)$", shown(from_tables, "text/plain"), re.MULTILINE)[1]) > 0.85


def test_the_background_and_a_loop_of_ones_own(home):
    notebook = nbformat.read(NOTEBOOKS / "control.ipynb", 4)
    NotebookClient(notebook, timeout=240, resources={"metadata": {"path": home}}).execute()
    _, watched, report, stopped, loop = (cell for cell in notebook.cells if cell.cell_type == "code")
    assert "epoch " in "".join(output["text"] for output in watched.outputs)
    assert ": running" in shown(report) and "Bottleneck" in shown(report)
    assert "stopped" in shown(stopped, "text/plain") and "is saved" in shown(stopped, "text/plain")
    assert float(shown(loop, "text/plain")) > 0.9
