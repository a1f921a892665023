"""What a run records and reports of its quality: the validation loss, the confusion matrix and the settings."""

import html
import json
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import confusion_matrix as reference_matrix

import raygnn
from raygnn.reporting.page import curves
from raygnn.runs.progress_tracker import ProgressTracker
from raygnn.tasks.confusion import MOST_CLASSES, confusion_matrix
from tests.reporting.test_report import MARKUP, make_run, rank
from tests.support.clusters import events
from tests.support.graphs import untidy_graph


def validation_losses(epochs):
    return [epoch["val"]["loss"] for epoch in epochs]


def test_the_validation_loss_and_the_matrix_are_plain_pygs_and_outlast_an_interrupt(job, tmp_path, monkeypatch):
    """The 19 validation nodes make batches of 13 and 6, so a mean of the batches' means would be wrong."""
    job["training"] |= {"epochs": 3, "eval_num_neighbors": [-1, -1]}
    run, graph = raygnn.train(job), untidy_graph()
    x, edge_index, y = (torch.as_tensor(graph[name]) for name in ("x", "edge_index", "y"))
    out, losses = run.model(x, edge_index).detach(), validation_losses(run.result["epochs"])
    expected = F.cross_entropy(out[graph["val_idx"]], y[graph["val_idx"]]).item()
    assert losses[run.result["best_epoch"] - 1] == pytest.approx(expected, rel=1e-5)
    assert validation_losses(events(run.path, "epoch")) == losses
    for split in ("val", "test"):
        rows = graph[f"{split}_idx"]
        assert run.result["confusion"][split]["counts"] == reference_matrix(y[rows], out[rows].argmax(1)).tolist()

    text, page = str(report := raygnn.report(run)), report.path.read_text()
    assert f"The validation loss after epoch 3 is {losses[-1]:.4f}." in text and 'aria-label="validation loss"' in page
    assert "training.lr=0.01" in text and "training.lr</span> 0.01" in page and "Confusion matrix" in page
    assert all("Split sizes: train 41, val 19, test 20." in each for each in (text, page))
    assert "Failures and resizes" not in page and "Traffic between" not in page

    def interrupt_a_validation(self, step, *more):
        commit(self, step, *more)
        if self.history.validated and self.history.epochs:
            raise KeyboardInterrupt

    commit, job["output"] = ProgressTracker.commit, tmp_path / "resumed"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ProgressTracker, "commit", interrupt_a_validation)
        raygnn.train(job)
    resumed = raygnn.train(job)
    assert events(resumed.path, "resumed") and resumed.result["confusion"] == run.result["confusion"]
    assert validation_losses(resumed.result["epochs"]) == validation_losses(events(resumed.path, "epoch")) == losses


def test_the_rarer_of_many_classes_share_a_row_and_still_show_their_mistakes():
    classes = [f"c{at}" for at in range(100_000)]
    y = np.repeat(np.arange(80, dtype=np.int32) * 1200, np.arange(80) + 20)
    predicted = np.where(y == 1200, 99_999, y).astype(np.int32)
    found = confusion_matrix(y, predicted, classes)
    assert found["classes"] == classes[30 * 1200 : 80 * 1200 : 1200] and found["others"] == 31
    assert np.array_equal(found["counts"], np.diag([*range(50, 100), sum(range(20, 50))]))
    assert found["mistakes"] == [["c1200", "c99999", 21]]


@pytest.mark.parametrize("count", [3, MOST_CLASSES + 5])
def test_the_names_of_classes_stay_text(tmp_path, count):
    run, y = make_run(tmp_path / "run", [rank()]), np.arange(count).repeat(2)
    matrix = confusion_matrix(y, np.roll(y, 1), [f"{at}{MARKUP}" for at in range(count)])
    result = json.loads((run / "result.json").read_text()) | {"confusion": {"val": matrix, "test": matrix}}
    (run / "result.json").write_text(json.dumps(result))
    page = (report := raygnn.report(run)).path.read_text()
    assert not re.search('<script|<img|" onload', page) and f"1{MARKUP}" in html.unescape(page)
    assert page.count('<td class="cell') == 2 * min(count, MOST_CLASSES + 1) ** 2
    assert "taken for" in str(report) and "\x1b" not in str(report)


def test_a_chart_without_points_is_left_out():
    steps, epochs = [{"step": 1, "loss": 0.5}], [{"epoch": 1, "loss": 0.5, "val": {}}]
    assert curves([{"step": 1, "loss": None}], []) == []
    assert [chart.title for chart in curves(steps, epochs)] == ["training loss"]
    epochs[0]["val"] = {"loss": 0.4, "accuracy": 0.9}
    assert [chart.title for chart in curves(steps, epochs)] == ["training loss", "validation loss"]
