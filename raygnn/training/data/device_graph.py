"""What a trainer holds of the graph on its device, and what it gives back when the device runs out of memory."""

import logging
from collections.abc import Sequence

import torch

from raygnn.device_ops.selection import ops_for
from raygnn.graph.format.manifest import NodeType
from raygnn.sampling.features.reader import FeatureReader
from raygnn.sampling.schedule.steps import Schedule, Step
from raygnn.sampling.view import GraphView
from raygnn.spec.errors import RunError
from raygnn.spec.units import format_size
from raygnn.training.data.device.captured import BYTES_PER_SLOT, CapturedSampler, count_slots
from raygnn.training.data.device.edges import DeviceEdges
from raygnn.training.data.device.features import DeviceFeatures, HotRows, WholeRows, WholeSparse, hottest
from raygnn.training.data.device.subgraphs import DeviceSampler
from raygnn.training.data.device_rows import DeviceRows
from raygnn.training.data.staging import Staging
from raygnn.training.waits import Check

_log = logging.getLogger(__name__)
_MOST_SLOTS = 2**22  # With more, the padding would cost the GPU what the launches cost the host.
_CAPTURED_SHARE = 0.02  # of the device's memory, for each CUDA graph. The plan leaves much more than that spare.


class DeviceGraph:
    """The edges and features on a trainer's device. They are loaded once, and outlast every generation."""

    def __init__(self, device: torch.device, *, needs_edges: bool) -> None:
        """With `needs_edges` the user has asked for sampling on the device, so the host's samplers are no way out."""
        self._device, self._needs_edges = device, needs_edges
        self.sampler: DeviceSampler | None = None
        self.captured: dict[bool, CapturedSampler] = {}
        """By `Step.learns`: a faster way to what `sampler` gives, where there is one."""
        self.features: dict[int, DeviceFeatures | DeviceRows] = {}
        self.matched: set[bool] = set()
        """The values of `Step.learns` for which a subgraph from `sampler` has equalled the host's."""
        self._may_hold_edges = self._may_hold_features = self._may_capture = True

    def load(self, view: GraphView, check: Check, *, edges: bool, feature_bytes: int, degrees: bool) -> None:
        """Load what the plan allows, unless it is there already or has been given up. Less is held if it must be."""
        if edges and self.sampler is None and self._may_hold_edges:
            try:
                self.sampler = DeviceSampler(
                    view.manifest, DeviceEdges.load(view, self._device, check, degrees=degrees)
                )
            except torch.OutOfMemoryError:
                self.give_up_edges("the graph's edges do not fit in the device's free memory")
        size = feature_bytes if self._may_hold_features and not self.features else 0
        while size and not self._load_features(view, size, check):
            size //= 2
            _log.warning(
                "A trainer's device has less free memory than planned. Trying %s of features", format_size(size)
            )
        self._synchronize()

    def capture(self, schedule: Schedule, budget: int) -> None:
        """Capture the sampling of training and of validation, if their padded arrays take little of `budget`.

        Nothing else may run on the device meanwhile.
        """
        if self.sampler is None or self.captured or not self._may_capture:
            return
        manifest, ops = self.sampler.manifest, ops_for(self._device).unchecked
        # Links hide edges, and LABOR scans whole rows. So does torch wait for the device, if it must be deterministic.
        if manifest.targets.edges or schedule.sampler.shares_sources or torch.are_deterministic_algorithms_enabled():
            return
        seeds = {manifest.targets.node_type: schedule.largest_shard}
        most = min(_MOST_SLOTS, _CAPTURED_SHARE * budget / BYTES_PER_SLOT)
        training, validation = (schedule.fan_outs(Step("train", 0, epoch)) for epoch in (0, None))
        staging = Staging(self._device)  # A capture needs a side stream.
        try:
            with staging.loading():
                for learns, fan_outs in ((True, training), (False, validation)):
                    if self.captured and fan_outs == training:
                        self.captured[learns] = self.captured[True]
                    elif 0 < (count_slots(manifest, seeds, fan_outs) or 0) <= most:
                        self.captured[learns] = CapturedSampler(self.sampler, ops, schedule.sampler, seeds, fan_outs)
        except Exception as error:  # Triton fails in many ways without a C compiler, and this is its first use.
            self.give_up_capturing(f"capturing it raised {type(error).__name__}: {error}")
            with staging.loading():
                self.sampler.clear()
        self._synchronize()

    @property
    def needs_no_host(self) -> bool:
        """Whether a batch takes only a CUDA graph and the rows that are here."""
        if self.sampler is None or len(self.captured) < 2:
            return False
        wanted = (at for at, kind in enumerate(self.sampler.manifest.node_types) if kind.features.width and kind.count)
        return all(isinstance(self.features.get(at), WholeRows) for at in {*wanted, *self.features})

    def give_up_capturing(self, reason: str) -> None:
        """Launch the kernels of sampling one by one from now on."""
        self._synchronize()
        self.captured, self._may_capture = {}, False
        _log.warning("A trainer samples without a CUDA graph, which is slower, since %s", reason)

    def give_up_edges(self, reason: str) -> None:
        """Sample on the host from now on."""
        if self._needs_edges:
            raise RunError(f"resources.graph_on is device, but {reason}. Set it to auto or host")
        self._synchronize()
        self.sampler, self.captured, self._may_hold_edges = None, {}, False
        _log.warning("A trainer takes its samples from the host, which is slower, since %s", reason)

    def give_back(self) -> str | None:
        """Free the features or else the edges, for good. Return which, or None if there is nothing to free."""
        if self.features:
            self._synchronize()
            self.features.clear()
            self._may_hold_features = False
            return "features"
        if self.sampler is None:
            return None
        self.give_up_edges("a step does not fit in the device's memory beside the graph's edges")
        return "edges"

    def release(self) -> None:
        """Free everything, until the next `load`."""
        self._synchronize()
        self.sampler, self.captured = None, {}
        self.features.clear()

    def _synchronize(self) -> None:
        """Wait for both streams. The tables are written and freed on one, and read on the other."""
        if self._device.type == "cuda" and (self.sampler or self.features):
            torch.cuda.synchronize(self._device)

    def _load_features(self, view: GraphView, size: int, check: Check) -> bool:
        """Hold all features if they fit in `size`, or else the same share of each dense type. False if that fails."""
        kinds, reader = view.row_types, FeatureReader(view, 0)
        dense, held = (
            [each for each in kinds if each.features.layout == "dense"],
            dict[int, DeviceFeatures | DeviceRows](),
        )
        share = size / max(1, _size(dense))
        try:
            for at, kind in ((at, kind) for at, kind in enumerate(kinds) if kind.features.width and kind.count):
                if kind.features.layout == "sparse":
                    if size >= _size(kinds):
                        held[at] = WholeSparse(reader, at, kind, self._device, check)
                elif share >= 1:
                    held[at] = WholeRows(reader, at, kind, self._device, check)
                elif (capacity := int(share * kind.count)) and self.sampler is None:
                    held[at] = DeviceRows(kind, capacity, self._device)
                elif capacity and self.sampler is not None:
                    types = zip(view.manifest.edge_types, self.sampler.edges.adjacencies, strict=True)
                    sources = [adjacency.source for each, adjacency in types if each.source_type == at or view.has_sums]
                    held[at] = HotRows(reader, at, kind, hottest(sources, kind.count, capacity, self._device), check)
        except torch.OutOfMemoryError:
            return False
        self.features.update(held)
        return True


def _size(kinds: Sequence[NodeType]) -> int:
    return sum(
        kind.count * each.width * each.value_bytes if (each := kind.features).layout == "dense" else 8 * each.entries
        for kind in kinds
    )
