"""A stand-in for Ray's dashboard, with one training job and any number of the jobs that `raygnn fetch` sends."""

import io
import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import ray

from raygnn.jobs.background import offer
from raygnn.spec.errors import InputError
from tests.support.clusters import TOKEN


class MockDashboard(HTTPServer):
    """`log` and `info` are the training job's. `alter(name, data)` may change each file that is served."""

    def __init__(self, head):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.head, self._disk, self.logs = f"http://127.0.0.1:{self.server_port}", head, head, head / "logs"
        self.sent, self.request, self.log, self.info = None, {}, "", {"status": "SUCCEEDED"}
        self.offers, self.alter = {}, lambda name, data: data

    def run_as_ray_would(self):
        """Run the submitted command in a copy of its working folder, and serve its log and its status."""
        self.package.extractall(folder := self.head / "runtime_resources/working_dir_files/job")
        command = [sys.executable, "-m", *shlex.split(self.request["entrypoint"])]
        env = os.environ | self.request["runtime_env"]["env_vars"] | {"PYTHONUNBUFFERED": "1"}
        env |= {"HOME": str(self.head), "XDG_CACHE_HOME": str(self.head / "cache")}
        done = subprocess.run(
            command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=300
        )
        shutil.rmtree(folder)
        self.log = done.stdout.decode()
        self.info = {"status": "FAILED" if done.returncode else "SUCCEEDED", "driver_exit_code": done.returncode}

    def unshare(self):
        """Move the head's files away from the paths that its jobs report."""
        self._disk = self.head.rename(self.head.with_name("head's own disk"))
        self.logs = self._disk / "logs"

    def start_offer(self, request):
        *options, _, tag, path = shlex.split(request["entrypoint"])[2:]
        options = dict(each.partition("=")[::2] for each in options)
        wanted = "--model-only" in options, options.get("--result", ""), float(options.get("--ended", 0))
        run, stack = path if "://" in path else self._disk / Path(path).relative_to(self.head), ExitStack()
        try:
            event = {"event": "offered", "folder": stack.enter_context(offer.linked(run, self.logs, *wanted))[0].name}
        except InputError as error:
            event = {"event": "failed", "error": str(error)}
        log = f"[raygnn event {tag}] {json.dumps(event)}\n"
        self.offers[request["submission_id"]] = {"log": log, "status": "RUNNING", "stop": stack.close, **request}


class _Handler(BaseHTTPRequestHandler):
    def answer(self, status, value):
        self.send_response(status), self.end_headers()
        self.wfile.write(value if isinstance(value, bytes) else json.dumps(value).encode())

    @property
    def offer(self):
        return self.server.offers.get(self.path.removeprefix("/api/jobs/").partition("/")[0])

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        if self.headers["Authorization"] != f"Bearer {TOKEN}" and "Basic" not in str(self.headers["Authorization"]):
            return self.answer(401, {})
        if url.path == "/api/v0/logs/file":
            name = dict(parse_qsl(url.query))["filename"]
            data = server.alter(Path(name).name, (server.logs / name).read_bytes())
            return self.answer(502 if data is None else 200, data)
        if self.path.endswith("/logs"):
            return self.answer(200, {"logs": self.offer["log"] if self.offer else server.log})
        if "/api/jobs/" in self.path:
            if (info := {"status": self.offer["status"]} if self.offer else server.info) is None:
                return self.answer(404, {})
            job = {"submission_id": Path(self.path).name, "metadata": server.request.get("metadata")}
            return self.answer(200, {"type": "SUBMISSION", "entrypoint": "", "driver_node_id": "n", **job, **info})
        self.answer(404 if "packages" in self.path else 200, {"version": "4", "ray_version": ray.__version__})

    def do_PUT(self):
        self.server.package = zipfile.ZipFile(io.BytesIO(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.sent = sorted(self.server.package.namelist())
        self.answer(200, {})

    def do_POST(self):
        if self.offer:
            self.offer["stop"]()
            self.offer["status"] = "STOPPED"
            return self.answer(200, {"stopped": True})
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if offer.COMMAND in request["entrypoint"]:
            self.server.start_offer(request)
        else:
            self.server.request = request
        self.answer(200, {"job_id": "a", "submission_id": "a"})

    def log_message(self, *_):
        pass
