"""Partitions write their learned embeddings to a checkpoint in a bucket, and read them back, by themselves."""

import errno
import io

import numpy as np
import pytest
import xxhash

import raygnn
from raygnn.embeddings import table, transfer
from raygnn.embeddings.table import LearnedRows
from raygnn.runs.checkpoints.files import Checkpoint, Checkpoints
from raygnn.storage.locations import open_folder
from tests.support.graphs import make_store, untidy_graph
from tests.support.places import remote, server  # noqa: F401

MODEL = "model/embeddings/node/part-00000.parquet"


def refuse(*arguments):
    raise OSError(errno.EACCES, "no credentials", "s3://bucket")


@pytest.mark.parametrize("has_credentials", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_resumed_run_ends_as_an_uninterrupted_one(job, tmp_path, remote, monkeypatch, capsys, has_credentials):  # noqa: F811
    graph = {name: values for name, values in untidy_graph().items() if name != "x"}
    job |= {"graph": {"store": str(make_store(tmp_path, graph, 2).path)}, "model": {"hidden": 4, "embeddings": 3}}
    job["resources"]["trainers"], job["training"]["batch_size"] = 1, 50
    whole = raygnn.train(job, training={"epochs": 3}, output=tmp_path / "whole")
    monkeypatch.setattr(transfer, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr("raygnn.control.embeddings._DOWNLOADED_BYTES", 1500)
    if has_credentials:
        monkeypatch.delattr(LearnedRows, "read_snapshot")
        monkeypatch.delattr(LearnedRows, "write")
    else:
        monkeypatch.setattr(transfer.Upload, "_send", refuse)
        monkeypatch.setattr(table, "download", refuse)

    for epochs in (2, 3):
        run = raygnn.train(job, training={"epochs": epochs}, checkpoints={"keep": 1}, output=remote.location)
    said = "".join(capsys.readouterr())
    assert "Resuming after step 2" in said and ("go through the driver" in said) != has_credentials
    assert [each["loss"] for each in run.result["epochs"]] == [each["loss"] for each in whole.result["epochs"]]
    assert remote.read(MODEL) == open_folder(whole.path).read(MODEL)
    assert len((remote / "checkpoints").sizes()) == 4


class Uploaded:
    """One table, whose upload can be repeated later."""

    files = ("learned-0-0.npy",)

    def __init__(self, value):
        self._data = io.BytesIO()
        np.save(self._data, np.full((2, 4, 1), value, np.float32))

    def upload(self, uris, on_progress):
        (self._uri,) = uris.values()
        self.send()
        return dict.fromkeys(uris, xxhash.xxh3_128_hexdigest(self._data.getvalue()))

    def send(self):
        folder, _, name = self._uri.rpartition("/")
        open_folder(folder).write(name, self._data.getvalue())


def test_the_late_upload_of_a_run_that_lost_its_lease_harms_no_checkpoint(remote):  # noqa: F811
    checkpoints, stale = Checkpoints(remote, 2, print), Uploaded(1)
    name = checkpoints.write(Checkpoint(5, {}, b"state"), stale)
    checkpoints.clear()
    assert checkpoints.write(Checkpoint(5, {}, b"state"), Uploaded(2)) == name
    stale.send()
    assert checkpoints.latest().table_rows == {"learned-0-0.npy": 2}
    with checkpoints.table(name, "learned-0-0.npy") as mapped:
        assert (mapped() == 2).all()

    for step in (6, 7):
        checkpoints.write(Checkpoint(step, {}, b"state"), Uploaded(3))
    assert remote.names() == ["000002-step-6", "000003-step-7"]
