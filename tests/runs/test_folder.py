import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

import raygnn
from raygnn import InputError
from raygnn.runs import predictions
from raygnn.runs.folder import RunFolder
from tests.support.graphs import make_store, untidy_graph


def leave_run(path, status, job):
    folder = RunFolder(path, job, overwrite=False)
    with folder.claim({"seed": 0}, job):
        folder.write_result(status)


def test_a_finished_run_is_kept_unless_overwriting_is_asked_for(tmp_path):
    leave_run(tmp_path, "succeeded", {"seed": 0, "training.lr": 1})
    assert RunFolder(tmp_path, {"seed": 0, "training.lr": 1, "a later key": 5}, overwrite=False).is_done()
    with pytest.raises(InputError, match=r"differs in training\.lr\..*--overwrite"):
        RunFolder(tmp_path, {"seed": 0, "training.lr": 2}, overwrite=False).is_done()
    assert not RunFolder(tmp_path, {"seed": 0, "training.lr": 1}, overwrite=True).is_done()


def test_a_failed_run_may_be_repeated_and_has_no_metrics(tmp_path):
    leave_run(tmp_path, "failed", {"seed": 0})
    assert not RunFolder(tmp_path, {"seed": 1}, overwrite=False).is_done()
    with pytest.raises(InputError, match="its status is failed"):
        raygnn.load_run(tmp_path).metrics  # noqa: B018


@pytest.mark.parametrize("name", ["thesis.tex", "result.json"])
def test_a_folder_of_other_files_is_never_taken(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="is not a run folder"):
        RunFolder(tmp_path, {}, overwrite=True).is_done()


def test_a_run_from_a_later_release_is_refused(tmp_path):
    (tmp_path / "result.json").write_text(json.dumps({"format": "raygnn-run", "version": 2}))
    with pytest.raises(InputError, match="Upgrade raygnn"):
        raygnn.load_run(tmp_path)


@pytest.mark.parametrize("splits", [("test", "other", "train", "val"), ("val",), ()])
def test_predictions_come_out_in_the_order_of_the_input(tmp_path, monkeypatch, splits):
    monkeypatch.setattr(predictions, "_CHUNK_BYTES", 100)
    monkeypatch.setattr(predictions, "_CHUNKS_PER_FILE", 3)
    store, random = make_store(tmp_path, untidy_graph(), 3), np.random.default_rng(0)
    scores, split_of = random.random((90, 3), np.float32), {}
    writer = predictions.PredictionWriter(store.path, store.manifest, tmp_path / "predictions")
    for split in splits:
        nodes = np.array(list(store.split(split)))
        split_of |= dict.fromkeys(nodes.tolist(), None if split == "other" else split)
        for rows in np.array_split(random.permutation(len(nodes)), 3):
            writer.add(split, rows, scores[nodes[rows]])
    writer.finish()
    saved = predictions.Predictions(tmp_path / "predictions")
    assert saved.classes == [0, 1, 2]
    assert saved.to_arrow().to_pylist() == [
        {
            "id": n,
            "prediction": scores[n].argmax(),
            "split": split_of[n],
            "score": scores[n].max(),
            "scores": list(scores[n]),
        }
        for n in sorted(split_of)
    ]


def test_a_terminal_gets_a_bar_and_users_text_stays_text():
    code = (
        "from raygnn.runs.progress import Display\n"
        "with Display() as display:\n"
        "    display.show({'event': 'training_started', 'epochs': 2, 'steps': 8})\n"
        "    display.show({'event': 'step', 'epoch': 1, 'step': 3, 'loss': 0.5})\n"
        "    display.show({'event': 'note', 'text': '[bold]a label[/bold]'})\n"
    )
    screen, terminal = pty.openpty()
    env = {"TERM": "xterm", "PYTHONUTF8": "1"}
    subprocess.run([sys.executable, "-c", code], stdout=terminal, env=env, check=True)
    shown = os.read(screen, 2**16).decode()
    assert "━" in shown and "3/8" in shown and "[bold]a label[/bold]" in shown
