"""What the benchmarks share: a cluster to be connected to, and goals that are reported as met or missed."""

import os
import tempfile
from contextlib import contextmanager
from unittest import mock

from tests.support.clusters import Cluster, connected


@contextmanager
def connected_cluster(*nodes):
    """Earlier runs' stores and measurements are out of sight, so every estimate is a first one."""
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, {"XDG_CACHE_HOME": cache}),
        Cluster(*nodes) as cluster,
        connected(cluster),
    ):
        yield cluster


class Goals:
    def __init__(self):
        self.missed = []

    def check(self, met, text):
        print(f"{'met   ' if met else 'MISSED'} {text}", flush=True)
        self.missed += [] if met else [text]

    def exit(self):
        raise SystemExit(f"{len(self.missed)} missed" if self.missed else 0)
