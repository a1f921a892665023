"""The checks before any training: the nodes' GPUs, torch on each device, and the all-reduce."""

from collections.abc import Iterator, Mapping, Sequence

from raygnn.control.calls import Deadlines, Handle
from raygnn.control.executor import Executor, gather
from raygnn.jobs.health.findings import Finding
from raygnn.planning.nodes import Node
from raygnn.runtime.node.hardware import GpuHardware
from raygnn.runtime.workers.probe import AllReduceReport, DeviceProbe, DeviceReport
from raygnn.spec.errors import RunError, counted, listing
from raygnn.spec.units import MB, format_size
from raygnn.training.messages import Rendezvous

_SIZES = MB, 32 * MB  # The gradients of a usual GNN, and enough to show the bandwidth.
_LEAST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
_OR_CPUS = "To check the CPUs instead, add resources.device=cpu."


def judge_gpus(nodes: Sequence[Node], hardware: Mapping[str, GpuHardware]) -> Iterator[Finding]:
    """Report the GPUs that a node has and that the check cannot get. `hardware` is by node id."""
    has_gpus = any(node.gpus for node in nodes)
    for node in nodes:
        found, subject = hardware[node.id], f"GPUs of node {node.name}"
        if taken := node.gpus - node.free_gpus:
            yield Finding("note", subject, f"other jobs hold {taken} of {node.gpus}, which are not checked")
        if found.in_nvml > node.gpus:
            text = f"Ray offers {node.gpus} of {found.in_nvml}, and the rest are not checked"
            yield Finding("note", subject, text, "CUDA_VISIBLE_DEVICES and ray start --num-gpus limit them.")
        elif found.in_nvml or node.gpus:
            continue
        elif found.device_files:
            text = f"it has {found.device_files}, but the driver lists none ({found.nvml_error or 'no error'})"
            remedy = "Put the driver's libraries on LD_LIBRARY_PATH there, or reboot if the driver was upgraded."
            yield Finding("FAIL", subject, text, f"{remedy} {_OR_CPUS}")
        elif found.on_bus and not found.has_kernel_module:
            remedy = f"Install NVIDIA's driver, version {max(_LEAST_DRIVER.values())} or later. {_OR_CPUS}"
            yield Finding("FAIL", subject, f"it has {found.on_bus}, but no driver is loaded", remedy)
        elif found.on_bus and not has_gpus:  # Beside pods with GPUs, a pod without one is as it should be.
            remedy = "Start the container with --gpus all, or give the pod a limit of nvidia.com/gpu."
            text = f"its host has {found.on_bus}, but /dev has none"
            yield Finding("FAIL", subject, text, f"{remedy} {_OR_CPUS}")


def judge_devices(
    nodes: Sequence[Node], reports: Sequence[DeviceReport], hardware: Mapping[str, GpuHardware]
) -> Iterator[Finding]:
    """Report what torch made of each device. `nodes` and `reports` are by rank, and equal devices share a line."""
    alike: dict[tuple[DeviceReport, str | None], list[str]] = {}
    for node, report in zip(nodes, reports, strict=True):
        driver = None if report.name == "CPU" else hardware[node.id].driver
        alike.setdefault((report, driver), []).append(node.name)
    for (report, driver), names in alike.items():
        distinct = list(dict.fromkeys(names))
        place = f"{len(names)} x {report.name} on node{'s' * (len(distinct) > 1)} {listing(distinct, 4)}"
        software = f"torch {report.torch_version}" + (f", driver {driver}" if driver else "")
        if report.error is None:
            yield Finding("ok", "Devices", f"{place}, with {software}")
        else:
            text = f"{place} cannot be used with {software}: {report.error}"
            yield Finding("FAIL", "Devices", text, _remedy(report, driver))


def _remedy(report: DeviceReport, driver: str | None) -> str:
    if report.name == "CPU":
        return "Install torch again there."
    if report.cuda_version is None:
        return f"That is a CPU build of torch. Install a CUDA build there. {_OR_CPUS}"
    cuda = report.cuda_version
    least = _LEAST_DRIVER.get(int(cuda.partition(".")[0]), 0)
    if driver is not None and int(driver.partition(".")[0]) < least:
        return f"CUDA {cuda} needs driver {least} or later. Upgrade the driver, or install torch for an earlier CUDA."
    if "no kernel image" in str(report.error):
        return f"This build of torch, for CUDA {cuda}, has no code for that GPU. Install one that has."
    return f"See whether nvidia-smi there shows the GPU, and free memory on it. {_OR_CPUS}"


def check_all_reduce(
    executor: Executor, probes: Sequence[Handle[DeviceProbe]], one_node: bool, on_gpus: bool, deadlines: Deadlines
) -> Finding:
    """Have the probes form a process group, and sum tensors over it."""
    if len(probes) == 1:
        return Finding("note", "All-reduce", "not checked, since one trainer needs none")
    try:
        place = probes[0].call(DeviceProbe.rendezvous_address, one_node).result("listen", deadlines.stepping)
        rendezvous = Rendezvous(place, 1, len(probes), deadlines.rendezvous.seconds)
        calls = [each.call(DeviceProbe.all_reduce, rendezvous, rank, _SIZES) for rank, each in enumerate(probes)]
        return judge_all_reduce(gather(executor, calls, "finish an all-reduce", deadlines.stepping), on_gpus)
    except RunError as error:
        variable = "NCCL_SOCKET_IFNAME" if on_gpus else "GLOO_SOCKET_IFNAME"
        remedy = f"{variable} chooses the network interface." + " NCCL_DEBUG=INFO makes NCCL say why." * on_gpus
        return Finding("FAIL", "All-reduce", str(error), f"In the environment of each node, {remedy}")


def judge_all_reduce(by_rank: Sequence[Sequence[AllReduceReport]], on_gpus: bool) -> Finding:
    """Report whether every rank got the right sums, and how long each size took."""
    backend = "NCCL" if on_gpus else "Gloo"
    if wrong := [rank for rank, reports in enumerate(by_rank) if not all(each.is_correct for each in reports)]:
        remedy = "Do not train here: the hardware or its driver corrupts data."
        hint = " If NCCL_P2P_DISABLE=1 on each node mends it, the fault is in copies between GPUs." * on_gpus
        return Finding("FAIL", "All-reduce", f"{backend} gave a wrong sum on rank {listing(wrong)}", remedy + hint)
    # The last rank to arrive waits for no other, so its time is the all-reduce's own.
    fastest = [min(reports, key=lambda each: each.seconds) for reports in zip(*by_rank, strict=True)]
    times = " and ".join(f"{format_size(each.size)} in {1000 * each.seconds:.2f} ms" for each in fastest)
    return Finding("ok", "All-reduce", f"{backend} sums {times} over {counted(len(by_rank), 'rank')}")
