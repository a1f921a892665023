"""Whether a trainer can hold the graph on its device and sample there, and how much of the graph fits."""

from dataclasses import dataclass

from raygnn.graph.format.manifest import Manifest
from raygnn.graph.format.schema import short_names
from raygnn.planning.memory.estimates import Estimates
from raygnn.sampling.schedule.steps import Schedule
from raygnn.spec.units import MB, format_size

PIECE_BYTES = 32 * MB
"""A trainer reads the graph in pieces that take about this much host memory."""
_DRAW_BYTES = 64  # to sample one neighbour
_RANKING_BYTES = 24  # for each node, while the rows to cache are chosen
_GPU_SLACK = 0.2  # for the allocator's spare blocks, and for CUDA graphs
_SHARE_BESIDE_UNKNOWN_MODEL = 0.5  # of the memory that the model is not expected to need


def obstacle_to_device(manifest: Manifest, schedule: Schedule) -> str | None:
    """Return why a job's neighbours cannot be sampled on a device, as a clause to follow "since", or None."""
    if not schedule.num_neighbors:
        return "the model has no layers"
    if manifest.is_timed:
        return "sampling is temporal"
    if any(each.columns.relations for each in manifest.edge_types):
        return "the relations are a column of the edges"
    for name, edge_type in zip(short_names(manifest.edge_names), manifest.edge_types, strict=True):
        if not (sampler := schedule.sampler.for_edges(edge_type.columns)).runs_on_device:
            edges = f"the edges of {name!r}" if len(manifest.edge_types) > 1 else "edges"
            return f"{edges} are sampled by {sampler.column or sampler.name}"
    return None


@dataclass(frozen=True)
class DeviceBudget:
    """Divides one trainer's device between its model, the graph's edges and the graph's features. Sizes are in bytes.

    `limit` is what the trainer may have of its device, or None if that is not known. On a CPU it limits only the
    trainer's copy of the graph.
    """

    estimates: Estimates
    limit: int | None

    @property
    def edges(self) -> int:
        """The memory for the edges, and for sampling from them."""
        workload = self.estimates.workload
        return workload.edges_on_device + _DRAW_BYTES * workload.most_draws

    @property
    def least(self) -> int:
        """The smallest `limit` with which a trainer can sample on its device."""
        return self.estimates.device + self.edges

    @property
    def piece(self) -> int:
        """The most that is read from the partitions at a time, while the graph is loaded."""
        workload = self.estimates.workload
        return min(PIECE_BYTES, max(workload.structure, workload.features))

    def obstacle(self) -> str | None:
        """Return why `graph_on: auto` leaves the edges off this GPU, as a clause to follow "since", or None."""
        if self.estimates.obstacle_to_device is not None:
            return self.estimates.obstacle_to_device
        if (spare := self._spare) is None:
            return "the GPU's memory is not known"
        if self.edges > spare:
            return f"the edges need {format_size(self.edges)} of a GPU that can spare {format_size(spare)}"
        return None

    def features_beside_edges(self) -> int:
        """Return the bytes of features that fit beside the edges."""
        features, spare = self.estimates.workload.features, self._spare
        if spare is None or self.edges + features <= spare:
            return features
        if self.estimates.workload.graph.sparse:
            return 0
        return max(0, spare - self.edges - self._for_partial_cache(with_batches=self.estimates.on_gpus))

    def features_alone(self) -> int:
        """Return the size of the GPU's feature cache, for a trainer whose neighbours are sampled on the host."""
        if not self.estimates.can_cache_on_device or (spare := self._spare) is None:
            return 0
        return max(0, min(spare - self.estimates.device_gather, self.estimates.workload.features))

    def on_host(self, features: int) -> int:
        """Return the host memory that a trainer needs to hold the edges and this many bytes of `features`."""
        if self.estimates.on_gpus:
            return self.piece
        is_partial = 0 < features < self.estimates.workload.features
        return self.piece + self.edges + features + is_partial * self._for_partial_cache(with_batches=True)

    def _for_partial_cache(self, *, with_batches: bool) -> int:
        """The memory to choose the cached rows, and later to merge them with the rows that come from the host."""
        return max(_RANKING_BYTES * self.estimates.workload.graph.nodes, with_batches * self.estimates.device_gather)

    @property
    def _spare(self) -> int | None:
        """The memory that the graph may take."""
        if self.limit is None or not self.estimates.on_gpus:
            return self.limit
        spare = max(0, int(self.limit * (1 - _GPU_SLACK)) - self.estimates.device)
        return spare if self.estimates.model.built_in is not None else int(_SHARE_BESIDE_UNKNOWN_MODEL * spare)
