"""The cluster's side of `raygnn fetch`: a short Ray job that makes a run's files readable through the dashboard.

The dashboard's logs API is the only one that serves files. It serves those in a node's log folder, and follows links
there. So this job puts a link to each of the run's files in a hidden folder among the logs, lists them with their
checksums, and waits until the caller stops it. Nothing is printed, only a run in a bucket is copied, and the folder
goes when the job ends.
"""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from raygnn.jobs.background.channel import EventSender
from raygnn.runs.folder.run_folder import CHECKPOINTS, MODEL, REPORT, RESULT, SPEC, UNFINISHED, read_result
from raygnn.spec.errors import InputError, RunError, counted
from raygnn.spec.fields import given_location
from raygnn.spec.units import GB, KB, format_size
from raygnn.storage import records
from raygnn.storage.atomic import draft_in
from raygnn.storage.folders import Folder, LocalFolder, Location
from raygnn.storage.locations import open_folder
from raygnn.storage.locks import try_lock

COMMAND = "offer-run"
LISTING, LISTING_FORMAT, LISTING_VERSION = "files.json", "raygnn-offer", 1
MOST_BYTES, MOST_FILES = 2 * GB, 10_000
_CLOCK_SLACK_S = 2


@dataclass(frozen=True)
class OfferedFile:
    """An entry of the listing. Its link is named after its position there."""

    name: str
    size: int
    checksum: str


def lifetime_s(files: list[OfferedFile]) -> float:
    """Return how long an offer lasts if its caller has died: long enough for a link of 200KB/s."""
    return 600 + len(files) + sum(file.size for file in files) / (200 * KB)


def result_checksum(run: Location) -> str | None:
    """Return the checksum of a run's result.json, which tells it from any other run, or None if that is unreadable."""
    with suppress(OSError, InputError, RunError):
        return open_folder(run).checksum(RESULT)
    return None


def offer(path: str, sender: EventSender, *, model_only: bool, result: str, ended: float) -> None:
    """Offer a run until this process is stopped."""
    logs = Path("/proc/self/fd/1").resolve().parent  # Ray sends a job's output to a file in the node's log folder.
    with suppress(KeyboardInterrupt), linked(given_location(path), logs, model_only, result, ended) as (links, files):
        sender.send("offered", folder=links.name)
        time.sleep(lifetime_s(files))


@contextmanager
def linked(
    run: Location, logs: Path, model_only: bool, result: str, ended: float
) -> Iterator[tuple[Path, list[OfferedFile]]]:
    """Yield a folder in `logs` that has the links and the listing until the block ends, and the listed files.

    The run must be the one that a job left: with the checksum `result`, or else not written since the time `ended`.
    """
    folder = open_folder(run)
    names = _choose(folder, read_result(run)["status"], model_only)
    with draft_in(logs) as links, folder.fetched(names) as local:
        with _without_writer(run) if isinstance(run, Path) else nullcontext():
            _check_same(run, result, ended)
            files = [OfferedFile(x, (local / x).stat().st_size, LocalFolder(local).checksum(x)) for x in names]
        for position, name in enumerate(names):
            (links / str(position)).symlink_to(local / name)
        listing = {"format": LISTING_FORMAT, "version": LISTING_VERSION, "files": list(map(asdict, files))}
        (links / LISTING).write_bytes(records.encode(listing))
        yield links, files


def _choose(folder: Folder, status: str, model_only: bool) -> list[str]:
    """Return the names of the files to offer. Raise if they are past the limits."""
    whole = {name: size for name, size in sorted(folder.sizes().items()) if "/." not in f"/{name}"}
    if isinstance(folder.location, Path):
        whole = {name: size for name, size in whole.items() if (folder.location / name).is_file()}
    for_model = {RESULT, SPEC, REPORT, MODEL, *[UNFINISHED, CHECKPOINTS] * (status != "succeeded")}
    model = {name: size for name, size in whole.items() if name.partition("/")[0] in for_model}

    def fits(sizes: dict[str, int]) -> bool:
        return len(sizes) <= MOST_FILES and sum(sizes.values()) <= MOST_BYTES

    if fits(sizes := model if model_only else whole):
        return list(sizes)
    remedy = f"Copy it from {socket.gethostname()} with rsync or kubectl cp"
    remedy = remedy if isinstance(folder.location, Path) else "Get access to that bucket"
    if fits(model):
        remedy += f", or fetch its model ({format_size(sum(model.values()))}) with raygnn fetch --model-only"
    raise InputError(
        f"{'The model of ' * model_only}{folder} takes {format_size(sum(sizes.values()))} in "
        f"{counted(len(sizes), 'file')}, and the limit for fetching is {format_size(MOST_BYTES)} and "
        f"{MOST_FILES:,} files. {remedy}"
    )


@contextmanager
def _without_writer(run: Path) -> Iterator[None]:
    """Keep jobs from writing to the run during the block. Later changes show in the checksums."""
    if (lock := try_lock(run, shared=True)) is None:
        raise InputError(f"A job is writing to {run}. Wait for it to end, or stop it")
    try:
        yield
    finally:
        lock.release()


def _check_same(run: Location, result: str, ended: float) -> None:
    if result:
        has_changed = result_checksum(run) != result
    else:
        has_changed = bool(ended and isinstance(run, Path) and (run / RESULT).stat().st_mtime > ended + _CLOCK_SLACK_S)
    if has_changed:
        raise InputError(
            f"A later job has written to {run}. To fetch what is there now, give that path instead of the job's name"
        )
