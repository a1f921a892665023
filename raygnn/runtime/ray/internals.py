"""All that raygnn uses of Ray's private APIs. Check this module when Ray is upgraded."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants, services, state, utils
from ray._private.accelerators import NvidiaGPUAcceleratorManager
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.resource_isolation_config import ResourceIsolationConfig
from ray._raylet import AuthenticationTokenLoader, GcsClient  # type: ignore[attr-defined]
from ray.exceptions import RayError

_PRESTART = "--num_prestart_python_workers="
_QUICK_LOOKS_S = 10


def address_from_ray_start() -> str | None:
    """Return the address that `ray start` last wrote on this machine. Its cluster may have ended."""
    return utils.read_ray_address() or None


def draining_nodes() -> set[str]:
    return set(state.state.get_draining_nodes())


def unreserved_resources() -> Mapping[str, Mapping[str, float]]:
    return dict(state.available_resources_per_node())


def has_autoscaler() -> bool:
    """Tell whether Ray's cluster launcher or KubeRay made this cluster. Ray does not say how far it may grow."""
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    with suppress(RayError):
        nodes = get_cluster_resource_state(GcsClient(ray.get_runtime_context().gcs_address)).node_states
        return any(node.instance_id for node in nodes)
    return False


def count_gpus() -> int:
    """Return how many GPUs a node of Ray's would have here."""
    gpus = NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()
    visible = NvidiaGPUAcceleratorManager.get_current_process_visible_accelerator_ids()
    return gpus if visible is None else min(gpus, len(visible))


def ensure_token() -> None:
    """Load the token that Ray's processes authenticate with, or create one in the home folder."""
    ensure_token_if_auth_enabled()


def forget_token() -> None:
    """A process otherwise reads its token only once."""
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def on_loopback() -> Iterator[None]:
    """Have Ray take this machine's address to be 127.0.0.1. It read that setting when it was imported."""
    with mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


class HeadNode(Node):
    """What `ray.init()` starts, without the autoscaler's process, and with the dashboard left until it is asked for."""

    def __init__(self, memory: int, object_store: int, workers: int) -> None:
        """Ray starts this many `workers` ahead, instead of one for each core."""
        start_ray_process, get_node = services.start_ray_process, services.get_node

        def start_process(command: list[str], *args: Any, **kwargs: Any) -> Any:
            command = [f"{_PRESTART}{workers}" if word.startswith(_PRESTART) else word for word in command]
            return start_ray_process(command, *args, **kwargs)

        def get_node_soon(*args: Any) -> Any:
            """Ray's own wait for the raylet looks only once a second."""
            end = time.monotonic() + _QUICK_LOOKS_S
            while not self.get_gcs_client().get_all_node_info() and time.monotonic() < end:
                time.sleep(0.02)
            return get_node(*args)

        settings = RayParams(
            memory=memory,
            object_store_memory=object_store,
            no_monitor=True,
            dashboard_host="127.0.0.1",
            dashboard_port=None,
            resource_isolation_config=ResourceIsolationConfig(enable_resource_isolation=False),
            _system_config={"enable_worker_prestart": True},  # type: ignore[dict-item]
        )
        with (
            mock.patch.multiple(services, start_ray_process=start_process, get_node=get_node_soon),
            # raygnn requires those packages, and importing them to check takes almost half a second.
            mock.patch.object(utils, "get_dashboard_dependency_error", lambda: None),
        ):
            super().__init__(settings, head=True, shutdown_at_exit=False, ray_init_cluster=True)

    def start_api_server(self, **options: Any) -> None:
        return

    def start_dashboard(self) -> str | None:
        """Return its host and port once it is up, or None if it could not start."""
        super().start_api_server(include_dashboard=None, raise_on_failure=False)
        return self.webui_url or None
