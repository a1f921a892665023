import pickle
import socket
import subprocess
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

import raygnn
from raygnn import InputError
from raygnn.graph.format.manifest_file import read_manifest
from raygnn.runs.folder.run_folder import check_output
from raygnn.sources.stores.request import StoreRequest
from raygnn.spec.loading.loader import load_spec
from raygnn.spec.task import Task
from raygnn.storage.locations import open_folder
from tests.support.clusters import free_port
from tests.support.endpoints import gs_settings, s3_settings
from tests.support.places import child, contents


def test_files_are_written_listed_read_and_deleted(place):
    assert (place.names(), place.sizes()) == ([], {})
    for name, data in {"a": b"old", "b/c/d.gz": b"0123456789", "b/e": b"", "bb": b"x"}.items():
        place.write(name, data)
    place.write("a", b"newer")
    place = pickle.loads(pickle.dumps(place))
    assert (place.names(), place.sizes()) == (["a", "b", "bb"], {"a": 5, "b/c/d.gz": 10, "b/e": 0, "bb": 1})
    assert list((place / "b").blocks("c/d.gz", 4)) == [b"0123", b"4567", b"89"]
    assert (place.read("a"), place.read("b/e")) == (b"newer", b"")
    for name in ("b/c/d.gz", "b/e", "a", "never there"):
        place.delete(name)
    assert place.names() == ["bb"]
    with pytest.raises(FileNotFoundError, match="a place/a"):
        place.read("a")


def test_a_large_file_is_taken_and_moved(place, tmp_path):
    large = np.random.default_rng(0).bytes(21 * 2**20)
    (tmp_path / "large").write_bytes(large)
    place.write("b/new", b"1")
    place.take("a/new", tmp_path / "large")
    place.move("a/new", "b/new")
    assert contents(place) == {"b/new": large} and not (tmp_path / "large").exists()


def test_a_local_folder_needs_no_pyarrow_and_no_client(tmp_path):
    code = (
        "import raygnn.runs.folder.run_folder, raygnn.storage.inputs.files\n"
        "folder.write('a', b''); folder.try_lock(print)\n"
        "print({'pyarrow', 'obstore', 'botocore'} & sys.modules.keys())"
    )
    assert child(code, open_folder(tmp_path), stdout=subprocess.PIPE).communicate(timeout=60)[0] == "set()\n"


def graph(nodes=99, **keys):
    return {"synthetic": {"nodes": nodes}, **keys}


@pytest.mark.slow
def test_a_store_in_a_bucket_equals_a_local_one_and_is_replaced_only_when_asked(bucket, tmp_path):
    local = raygnn.partition(graph=graph(partitions=3), output=tmp_path / "store")
    assert raygnn.partition(graph=graph(partitions=3), output=f"{bucket}/").path == bucket.location
    assert contents(bucket) == contents(open_folder(local.path))
    request = StoreRequest(load_spec({"graph": {"store": bucket.location}}).graph, Task())
    assert request.obtain(None, None).manifest == read_manifest(local.path)
    with pytest.raises(InputError, match="holds another store"):
        raygnn.partition(graph=graph(50), output=bucket.location)
    with pytest.raises(InputError, match="not a store"):
        raygnn.partition(graph=graph(50), output=f"{bucket}/parts", overwrite=True)
    raygnn.partition(graph=graph(50), output=bucket.location, overwrite=True)
    manifest = read_manifest(bucket.location)
    assert bucket.sizes().keys() == {"manifest.json", *map(manifest.path_of, manifest.files)}
    bucket.write(manifest.path_of("targets/val/y.npy"), b"")
    with pytest.raises(InputError, match=r"s3://.*/targets/val/y\.npy is missing or cut short"):
        read_manifest(bucket.location)


@pytest.mark.slow
def test_a_killed_upload_leaves_no_store_and_may_be_repeated(bucket):
    code = (
        "import raygnn; from raygnn.storage.buckets.folder import BucketFolder as B; upload = B._upload\n"
        "B._upload = lambda s, name, *a: os.kill(os.getpid(), 9) if 'val' in name else upload(s, name, *a)\n"
        f"raygnn.partition(graph={graph()}, output=folder.location)"
    )
    assert child(code, bucket).wait(120) == -9 and len(bucket.sizes()) > 2
    with pytest.raises(InputError, match="is not a store"):
        read_manifest(bucket.location)
    raygnn.partition(graph=graph(), output=bucket.location)
    assert bucket.sizes().keys() == {"manifest.json", *read_manifest(bucket.location).files}


def test_a_cached_store_is_reused_with_the_partitions_of_the_run_that_resumes(place):
    def obtain(partitions=None):
        said, request = [], StoreRequest(load_spec({"graph": graph(cache_dir=place.location)}).graph, Task())
        request.partitions = partitions
        with closing(request.obtain(lambda _: request.partitions or 2, said.append)) as store:
            assert store.manifest == read_manifest(store.location)
            return said[-1].split()[0], store.manifest.partitions

    assert [obtain(), obtain(), obtain(3), obtain(3)] == [(how, n) for n in (2, 3) for how in ("Building", "Reusing")]
    (place / place.names()[0]).delete_tree("parts/1")
    assert obtain() == ("Building", 2)


@pytest.mark.slow
def test_a_missing_bucket_is_named(bucket):
    for use in (read_manifest, raygnn.load_run, lambda uri: check_output(uri, "output")):
        with pytest.raises(InputError, match="s3://nowhere/x: there is no bucket 'nowhere'"):
            use("s3://nowhere/x")


class Refusing(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(403)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"<Error><Code>InvalidAccessKeyId</Code><Message>No such key id.</Message></Error>")

    def log_message(self, *arguments):
        pass


def use_port(monkeypatch, port):
    for name, value in (s3_settings(port) | gs_settings(port)).items():
        monkeypatch.setenv(name, value)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_refused_credentials_are_named(monkeypatch, scheme):
    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        use_port(monkeypatch, server.server_port)
        with pytest.raises(InputError, match=f"output: {scheme}://bucket/x cannot be used.* rights to the bucket"):
            check_output(f"{scheme}://bucket/x", "output")
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["s3", "gs"])
@pytest.mark.parametrize("listens", [False, True])
def test_an_endpoint_that_never_answers_ends_the_command_soon(monkeypatch, tmp_path, scheme, listens):
    (tmp_path / "job.yaml").write_text("graph: {synthetic: {}}")
    command = [sys.executable, "-m", "raygnn", "partition", tmp_path / "job.yaml", "--output", f"{scheme}://bucket/x"]
    with socket.create_server(("127.0.0.1", 0)) as silent:
        use_port(monkeypatch, silent.getsockname()[1] if listens else free_port())
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert f"{scheme}://bucket/x cannot be used" in result.stderr and "the network" in result.stderr
