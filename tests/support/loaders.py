"""Actors with a start-up peak, for the launcher. They import nothing heavy."""

import asyncio
import mmap
import os
import time
from pathlib import Path

import ray

MB = 2**20


class Loader:
    """Holds `spike_mb` more for `seconds`, and notes when. With `pairs_in`, the second waits there for the third."""

    def __init__(self, spike_mb, seconds, die_once=None, pairs_in=None):
        self._began = time.time()
        spike = b"x" * (spike_mb * MB)
        if die_once and not Path(die_once).exists():
            Path(die_once).touch()
            os.kill(os.getpid(), 9)
        if pairs_in:
            Path(pairs_in, str(os.getpid())).touch()
            while len(list(Path(pairs_in).iterdir())) == 2:
                time.sleep(0.05)
        time.sleep(max(0, self._began + seconds - time.time()))
        del spike
        self._ended = time.time()

    def span(self):
        return self._began, self._ended

    def meet(self):
        self._met = time.time()

    def met(self):
        return self._met

    def never(self):
        time.sleep(600)


def most_at_once(spans):
    return max(sum(began <= moment < ended for began, ended in spans) for moment, _ in spans)


class Spiker:
    """Its whole process rises to `peak_mb` for `seconds`, and settles at `settled_mb`."""

    def __init__(self, peak_mb, seconds, settled_mb, barrier, sleep_s=0, line_up=False):
        self._barrier = barrier
        time.sleep(sleep_s)
        if line_up:
            self.join()
        self._began = time.time()
        self._kept = _fill_up_to(settled_mb - 2)
        spike = _fill_up_to(peak_mb - 2)
        time.sleep(max(0, self._began + seconds - time.time()))
        spike.close()

    def began(self):
        return self._began

    def join(self):
        ray.get(self._barrier.wait.remote(), timeout=600)


class Barrier:
    def __init__(self, parties):
        self._barrier = asyncio.Barrier(parties)

    async def wait(self):
        await self._barrier.wait()


def _fill_up_to(size_mb):
    """Huge pages, where there are any, keep the time spent on page faults out of the schedule."""
    own = 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])
    block = mmap.mmap(-1, max(1, size_mb * MB - own), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    block.madvise(mmap.MADV_HUGEPAGE)
    block[:: mmap.PAGESIZE] = b"x" * -(-len(block) // mmap.PAGESIZE)
    return block
