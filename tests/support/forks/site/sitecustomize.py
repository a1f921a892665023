"""With this folder on `PYTHONPATH`, raygnn's own cluster starts its workers with `client.py`, and no dashboard."""

import sys

if any("raygnn.runtime.ray.head_main" in each for each in sys.orig_argv):
    from ray._private import node, ray_constants

    ray_constants.SETUP_WORKER_FILENAME = __file__.replace("site/sitecustomize.py", "client.py")
    node.Node.start_api_server = lambda *_, **__: None
