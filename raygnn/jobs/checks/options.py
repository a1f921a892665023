"""Which faster settings a job's graph and model allow. A report has only the run folder, so the run records them."""

from typing import Any

from raygnn.graph.format.manifest import Manifest
from raygnn.jobs.job import Job
from raygnn.planning.stored_sum import obstacle_to_stored_sum
from raygnn.sampling.samplers.base import UNIFORM
from raygnn.sources.conventions import feature_dtype_of
from raygnn.training.messages import TrainerSetup


def faster_options(job: Job, setup: TrainerSetup) -> dict[str, Any]:
    """Return the fields of the `options` event."""
    manifest, sampler = setup.manifest, setup.schedule.sampler
    is_uniform = all(sampler.for_edges(kind.columns) == UNIFORM for kind in manifest.edge_types)
    degrees = [sum(kind.counts) / max(1, manifest.node_types[kind.target_type].count) for kind in manifest.edge_types]
    obstacle = obstacle_to_stored_sum(job.spec, manifest, setup.schedule, setup.model_config)
    return {
        # With times, each seed has a subgraph of its own, so there is nothing to share.
        "labor": is_uniform and not setup.is_full_graph and not manifest.is_timed,
        "stored_sum": obstacle is None,
        "why_no_stored_sum": obstacle,
        "half_features": _can_halve_features(job, manifest),
        "edges": manifest.edges,
        "degree": max(degrees, default=0),
    }


def _can_halve_features(job: Job, manifest: Manifest) -> bool:
    """A warm start keeps its features' type, and features that a model uses as integers must not be rounded."""
    traits = job.traits(manifest)
    has_integers = traits is not None and (traits.call is None or bool(traits.call.integer_x or traits.lookups))
    return feature_dtype_of(manifest) == "fp32" and job.warm_start is None and not has_integers
