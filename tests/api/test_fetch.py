"""`raygnn fetch`, and the download in `Running.wait`, from a stand-in for Ray's dashboard."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from typer.testing import CliRunner

import raygnn
from raygnn.cli import app
from raygnn.jobs.background import dashboard as client
from raygnn.jobs.background import fetching, offer
from raygnn.storage.locks import try_lock
from tests.support.places import remote, server  # noqa: F401

RESULT = {"format": "raygnn-run", "version": 2, "status": "succeeded"}
FILES = {
    "result.json": json.dumps(RESULT).encode(),
    "model/model.safetensors": bytes(range(256)),
    "predictions/part 1.parquet": b"p" * 5000,
    "checkpoints/1/trainer.safetensors": b"c",
    "events.jsonl": b"",
}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def run(dashboard):
    """The run of a job that `ray job submit` sent. No test may leave anything on the cluster."""
    folder = write(dashboard.head / "my runs/first", FILES | {".raygnn-new-0/draft": b"hidden"})
    dashboard.log = f"2025-01-31 12:00:00 The run folder is {folder}\nResults are in {folder}\n"
    yield folder
    assert not list(dashboard.logs.glob("*")) and {job["status"] for job in dashboard.offers.values()} <= {"STOPPED"}


@pytest.fixture
def fetch(dashboard, run, tmp_path):
    def command(*options, name="job", output=tmp_path / "out/copy", cluster=dashboard.url):
        return CliRunner().invoke(app, ["fetch", str(name), "--cluster", cluster, f"--output={output}", *options])

    return command


def refused(done, message, status=2):
    assert done.exit_code == status and message in done.stderr and done.stderr.count("\n") == 1, done.output


def test_a_run_comes_back_by_its_jobs_name_or_by_its_path(dashboard, run, tmp_path):
    for name, place in (("job", "job"), (run, "first")):
        copy = raygnn.fetch(name, cluster=dashboard.url).path
        assert copy == tmp_path / "home/raygnn_runs" / place and contents(copy) == FILES
    selectors = [job.get("entrypoint_label_selector") for job in dashboard.offers.values()]
    assert selectors == [{"ray.io/node-id": "n"}, None]


def test_a_run_comes_back_from_the_clusters_bucket(dashboard, fetch, remote, tmp_path):  # noqa: F811
    for name, data in FILES.items():
        remote.write(name, data)
    dashboard.log = f"The search's folder is /search\nThe best run is in {remote}\n"
    done = fetch()
    assert done.exit_code == 0 and contents(tmp_path / "out/copy") == FILES, done.output


def test_a_run_past_the_limit_is_refused_and_its_model_can_be_fetched(fetch, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(offer, "MOST_BYTES", 100)
        refused(fetch("--model-only"), "with rsync or kubectl cp\n")
        patch.setattr(offer, "MOST_BYTES", 1000)
        refused(fetch(), "takes 5.2KB in 5 files, and the limit for fetching is 1000B")
        refused(fetch(), "with raygnn fetch --model-only")
        assert not (tmp_path / "out").exists() and fetch("--model-only").exit_code == 0
    copy = tmp_path / "out/copy"
    assert contents(copy).keys() == {"result.json", "model/model.safetensors"}
    write(copy, mine := {"events.jsonl": b"edited", "notes.txt": b"mine"})
    assert "(2 files" in fetch().output and contents(copy) == FILES | mine


@pytest.mark.parametrize(
    ("files", "message"), [({"notes.txt": b"mine"}, "holds notes.txt"), ({"result.json": b"{}"}, "holds another run")]
)
def test_the_users_files_are_never_replaced(fetch, tmp_path, files, message):
    copy = write(tmp_path / "out/copy", files)
    refused(fetch(), message)
    assert contents(copy) == files


def test_an_empty_folder_is_filled_and_not_replaced(fetch, tmp_path):
    (copy := tmp_path / "mounted").mkdir()
    before = copy.stat()
    assert fetch(output=copy).exit_code == 0 and contents(copy) == FILES and os.path.samestat(before, copy.stat())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[::-1], "was damaged on its way"),
        (lambda data: data[:-1], "was damaged on its way"),
        (lambda data: data * 2, "has grown"),
        (lambda data: None, "status 502"),
    ],
)
def test_a_damaged_download_leaves_nothing(dashboard, fetch, tmp_path, monkeypatch, change, message):
    monkeypatch.setattr(client, "_OUTAGE_S", 0)
    dashboard.alter = lambda name, data: change(data) if data == FILES["model/model.safetensors"] else data
    refused(fetch(), message, 1)
    assert not list((tmp_path / "out").iterdir())


def test_a_download_goes_on_after_an_outage(dashboard, fetch, tmp_path, monkeypatch):
    monkeypatch.setattr(client.time, "sleep", lambda _: None)
    answers = [None, None]
    dashboard.alter = lambda name, data: answers.pop() if name == "2" and answers else data
    assert fetch().exit_code == 0 and not answers and contents(tmp_path / "out/copy") == FILES


@pytest.mark.parametrize("exists", [False, True])
def test_an_interrupted_fetch_leaves_no_half_run(fetch, tmp_path, monkeypatch, exists):
    (copy := tmp_path / "out/copy").parent.mkdir()
    exists and copy.mkdir()
    take = fetching.LocalFolder.take

    def interrupted(folder, name, file):
        if name == "result.json" and (folder.location == copy) == exists:
            raise KeyboardInterrupt
        take(folder, name, file)

    monkeypatch.setattr(fetching.LocalFolder, "take", interrupted)
    refused(fetch(), "Interrupted.", 1)
    assert list((tmp_path / "out").rglob("*")) == [copy] * exists


@pytest.mark.parametrize("name", ["../escaped", "model/../../escaped", "{}/escaped", ".raygnn-journal", "a//b", ""])
def test_a_name_from_the_cluster_cannot_leave_the_folder(dashboard, fetch, tmp_path, name):
    dashboard.alter = lambda _, data: data.replace(b"events.jsonl", name.format(tmp_path).encode())
    refused(fetch(), "which is no file of a run folder", 1)
    assert not list(tmp_path.rglob("escaped")) and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("info", "log", "message"),
    [
        (None, "", "has no job job"),
        ({"status": "RUNNING"}, None, "has not ended yet"),
        (
            {"status": "FAILED", "driver_exit_code": 2},
            "error: a typo\n",
            "failed without a run folder. Its log ends: e",
        ),
        ({"status": "SUCCEEDED"}, "Results are in /a\nResults are in /b", "Fetch each by its path: /a, /b"),
        ({"status": "SUCCEEDED", "end_time": 1000}, None, "A later job has written to"),
    ],
)
def test_a_job_without_a_run_to_fetch_is_explained(dashboard, fetch, info, log, message):
    dashboard.info, dashboard.log = info, dashboard.log if log is None else log
    refused(fetch(), message)


def test_only_a_run_folder_that_no_job_is_writing_is_offered(fetch, run):
    refused(fetch(name=run.parent), "is not a run folder")
    lock = try_lock(run)
    refused(fetch(name=run), "A job is writing to")
    lock.release()


@pytest.mark.parametrize("status", ["interrupted", "failed"])
def test_an_unfinished_run_comes_with_the_checkpoints_that_hold_its_model(dashboard, fetch, run, tmp_path, status):
    dashboard.info = {"status": {"interrupted": "STOPPED", "failed": "FAILED"}[status]}
    (run / "result.json").write_text(json.dumps(RESULT | {"status": status}))
    assert f"Its status is {status}" in fetch("--model-only").output
    assert "checkpoints/1/trainer.safetensors" in contents(tmp_path / "out/copy")


def finished(dashboard, run, job):
    """Start a job, and have the dashboard say that it left `run`."""
    running = raygnn.start(job, cluster=dashboard.url)
    tag = dashboard.request["runtime_env"]["env_vars"]["RAYGNN_EVENT_TAG"]
    events = [{"event": "run_folder"}, {"event": "finished", "result": offer.result_checksum(run)}]
    dashboard.log = "".join(f"[raygnn event {tag}] {json.dumps(each | {'path': str(run)})}\n" for each in events)
    return running


def test_wait_takes_no_other_run_for_the_jobs_own(dashboard, run, tmp_path):
    running, other = finished(dashboard, run, {}), {"result.json": json.dumps(RESULT | {"wall_s": 1}).encode()}
    dashboard.unshare()
    write(run, other)
    assert contents(running.wait().path) == FILES and contents(run) == other
    assert running.wait().path.name == running.name and len(dashboard.offers) == 1

    write(tmp_path / "head's own disk/my runs/first", other)
    with pytest.raises(raygnn.InputError, match="A later job has written to"):
        raygnn.fetch(running.name, cluster=dashboard.url, output=tmp_path / "again")


@pytest.mark.parametrize("named", ["mine:make", "os:getpid"])
def test_wait_runs_no_code_that_the_caller_did_not_send(dashboard, run, tmp_path, named):
    write(tmp_path, {"job.yaml": b"model: mine:make", "mine.py": b"def make(): pass"})
    code = b"raise SystemExit('not what was sent')"
    files = {"mine.py": hashlib.sha256(code).hexdigest()} if "mine" in named else {}
    settings = {"import": named, "args": {}, "code": {"files": files}}
    write(run, {"model/model.json": json.dumps(settings).encode(), "model/code/mine.py": code})
    running = finished(dashboard, run, tmp_path / "job.yaml")
    dashboard.unshare()
    with pytest.raises(raygnn.InputError, match="trust_code=True"):
        running.wait().model  # noqa: B018


@pytest.fixture
def proxy(monkeypatch):
    """A proxy that answers every request itself, with its `status`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(self.server.status), self.end_headers(), self.wfile.write(b"<html>\nNo.\n</html>")

        def log_message(self, *_):
            pass

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with HTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        yield proxy
        proxy.shutdown()


@pytest.mark.parametrize(
    ("variable", "scheme", "status"),
    [*(("HTTP_PROXY", "http://", each) for each in (200, 403, 404, 407, 502, None)), ("all_proxy", "", 502)],
)
def test_an_error_behind_a_proxy_names_it_and_the_way_around(fetch, proxy, monkeypatch, variable, scheme, status):
    proxy.status, place = status, f"127.0.0.1:{proxy.server_port if status else 1}"
    monkeypatch.setenv(variable, f"{scheme}me:made-up@{place}")
    refused(done := fetch(), f"through the proxy {scheme}{place}, from {variable}. To bypass it, add 127.0.0.1 to")
    assert "made-up" not in done.output
    monkeypatch.setenv(done.stderr.split()[-1], "127.0.0.1")
    assert fetch().exit_code == 0
    assert "proxy" not in fetch(cluster="http://127.0.0.1:1").stderr


def test_a_proxy_that_fails_while_a_job_runs_is_named(dashboard, proxy, monkeypatch):
    running, proxy.status = raygnn.start({}, cluster=dashboard.url), 504
    monkeypatch.setattr(client, "_OUTAGE_S", 0)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.server_port}")
    with pytest.raises(raygnn.RunError, match=f"may still be running: status 504.*proxy http.*{proxy.server_port}"):
        running.wait()
