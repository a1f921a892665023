"""The caller's side of `raygnn fetch`: find a Ray job's run folder, and download it through the dashboard.

`offer` is the cluster's side. Nothing that it sends is trusted: not the files' names, nor their sizes.
"""

import io
import os
import re
import shlex
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from urllib.parse import quote

import requests
from pydantic import TypeAdapter
from ray.exceptions import AuthenticationError

from raygnn.jobs.background import offer
from raygnn.jobs.background.channel import TAG_VARIABLE, latest, new_tag, split_log
from raygnn.jobs.background.dashboard import Dashboard
from raygnn.jobs.background.offer import OfferedFile, result_checksum
from raygnn.runs.folder.run_folder import RESULT, check_output, runs_folder
from raygnn.spec.errors import InputError, RunError, counted, excerpt, listing
from raygnn.spec.fields import given_location
from raygnn.spec.units import MB, format_size
from raygnn.storage import atomic, records
from raygnn.storage.folders import LocalFolder

_PERIOD_S, _OFFER_S, _WITHDRAW_S = 0.2, 300, 10
_LONGEST_LISTING = 16 * MB
_PRINTED_FOLDER = re.compile(r"(?:The run folder is|Results are in|The best run is in) ((?:/|\w+://).*)")


@dataclass(frozen=True)
class RemoteRun:
    """Where a run is on a cluster, and how to recognise it."""

    name: str
    """The name for its copy here."""
    path: str
    node: str | None = None
    """The id of the node whose disk it is on, or None for the head."""
    result: str | None = None
    """The checksum of the result.json that its job left, if the job sent that."""
    ended: float | None = None
    """When its job ended, by the cluster's clock."""

    @classmethod
    def find(cls, dashboard: Dashboard, name: str) -> "RemoteRun":
        """`name` is a Ray job's, or the folder's own path or URI on the head."""
        if "://" in name or name.startswith(("/", "~")):
            return cls(Path(name).name, str(given_location(name)) if "://" in name else name)
        if not name.strip(". "):
            raise InputError("Give the name of a Ray job, or the absolute path of a run folder on the cluster's head")
        info = dashboard.ask(lambda job: dashboard.client.get_job_info(quote(job, safe="")), name)
        if info.submission_id is None:
            raise InputError(f"{name} was not submitted, so Ray has no log of it. Give its run's path on the head")
        if not info.status.is_terminal():
            stop = shlex.join(["ray", "job", "stop", "--address", dashboard.address, name])
            raise InputError(f"{name} has not ended yet. Wait for it, or stop it with: {stop}")
        log = dashboard.ask(lambda job: dashboard.client.get_job_logs(quote(job, safe="")), name)
        tag = (info.metadata or {}).get(TAG_VARIABLE)
        events = latest(split_log(log, tag)[1]) if tag else {}
        event = events.get("finished") or events.get("unfinished") or events.get("run_folder") or {}
        # A job from `ray job submit` sends no events, so there is only what it printed.
        paths = ([event["path"]] if event else []) if tag else list(dict.fromkeys(_PRINTED_FOLDER.findall(log)))
        if not paths:
            cause = events.get("failed", {}).get("error") or dashboard.launch_error(info)
            cause = cause or f"Its log ends: {''.join(log.strip().splitlines()[-1:])}"
            raise InputError(f"{name} has {info.status.lower()} without a run folder. {excerpt(cause, 500)}")
        if len(paths) > 1:
            raise InputError(f"{name} made {len(paths)} runs. Fetch each by its path: {listing(paths)}")
        ended = info.end_time and info.end_time / 1000
        return cls(info.submission_id, paths[0], info.driver_node_id, event.get("result"), ended)

    @property
    def default_place(self) -> Path:
        return runs_folder() / (re.sub(r"[^\w.-]+", "-", self.name).strip(".-")[:200] or "run")


def fetch_run(dashboard: Dashboard, run: RemoteRun, place: Path, *, model_only: bool = False) -> None:
    """Copy a run to `place`, which must be new, empty, or an earlier copy of that run. No file there is replaced."""
    check_output(place, "output")
    _check_place(place, run.result or result_checksum(place))
    with _Offer(dashboard, run, model_only).opened() as offered:
        files, folder = offered.files(), LocalFolder(place)
        result = next(file.checksum for file in files if file.name == RESULT)
        _check_place(place, result)
        missing = {at: file for at, file in enumerate(files) if not os.path.lexists(place / file.name)}
        if not missing:
            return
        size = sum(file.size for file in missing.values())
        amount = f"{counted(len(missing), 'file')}, {format_size(size)}"
        with folder.first_contact("output"), atomic.draft_in(folder.drafts) as draft:
            if size > (free := shutil.disk_usage(draft).free):
                raise InputError(f"output: {place} has {format_size(free)} free, for {amount}. Choose another disk")
            print(f"Fetching {run.path} from {dashboard.address} ({amount})", flush=True)
            copy = LocalFolder(draft / "run")
            for position, file in missing.items():
                with (draft / "part").open("wb") as part:
                    offered.download(str(position), part, file.size)
                if LocalFolder(draft).checksum("part") != file.checksum:
                    raise RunError(f"{run.path}/{file.name} changed, or was damaged on its way. Fetch the run again")
                copy.take(file.name, draft / "part")
            _check_place(place, result)
            _move_in(copy.location, [file.name for file in missing.values()], folder)


def _check_place(place: Path, result: str | None) -> None:
    """Raise unless `place` is free, or holds the run whose result.json has this checksum."""
    with (folder := LocalFolder(place)).first_contact("output"):
        names = folder.visible_names()
    if names and (result is None or result_checksum(place) != result):
        holds = "another run" if RESULT in names else listing(names, 3)
        raise InputError(f"output: {place} holds {holds}. Move it away, or choose a folder with raygnn fetch --output")


def _move_in(copy: Path, names: list[str], folder: LocalFolder) -> None:
    """Put the files in place, all at once if the folder is new. One that exists may be a mount point, so it stays."""
    if not folder.location.exists():
        copy.rename(folder.location)
        return
    moved = []
    try:
        for name in sorted(names, key=lambda name: name == RESULT):
            if folder.contains(name) and not os.path.lexists(folder.location / name):
                moved.append(name)
                folder.take(name, copy / name)
    except BaseException:
        for name in moved:
            folder.delete(name)
        raise


class _Offer:
    """The Ray job that offers a run's files."""

    def __init__(self, dashboard: Dashboard, run: RemoteRun, model_only: bool) -> None:
        self._dashboard, self._client, self._run, self._tag = dashboard, dashboard.client, run, new_tag()
        self._job, self._node, self._folder = f"raygnn-fetch-{self._tag}", "", ""
        self._end = time.monotonic() + _OFFER_S
        known = {"--result": run.result, "--ended": run.ended}
        self._options = [f"{key}={value}" for key, value in known.items() if value] + ["--model-only"] * model_only

    @contextmanager
    def opened(self) -> Iterator["_Offer"]:
        """Run the job for the block, on the node that has the run."""
        try:
            self._dashboard.submit(
                entrypoint=shlex.join(["raygnn", offer.COMMAND, *self._options, "--", self._tag, self._run.path]),
                submission_id=self._job,
                entrypoint_label_selector=self._run.node and {"ray.io/node-id": self._run.node},
            )
            self._wait_until_offered()
            yield self
        finally:
            self._withdraw()

    def files(self) -> list[OfferedFile]:
        self.download(offer.LISTING, text := io.BytesIO(), _LONGEST_LISTING)
        files = []
        if record := records.decode(text.getvalue(), offer.LISTING_FORMAT):
            records.check_version(f"The list of files from {self._dashboard.address}", record, offer.LISTING_VERSION)
            with suppress(ValueError):
                files = TypeAdapter(list[OfferedFile]).validate_python(record.get("files"))
        names, size = {file.name for file in files}, sum(abs(file.size) for file in files)
        if RESULT not in names or len(files) > min(len(names), offer.MOST_FILES) or size > offer.MOST_BYTES:
            raise RunError(f"{self._dashboard.address} sent a damaged list of files. Fetch the run again")
        # Hidden names are refused too: raygnn would act on a journal among them.
        for name in sorted(name for name in names if not re.fullmatch(r"([^./\0][^/\0]*/)*[^./\0][^/\0]*", name)):
            raise RunError(f"{self._dashboard.address} offered {excerpt(name)!r}, which is no file of a run folder")
        self._end = time.monotonic() + offer.lifetime_s(files)
        return files

    def download(self, name: str, file: IO[bytes], most_bytes: int) -> None:
        """Write an offered file to `file`. After an outage, it starts again."""

        def attempt(job: str) -> None:
            file.seek(0), file.truncate()
            left_s = max(self._end - time.monotonic(), 1)
            for block in self._dashboard.log_file(self._node, f"{self._folder}/{name}", left_s):
                if file.tell() + len(block) > most_bytes:
                    raise RunError(f"A file in {self._run.path} has grown during the fetch. Fetch the run again")
                if time.monotonic() > self._end:
                    raise RunError(f"Fetching {self._run.path} is too slow. Pass --model-only, or use rsync")
                file.write(block)

        self._dashboard.ask(attempt, self._job)

    def _wait_until_offered(self) -> None:
        ask = self._dashboard.ask
        while time.monotonic() < self._end:
            info = ask(self._client.get_job_info, self._job)
            log, sent = split_log(ask(self._client.get_job_logs, self._job), self._tag)
            events = latest(sent)
            if "failed" in events:
                raise InputError(f"On {self._dashboard.address}: {events['failed']['error']}")
            if info.status.is_terminal():
                raise RunError(
                    self._dashboard.launch_error(info)
                    or f"{self._dashboard.address} could not offer {self._run.path}. Check that the same release of "
                    f"raygnn runs there as here. It said: {''.join(log.strip().splitlines()[-1:])}"
                )
            if "offered" in events and info.driver_node_id:
                self._node, self._folder = info.driver_node_id, events["offered"]["folder"]
                self._end = time.monotonic() + _OFFER_S
                return
            time.sleep(_PERIOD_S)
        raise RunError(
            f"Waited {_OFFER_S} s for {self._dashboard.address} to offer {self._run.path}. If the job's node is gone "
            "and the head has that folder, fetch it by its path"
        )

    def _withdraw(self) -> None:
        """Stop the job. If that fails, it ends by itself.

        It is not deleted: Ray's monitor, which looks once a second, would list it again as failed.
        """
        end = time.monotonic() + _WITHDRAW_S
        with suppress(requests.RequestException, AuthenticationError):
            self._client.stop_job(self._job)
            while not self._client.get_job_status(self._job).is_terminal() and time.monotonic() < end:
                time.sleep(_PERIOD_S)
