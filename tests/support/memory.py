"""Measure what some code allocates, and how much of a store's files it keeps resident."""

import re
import tracemalloc
from pathlib import Path


def peak_of(work):
    """Return the most bytes that Python and NumPy had allocated for `work` at one time."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def resident(folder):
    """Return the resident bytes of this process's mappings of files in `folder`."""
    mappings = rf"{re.escape(str(folder))}.*\n(?:.*\n)*?Rss: +(\d+) kB"
    return 1024 * sum(map(int, re.findall(mappings, Path("/proc/self/smaps").read_text())))
