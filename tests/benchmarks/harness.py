"""What the benchmarks share: a cluster to be connected to, and goals that are reported as met or missed."""

import os
import tempfile
from contextlib import contextmanager
from unittest import mock

import ray

from tests.support.clusters import Cluster


@contextmanager
def connected_cluster(*nodes):
    """Earlier runs' stores and measurements are out of sight, so every estimate is a first one."""
    with (
        tempfile.TemporaryDirectory() as cache,
        Cluster(*nodes) as cluster,
        mock.patch.dict(os.environ, {**cluster.settings, "XDG_CACHE_HOME": cache}),
        mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        ray.init(address=cluster.address, logging_level="ERROR")
        try:
            yield
        finally:
            ray.shutdown()


class Goals:
    def __init__(self):
        self.missed = []

    def check(self, met, text):
        print(f"{'met   ' if met else 'MISSED'} {text}", flush=True)
        self.missed += [] if met else [text]

    def exit(self):
        raise SystemExit(f"{len(self.missed)} missed" if self.missed else 0)
