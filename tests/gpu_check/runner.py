"""Runs each part of `make gpu-check` as a process with a deadline, and keeps the JSON file up to date."""

import json
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

_FIGURES = "figures: "
_LINES_KEPT, _LINES_SHOWN = 400, 25


def report(**figures):
    """In a part's process, add to its entry in the JSON file. What it has reported counts even if it fails later."""
    print(_FIGURES + json.dumps(figures), flush=True)


def reported(lines):
    figures = {}
    for line in (each for each in lines if each.startswith(_FIGURES)):
        with suppress(ValueError):  # The process was killed in the middle of the line.
            figures |= json.loads(line.removeprefix(_FIGURES))
    return figures


@dataclass(frozen=True)
class Part:
    name: str
    command: list[str]
    ends_by_s: float
    """Counted from the start of the whole check, so a part gets the time that earlier ones did not use."""
    read: Callable[[list[str]], dict] = reported
    """Returns the figures in the lines of its output."""


class Runner:
    """Several threads may `run` parts. Leaving the `with` block ends those that are still running."""

    def __init__(self, file, header, stretch=1.0):
        self._file, self._stretch, self._began = file, stretch, time.monotonic()
        self.results, self._lock, self._processes, self._is_closed = {}, threading.RLock(), [], False
        self._document = {**header, "status": "unfinished", "seconds": 0, "goals": [], "parts": self.results}
        file.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with self._lock:
            self._is_closed = True
            for process in self._processes:
                _kill(process)

    def run(self, part):
        """Run a part, record it, and tell whether it passed."""
        began = time.monotonic()
        left_s = self._began + self._stretch * part.ends_by_s - began
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            with self._lock:
                if self._is_closed:
                    return False
                self._record(part.name, {"status": "running"})
                process = subprocess.Popen(part.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
                self._processes.append(process)
            try:
                status = "failed" if process.wait(max(0, left_s)) else "passed"
            except subprocess.TimeoutExpired:
                status = "timed out"
                _kill(process)
            log.seek(0)
            lines = log.read().splitlines()
        seconds, figures = round(time.monotonic() - began, 1), part.read(lines)
        output = [line for line in lines if not line.startswith(_FIGURES)]
        self._record(part.name, {"status": status, "seconds": seconds, **figures, "output": output[-_LINES_KEPT:]})
        shown = [] if status == "passed" else output[-_LINES_SHOWN:]
        print("\n    ".join([f"{part.name}: {status} after {seconds:g} s", *shown]), flush=True)
        return status == "passed"

    def finish(self, goals):
        """Record and print the goals. Tell whether every part passed, and no goal was missed."""
        failed = [name for name, result in self.results.items() if result["status"] != "passed"]
        has_passed = not failed and all(goal["met"] is not False for goal in goals)
        self._document |= {"status": "passed" if has_passed else "failed", "goals": goals}
        self._write()
        for goal in goals:
            print({True: "met   ", False: "MISSED", None: "      "}[goal["met"]], goal["text"])
        print(f"Failed: {', '.join(failed)}." if failed else "Every part ran.", f"The results are in {self._file}")
        return has_passed

    def _record(self, name, result):
        with self._lock:
            self.results[name] = result
            self._write()

    def _write(self):
        self._document["seconds"] = round(time.monotonic() - self._began, 1)
        draft = self._file.with_suffix(".part")
        draft.write_text(json.dumps(self._document, indent=1) + "\n")
        draft.replace(self._file)


def _kill(process):
    """Kill a process and its descendants. Ray's have sessions of their own, so a signal to the group misses them."""
    if process.poll() is None:
        with suppress(psutil.Error):
            for each in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    each.kill()
        process.kill()
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
