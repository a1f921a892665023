"""Every use of Ray's private APIs. Check this module when Ray is upgraded.

Each name is imported where it is used, so a Ray release that changes one affects only the function that needs it.
"""

import functools
import logging
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from unittest import mock

import ray
from ray.actor import ActorClass
from ray.exceptions import RayError

from raygnn.runtime.node.gpus import visible_gpus
from raygnn.runtime.ray.head import address_file
from raygnn.spec.errors import RunError

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient

_TESTED_RELEASE = "2.61"
_SIGNS_OF_A_CHANGE = ImportError, AttributeError, TypeError
_PRESTART = "--num_prestart_python_workers="
_QUICK_LOOKS_S = 10
_NO_QUEUE = "waiting jobs start in no particular order"
_DASHBOARD_PACKAGES = "aiohttp", "aiohttp_cors", "grpc", "opencensus", "opentelemetry", "prometheus_client"


def address_from_ray_start() -> str | None:
    """Return the address that `ray start` last wrote on this machine. Its cluster may have ended."""
    with _warn_if_changed("it may not find a cluster unless RAY_ADDRESS names it"):
        from ray._private.utils import read_ray_address

        return read_ray_address() or None
    with suppress(OSError):
        return address_file().read_text().strip() or None
    return None


def is_client() -> bool:
    """Tell whether this process is connected through Ray Client."""
    with _warn_if_changed("it cannot refuse Ray Client (ray://), over which it does not work"):
        from ray.util.client import ray as client

        return bool(client.is_connected())
    return False


def draining_nodes() -> set[str]:
    with _warn_if_changed("it leaves a draining node only when that node has ended"):
        from ray._private.state import state

        return set(state.get_draining_nodes())
    return set()


def unreserved_resources() -> Mapping[str, Mapping[str, float]]:
    with _warn_if_changed("it plans as if no other job had reserved anything"):
        from ray._private.state import available_resources_per_node

        return dict(available_resources_per_node())
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


SEARCH_LABEL = "raygnn/search"
"""Tune cannot name the groups of actors that it reuses. So a trial's bundle asks for a node whose label of this key is
not its search's name. Every node is such a node, and other jobs can read whose the bundle is."""


def granted_bundles() -> list[tuple[str, str, dict[str, float]]]:
    """Return the group's name, the node and the resources of each bundle that is reserved.

    Ray's public table would also decode the last thousand groups that have been removed.
    """
    with _warn_if_changed("it takes other raygnn jobs for other programs, and does not wait for their cores"):
        from ray._private.state import state
        from ray.core.generated.gcs_pb2 import PlacementGroupTableData as Group  # type: ignore[attr-defined]

        groups = map(Group.FromString, state._connect_and_get_accessor().get_placement_group_table())
        return [
            (group.name or _named_by_label(bundle.label_selector), bundle.node_id.hex(), dict(bundle.unit_resources))
            for group in groups
            if group.state != Group.REMOVED
            for bundle in group.bundles
            if bundle.node_id
        ]
    return []


def _named_by_label(selector: Mapping[str, str]) -> str:
    return f"{selector[SEARCH_LABEL].removeprefix('!')} trainer" if SEARCH_LABEL in selector else ""


def kv_read(namespace: str, prefix: str) -> dict[str, str]:
    """Return the entries of the GCS's key-value store whose keys begin with `prefix`."""
    with _warn_if_changed(_NO_QUEUE):
        from ray.experimental.internal_kv import internal_kv_get_gcs_client

        client, space = internal_kv_get_gcs_client(), namespace.encode()
        keys = client.internal_kv_keys(prefix.encode(), space)
        found = client.internal_kv_multi_get(keys, space) if keys else {}
        return {key.decode(): value.decode() for key, value in found.items()}
    return {}


def kv_write(namespace: str, key: str, value: str | None) -> None:
    """Set a key of the GCS's key-value store, or with None delete it."""
    with _warn_if_changed(_NO_QUEUE):
        from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_put

        if value is None:
            _internal_kv_del(key, namespace=namespace)
        else:
            _internal_kv_put(key, value, namespace=namespace)


def is_worker() -> bool:
    """Tell whether this process runs a Ray task or actor."""
    with _warn_if_changed("a job does not use the CPUs of the task, actor or Tune trial that calls it"):
        from ray._private.worker import WORKER_MODE, global_worker

        return bool(global_worker.mode == WORKER_MODE)
    return False


def has_autoscaler() -> bool:
    """Tell whether Ray's cluster launcher or KubeRay made this cluster. Ray does not say how far it may grow."""
    with (
        _warn_if_changed("a job that does not fit yet is refused, even if an autoscaler could add nodes"),
        suppress(RayError),
    ):
        from ray._raylet import GcsClient  # type: ignore[attr-defined]
        from ray.autoscaler.v2.sdk import get_cluster_resource_state

        nodes = get_cluster_resource_state(GcsClient(ray.get_runtime_context().gcs_address)).node_states
        return any(node.instance_id for node in nodes)
    return False


def gcs_is_silent(timeout_s: float) -> bool:
    """Ask the GCS for a sign of life. Unlike Ray's public calls, this leaves no request behind if there is none."""
    with _warn_if_changed("Ray may end this process a minute after its head has died"):
        from ray._private.worker import global_worker

        try:
            if ray.is_initialized():
                global_worker.gcs_client.check_alive([], timeout=timeout_s)  # type: ignore[attr-defined]
        except RayError:
            return True
    return False


def count_gpus() -> int:
    """Return how many GPUs a node of Ray's would have here."""
    with _warn_if_changed("it counts GPUs without Ray"):
        from ray._private.accelerators import NvidiaGPUAcceleratorManager

        gpus = NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()
        visible = NvidiaGPUAcceleratorManager.get_current_process_visible_accelerator_ids()
        return gpus if visible is None else min(gpus, len(visible))
    return len(visible_gpus())


def unwrap_actor_class(cls: Any) -> tuple[Any, dict[str, Any]]:
    """Return the plain class under `@ray.remote`, and that decorator's options. Anything else has no options."""
    if isinstance(cls, ActorClass):
        with _warn_if_changed("raygnn.launch takes only plain classes, without @ray.remote"):
            wrapped: Any = cls
            return wrapped.__ray_actor_class__, dict(wrapped._default_options)
    return cls, {}


def kept_from_driver(text: str) -> str:
    """Return lines for an actor's log that Ray will not print in the driver's too, as it does all others.

    Its log monitor takes a line with this prefix for a task's name, which it does not use for an actor.
    """
    return "".join(f":task_name: {line}\n" for line in text.split("\n"))


def name_output(name: str) -> None:
    """Have Ray put `name`, instead of this actor's `repr`, before what it prints."""
    for stream in (sys.stdout, sys.stderr):
        print(f":actor_name:{name}", file=stream, flush=True)


def ensure_token() -> None:
    """Load the token that Ray's processes authenticate with, or create one in the home folder."""
    with _for_own_cluster():
        from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

        ensure_token_if_auth_enabled()


def forget_token() -> None:
    """Make Ray read its authentication token again. A process otherwise reads it only once."""
    with _warn_if_changed("a second run in this process may be refused for its token"):
        from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

        AuthenticationTokenLoader.instance().reset_cache()


def jobs_client(address: str, timeouts_s: tuple[float, float]) -> "JobSubmissionClient":
    """Return a client of the Jobs API that has timeouts, unlike Ray's, and raises `HTTPError` for a bad status."""
    import requests
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        def _do_request(self, *args: Any, **kwargs: Any) -> Any:
            return super()._do_request(*args, **{"timeout": timeouts_s, **kwargs})

        def _raise_error(self, r: Any) -> None:
            raise requests.HTTPError(f"status {r.status_code}: {r.text}", response=r)

    return Client(address)


def get_stream(client: "JobSubmissionClient", path: str, query: Mapping[str, Any]) -> Any:
    """Begin a GET of any of the dashboard's paths, with the client's token and timeouts, and return the response."""
    response = client._do_request("GET", path, params=query, stream=True)
    if not response.ok:
        client._raise_error(response)
    return response


@contextmanager
def on_loopback() -> Iterator[None]:
    """Have Ray take this machine's address to be 127.0.0.1. It read that setting when it was imported."""
    with ExitStack() as stack:
        with _for_own_cluster():
            from ray._private import ray_constants

            stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        yield


class HeadNode:
    """A Ray head node, as `ray.init()` starts one, but with no autoscaler process and no dashboard at first."""

    def __init__(self, memory: int, object_store: int, workers: int) -> None:
        """Start the node. Ray prestarts `workers` processes, instead of one for each core."""
        with _for_own_cluster(), ExitStack() as patches:
            from ray._private.node import Node
            from ray._private.parameter import RayParams
            from ray._private.resource_isolation_config import ResourceIsolationConfig

            settings = RayParams(
                memory=memory,
                object_store_memory=object_store,
                no_monitor=True,
                dashboard_host="127.0.0.1",
                dashboard_port=None,
                resource_isolation_config=ResourceIsolationConfig(enable_resource_isolation=False),
                _system_config={"enable_worker_prestart": True},  # type: ignore[dict-item]
            )
            self._node = Node.__new__(Node)
            with _warn_if_changed("its own cluster starts more slowly"):
                self._speed_up(patches, workers)
            patches.enter_context(mock.patch.object(Node, "start_api_server"))
            Node.__init__(self._node, settings, head=True, shutdown_at_exit=False, ray_init_cluster=True)
            self.address: str = self._node.address

    def start_dashboard(self) -> str | None:
        """Start the dashboard. Return its host and port once it is up, or None if it could not start."""
        with _warn_if_changed("its own cluster has no dashboard"):
            self._node.start_api_server(include_dashboard=None, raise_on_failure=False)
            return self._node.webui_url or None
        return None

    def _speed_up(self, patches: ExitStack, workers: int) -> None:
        from ray._private import services, utils

        start_ray_process, get_node = services.start_ray_process, services.get_node

        def start_process(command: list[str], *args: Any, **kwargs: Any) -> Any:
            command = [f"{_PRESTART}{workers}" if word.startswith(_PRESTART) else word for word in command]
            return start_ray_process(command, *args, **kwargs)

        def get_node_soon(*args: Any, **kwargs: Any) -> Any:
            """Ray's own wait for the raylet looks only once a second."""
            end = time.monotonic() + _QUICK_LOOKS_S
            with _warn_if_changed("its own cluster starts more slowly"):
                while not self._node.get_gcs_client().get_all_node_info() and time.monotonic() < end:
                    time.sleep(0.02)
            return get_node(*args, **kwargs)

        patches.enter_context(mock.patch.multiple(services, start_ray_process=start_process, get_node=get_node_soon))
        # Ray imports these to see whether they are installed, which takes almost half a second.
        if all(map(find_spec, _DASHBOARD_PACKAGES)):
            patches.enter_context(mock.patch.object(utils, "get_dashboard_dependency_error", lambda: None))


@contextmanager
def _warn_if_changed(consequence: str) -> Iterator[None]:
    """If Ray has changed an API that the block uses, warn of the `consequence` and continue after the block."""
    try:
        yield
    except _SIGNS_OF_A_CHANGE as error:
        _warn_once(f"Warning: {_changed(error)}, so {consequence}. Install ray=={_TESTED_RELEASE}.* to avoid that.")


@contextmanager
def _for_own_cluster() -> Iterator[None]:
    """If Ray has changed an API that the block uses, raise `RunError`: raygnn cannot start a cluster without it."""
    try:
        yield
    except _SIGNS_OF_A_CHANGE as error:
        raise RunError(
            f"{_changed(error)}, so it cannot start a cluster of its own. Start one with ray start --head, or "
            f"install ray=={_TESTED_RELEASE}.*"
        ) from None


def _changed(error: Exception) -> str:
    return f"raygnn uses a private API that Ray {ray.__version__} has changed ({error})"


@functools.cache
def _warn_once(text: str) -> None:
    logging.getLogger("raygnn").warning(text)


def has_an_order(dataset: Any) -> bool:
    """Tell whether a Dataset gives its rows in the same order every time, if it is asked to preserve their order.

    Rows that were shuffled, joined, grouped or materialized are in the order in which some blocks arrived.
    """
    with _warn_if_changed("it sorts the rows of every Dataset"):
        from ray.data._internal.logical import operators as ops

        sources = ops.AbstractFrom, ops.Read, ops.ListFiles, ops.ReadFiles
        in_place = ops.AbstractUDFMap, ops.Project, ops.Download, ops.StreamingRepartition, ops.Limit, ops.Zip
        return all(
            (isinstance(op, (*sources, *in_place)) or (isinstance(op, ops.Repartition) and not (op.shuffle or op.keys)))
            and not (isinstance(op, ops.ListFiles) and op.shuffle_config_factory())
            for op in dataset._logical_plan.dag.post_order_iter()
        )
    return False


def preserving_order(dataset: Any) -> Any:
    """Return a copy of a Dataset whose blocks come in their order, and that `stop_executing` can stop at any time."""
    with _warn_if_changed("it sets preserve_order on your Dataset itself"):
        dataset = type(dataset).copy(dataset, _deep_copy=True)
        dataset._logical_plan = type(dataset._logical_plan)(dataset._logical_plan.dag, dataset.context)
        create = dataset._create_executor

        def create_and_keep() -> Any:  # Ray keeps it only once the first block has arrived.
            dataset._current_executor = create()
            return dataset._current_executor

        dataset._create_executor = create_and_keep
    dataset.context.execution_options.preserve_order = True
    return dataset


def has_its_blocks_here(dataset: Any) -> bool:
    """Tell whether the blocks that a Dataset starts from were made on this cluster.

    Every cluster numbers its objects alike, so a reference from another one may lead to something else here.
    """
    with _warn_if_changed("it cannot tell whether a Dataset is of this cluster"):
        from ray.core.generated.common_pb2 import Address  # type: ignore[attr-defined]

        bundles = [each for op in dataset._logical_plan.sources() for each in op.output_data() or ()]
        owners = {Address.FromString(ref.owner_address()).node_id.hex() for each in bundles for ref in each.block_refs}
        return owners <= {"", *(node["NodeID"] for node in ray.nodes())}
    return True


def stop_executing(dataset: Any) -> None:
    """Cancel the tasks of a Dataset that is being iterated over."""
    with _warn_if_changed("a Dataset's tasks may go on after an error"):
        if dataset._current_executor is not None:
            dataset._current_executor.shutdown(force=True)
