from contextlib import closing

import pytest

import raygnn
from raygnn.graph.format.store_files import open_store
from raygnn.runtime.ray.tuning.files import DriversDisk, remove_leftovers, shared_folder
from raygnn.storage.atomic import DRAFT, draft_in
from raygnn.storage.folders import LocalFolder
from tests.support.places import bucket, s3_server  # noqa: F401


def test_a_nodes_copy_is_one_folder_that_ends_with_its_last_user(tmp_path):
    found = []

    def fill(folder):
        found.append(folder.names())
        folder.write("store", b"graph")

    with shared_folder(tmp_path, "search", fill) as first:
        with shared_folder(tmp_path, "search", fill) as second:
            assert (second, found) == (first, [[], ["store"]])
        assert (first / "store").read_bytes() == b"graph"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_store_in_a_bucket_is_copied_to_the_node(tmp_path, bucket):  # noqa: F811
    store = raygnn.partition(graph={"synthetic": {"nodes": 99}}, output=bucket.location).path
    manifest = open_store(store).manifest
    DriversDisk(server=None, deadline=None).copy_store(store, manifest, LocalFolder(tmp_path))
    with closing(open_store(tmp_path)) as copy:  # which verifies every file
        assert (copy.manifest.fingerprint, copy.manifest.checksums) == (manifest.fingerprint, manifest.checksums)


def test_a_killed_trials_copy_is_removed_and_nothing_else(tmp_path):
    (tmp_path / "mine").touch()
    with draft_in(tmp_path) as in_use:
        (in_use / "run").touch()
        (tmp_path / f"{DRAFT}-search" / "files").mkdir(parents=True)
        remove_leftovers(str(tmp_path), "search")
        assert set(tmp_path.iterdir()) == {tmp_path / "mine", in_use}
