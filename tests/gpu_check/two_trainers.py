"""Whole jobs on Ray with two NCCL trainers on one GPU, one of which is killed.

That is `raygnn check` on two Ray nodes which each offer the same GPU. NCCL refuses two ranks on one GPU of one host, so
each node tells it that it is a host of its own.
"""

import os
import subprocess
import sys
from unittest import mock

from raygnn.spec.units import GB
from tests.support.clusters import Cluster

if __name__ == "__main__":
    device = sys.argv[1]
    node = ["--num-cpus=2", f"--num-gpus={int(device == 'cuda')}", f"--memory={12 * GB}"]
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    with Cluster(node, head_env={"NCCL_HOSTID": "first"}, forking=False) as cluster:
        with mock.patch.dict(os.environ, NCCL_HOSTID="second"):
            cluster.add_node(node)
        check = [sys.executable, "-m", "raygnn", "check", f"resources.device={device}", "resources.trainers=2"]
        raise SystemExit(subprocess.call(check, env=os.environ | cluster.settings))
