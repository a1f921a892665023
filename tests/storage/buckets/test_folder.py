import io
import threading
import time
from collections import deque
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

import raygnn
from raygnn import InputError
from raygnn.spec.units import GB, MB, TB
from raygnn.storage.buckets import clients, objects
from raygnn.storage.folders import LocalFolder
from raygnn.storage.inputs.files import list_files, one_file
from tests.support.fake_bucket import CHANGED_NS, error
from tests.support.places import child, contents

ODD_NAMES = ["a b", "100%", "%41", "A", "a#b", "a+b&c=<d>", "é/[*]~{}", "day=2026-01-01 00%3A00/part-0"]


def check_odd_names(folder):
    for name in ODD_NAMES:
        folder.write(name, name.encode())
        folder.move(name, f"{name} #2")
    assert contents(folder) == {f"{name} #2": name.encode() for name in ODD_NAMES}
    for name in folder.names():
        folder.delete_tree(name)
    assert folder.sizes() == {}


def test_names_are_taken_literally(remote):
    check_odd_names(remote / "50% #1")


@pytest.mark.slow
def test_names_are_taken_literally_by_moto(bucket):
    check_odd_names(bucket / "50% #1")


def test_folder_markers_are_neither_files_nor_folders(remote, server):
    for name in ("", "hollow/", "hollow/deeper/", "full/", "full/empty", "empty"):
        server.store(f"{remote.key()}/{name}", b"")
    assert (remote.names(), remote.sizes()) == (["empty", "full"], {"empty": 0, "full/empty": 0})
    remote.delete_tree("full")
    assert remote.names() == ["empty"]


def test_a_name_that_the_client_cannot_list_is_explained(remote, server):
    server.store(f"{remote.key()}/a//b", b"1")
    with pytest.raises(InputError, match=r"path: .*a place cannot be used: a file's name has `//`.*Rename"):
        list_files(remote.location, "path")


def test_parquet_is_read_in_place(remote):
    pq.write_table(table := pa.table({"id": range(100_000)}), file := io.BytesIO())
    remote.write("a", file.getvalue())
    with remote.open("a") as opened:
        assert pq.ParquetFile(opened).read() == table


@pytest.mark.parametrize(("status", "kind"), [(403, PermissionError), (404, FileNotFoundError), (503, OSError)])
@pytest.mark.parametrize("server", ["s3", "gs"], indirect=True)
def test_a_failure_is_an_os_error_with_the_uri_and_nothing_that_the_server_echoes(remote, server, status, kind):
    for method in ("HEAD", "GET", "PUT"):
        server.intercept(method, "", lambda _: error(status, "Code", "your token is hunter2"), times=100)
    for use in (
        remote.read,
        lambda name: remote.fetched([name]).__enter__(),
        lambda name: remote.read_range(name, 0, 1),
        lambda n: remote.write(n, b""),
    ):
        with pytest.raises(OSError) as raised:
            use("a")
        assert (type(raised.value), raised.value.filename) == (kind, f"{remote}/a")
        assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("server", ["s3", "gs"], indirect=True)
def test_other_threads_run_during_requests_and_their_retries(remote, server, monkeypatch):
    """The server is such a thread, so a client that held the GIL would get no answer."""
    monkeypatch.setattr(objects, "PART_BYTES", 2)
    for method in ("HEAD", "GET", "PUT", "POST", "DELETE"):
        server.intercept(method, "/a", lambda _: error(503, "SlowDown"), times=3)
    remote.write("a", b"12345")
    assert remote.read_range("a", 1, 3) == b"234"
    remote.delete_tree("a")


def trickle(server, pause):
    def answer(request):
        status, headers, body = server.serve(request)
        return status, headers | {"Content-Length": len(body)}, (pause() or bytes([byte]) for byte in body)

    return answer


@pytest.mark.parametrize("stage", ["answer", "body", "write"])
def test_a_silent_server_is_given_up_on(remote, server, monkeypatch, stage):
    remote.write("a", b"12")
    monkeypatch.setattr(clients, "PATIENT", clients.Timeouts(silence_s=0.05, retry_s=0, backoff_s=0.001))
    ended = threading.Event()
    answer = trickle(server, ended.wait) if stage == "body" else lambda _: ended.wait()
    server.intercept("PUT" if stage == "write" else "GET", "/a", answer, times=100)
    with pytest.raises(TimeoutError, match=r"did not answer in time.*a place/a"):
        remote.write("a", b"") if stage == "write" else remote.read("a")
    ended.set()


@pytest.mark.slow
@pytest.mark.parametrize("server", ["s3"], indirect=True)
def test_a_download_that_makes_progress_outlasts_every_timeout(remote, server, monkeypatch):
    remote.write("a", bytes(320))
    monkeypatch.setattr(clients, "PATIENT", clients.Timeouts(silence_s=15, retry_s=0, backoff_s=0.001))
    server.intercept("GET", "/a", trickle(server, lambda: time.sleep(0.1)))
    assert remote.read("a") == bytes(320)


def test_an_upload_is_given_time_for_its_size(remote, server, monkeypatch):
    monkeypatch.setattr(clients, "PATIENT", replace(clients.PATIENT, silence_s=0.01, retry_s=0))
    server.intercept("PUT", "/a", lambda request: time.sleep(0.1) or server.serve(request), times=100)
    remote.write("a", bytes(4 * MB))


@pytest.mark.parametrize("size", [9 * MB, 99 * GB, TB, 5 * TB])
def test_parts_are_within_the_limits_of_s3_and_of_memory(size):
    part_bytes, in_flight = objects.plan_parts(size)
    assert 5 * MB <= part_bytes <= 5 * GB and part_bytes * 10_000 >= size
    assert part_bytes * in_flight <= max(32 * MB, size / 9_999)


def test_a_file_with_too_many_parts_gets_larger_ones(remote, server, monkeypatch, tmp_path):
    monkeypatch.setattr(objects, "PART_BYTES", 10)
    monkeypatch.setattr(objects, "MOST_PARTS", 3)
    (tmp_path / "file").write_bytes(bytes(range(100)))
    remote.take("a", tmp_path / "file")
    assert sorted(len(each.body) for each in server.requests if each.method == "PUT") == [32, 34, 34]
    assert remote.read("a") == bytes(range(100))


@pytest.mark.slow
@pytest.mark.parametrize("server", ["s3"], indirect=True)
def test_an_upload_holds_a_few_parts_in_memory(remote, server, tmp_path):
    with (tmp_path / "file").open("wb") as file:
        file.truncate(GB)
    server.intercept("PUT", "/a", lambda request: server.serve(replace(request, body=b"")), times=1000)
    server.requests = deque(maxlen=1)
    code = (
        f"folder.take('a', PosixPath({str(tmp_path / 'file')!r}))\n"
        "peak_kb = int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])\n"
        "assert peak_kb < 400_000, peak_kb"
    )
    assert child(code, remote).wait(300) == 0


@pytest.mark.parametrize("large", [False, True])
def test_a_move_replaces_its_target(remote, server, monkeypatch, large):
    remote.write("a/new", bytes(range(25)))
    remote.write("b", b"old")
    if large:
        monkeypatch.setattr(objects, "PART_BYTES", 10)
        monkeypatch.setattr(objects, "MOST_COPIED_BYTES", 20)
    remote.move("a/new", "b")
    remote.move("b", "b")
    streamed = any(each.method == "GET" for each in server.requests)
    with pytest.raises(FileNotFoundError, match="a/new"):
        remote.move("a/new", "b")
    assert contents(remote) == {"b": bytes(range(25))} and streamed == (large and server.scheme == "s3")


@pytest.mark.parametrize("server", ["s3"], indirect=True)
def test_a_streamed_move_that_fails_keeps_both_files(remote, server, monkeypatch):
    before = {"a": bytes(25), "b": b"old"}
    for name, data in before.items():
        remote.write(name, data)
    monkeypatch.setattr(objects, "PART_BYTES", 10)
    monkeypatch.setattr(objects, "MOST_COPIED_BYTES", 20)
    server.intercept("GET", "/a", lambda _: error(403, "AccessDenied"))
    with pytest.raises(PermissionError, match="a place/a"):
        remote.move("a", "b")
    assert contents(remote) == before


@pytest.mark.parametrize("ending", ["", "/*.csv", "/a.csv"])
def test_a_file_rewritten_within_its_second_has_another_fingerprint(remote, ending):
    def written(data):
        remote.write("a.csv", data)
        return one_file(f"{remote}{ending}", "path").fingerprint()

    assert written(b"1,2") == written(b"1,2") != written(b"3,4")


def test_a_files_time_is_as_exact_as_pyarrow_gave_it(remote, server):
    """Runs of the release recorded it. pyarrow asked S3 about a single file with HEAD, which gives whole seconds."""
    remote.write("a", b"1")
    single = CHANGED_NS if server.scheme == "gs" else CHANGED_NS - CHANGED_NS % 10**9
    assert [one_file(uri, "path").changed_ns for uri in (f"{remote}", f"{remote}/a")] == [CHANGED_NS, single]


@pytest.mark.parametrize("later", [b"3,4", b"", None])
def test_a_file_that_changes_after_it_was_listed_is_refused(remote, later):
    remote.write("a.csv", b"1,2")
    file = one_file(remote.location, "path")
    assert file.head(9) == b"1,2"
    remote.delete_tree("a.csv") if later is None else remote.write("a.csv", later)
    for read in (lambda: file.head(9), file.local().__enter__):
        with pytest.raises(InputError, match=r"a\.csv was replaced or deleted while.*Run the job again"):
            read()


def test_the_blocks_of_a_file_are_of_one_version(remote):
    remote.write("a", b"1234")
    blocks = remote.blocks("a", 2)
    next(blocks)
    remote.write("a", b"5678")
    with pytest.raises(OSError, match="has changed"):
        next(blocks)


@pytest.mark.slow
@pytest.mark.parametrize("server", ["s3"], indirect=True)
def test_a_store_is_rebuilt_from_a_rewritten_file(remote, tmp_path):
    job = {"graph": {"edges": f"{remote}/e.csv", "cache_dir": str(tmp_path)}, "task": "link_prediction"}
    for first in (6, 7):
        remote.write("e.csv", b"source,target\n%d,2\n2,3\n3,4\n" % first)
        assert first in list(raygnn.sample(job).node_id)


def test_a_checksum_is_the_same_as_on_disk_and_takes_few_requests(remote, server, tmp_path):
    data = bytes(range(251)) * 10_000
    for folder in (LocalFolder(tmp_path), remote):
        folder.write("file", data)
        before = len(server.requests)
        assert folder.checksum("file") == xxhash.xxh3_128_hexdigest(data)
        assert len(server.requests) - before <= 2


def test_a_pattern_matches_the_same_files_as_on_disk(remote, tmp_path):
    names = [
        "a/b",
        "a/c/d.csv",
        "axb",
        "a^b",
        "a:b",
        "{a,b}",
        "e.csv",
        ".f.csv",
        "a/.g/h.csv",
        "a/_i.csv",
        "_j=1/k.csv",
    ]
    folders = LocalFolder(tmp_path), remote
    for name in names:
        for folder in folders:
            folder.write(name, b"1")
    for pattern in ("*", "*.csv", "**/*.csv", "a/**", "*/c", "a[!^]b", "a[^x]b", "a**b", "{a,b}*", "a[[:]b"):
        on_disk, in_bucket = (
            [str(file).removeprefix(str(folder)) for file in list_files((folder / pattern).location, "path")]
            for folder in folders
        )
        assert on_disk == in_bucket, pattern
