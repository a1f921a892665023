"""Fixtures for tests that hold both on a local disk and in a bucket, and ways to make either fail."""

import subprocess
import sys
import time
import uuid

import pytest

from raygnn.storage.locations import open_folder
from tests.support.bucket_servers import serving_gcs, serving_s3
from tests.support.fake_bucket import FakeBucket


@pytest.fixture(scope="session")
def s3_server():
    with serving_s3() as server:
        yield server


@pytest.fixture(scope="session")
def gs_server():
    with serving_gcs() as server:
        yield server


def _folder_on(server, monkeypatch):
    """One that does not exist yet, where leases run five times as fast as usual, and retries do not pause."""
    from raygnn.storage.buckets import clients, lease  # Tests on local disks need no obstore.

    for name, value in server.settings.items():
        monkeypatch.setenv(name, value)
    for name in ("RENEW_S", "EXPIRY_S"):
        monkeypatch.setattr(lease, name, getattr(lease, name) / 5)
    for name in ("PATIENT", "BRIEF"):
        monkeypatch.setattr(clients, name, clients.Timeouts(silence_s=60, retry_s=60, backoff_s=0.001))
    return open_folder(f"{server.uri}/{uuid.uuid4().hex}/a place")


@pytest.fixture
def bucket(s3_server, monkeypatch):
    return _folder_on(s3_server, monkeypatch)


@pytest.fixture(params=["s3", pytest.param("gs", marks=pytest.mark.slow)])
def server(request):
    """A bucket's server in this process, which is quick to start and can be made to fail."""
    with FakeBucket(request.param) as server:
        yield server


@pytest.fixture
def remote(server, monkeypatch):
    """A folder on `server`. Its leases are renewed only when a test asks."""
    from raygnn.storage.buckets import lease

    folder = _folder_on(server, monkeypatch)
    monkeypatch.setattr(lease.Lease, "_keep_renewing", lambda _: None)
    monkeypatch.setattr(lease, "RENEW_S", 0.01)
    monkeypatch.setattr(lease, "EXPIRY_S", 0.01)
    return folder


@pytest.fixture(params=["local", *(pytest.param(scheme, marks=pytest.mark.slow) for scheme in ("s3", "gs"))])
def place(request, tmp_path, monkeypatch):
    if request.param == "local":
        return open_folder(tmp_path / "a place")
    return _folder_on(request.getfixturevalue(f"{request.param}_server"), monkeypatch)


def contents(folder):
    return {name: folder.read(name) for name in folder.sizes()}


def eventually(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def child(code, folder, **options):
    """Start Python on `code`, which finds the same place as `folder`."""
    start = (
        "import os, signal, sys; from pathlib import PosixPath; from raygnn.storage.locations import open_folder\n"
        f"folder = open_folder({folder.location!r})\n"
    )
    return subprocess.Popen([sys.executable, "-c", start + code], text=True, **options)


def on_small_disk(code, path):
    """Run `code` where `path`, which it finds as `sys.argv[1]`, is a disk of 256KB. Return what it prints."""
    script = 'mount -t tmpfs -o size=256k tmpfs "$0" && exec "$@"'
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, path]
    try:
        subprocess.run([*mounted, "true"], check=True, capture_output=True, timeout=30)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this user may not mount a tmpfs")
    return subprocess.check_output([*mounted, sys.executable, "-c", code, path], text=True, timeout=60)
