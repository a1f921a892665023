"""Compute a job's baselines from its store, before training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raygnn.graph.format.manifest import Manifest
from raygnn.graph.format.store_files import fetched
from raygnn.sampling.schedule.steps import Schedule
from raygnn.spec.task import Task
from raygnn.spec.units import MB, format_size
from raygnn.storage.failures import giving_up
from raygnn.storage.folders import Location
from raygnn.tasks.baselines.feature_rows import feature_files
from raygnn.tasks.baselines.features import MOST_SCORED, features_alone
from raygnn.tasks.baselines.last_label import last_label
from raygnn.tasks.baselines.last_link import last_link, visible_splits
from raygnn.tasks.metrics import Evaluator

_MOST_DOWNLOADED = 256 * MB
_MOST_LINKS = 2**24


@dataclass(frozen=True)
class Baselines:
    """The baselines' metrics, and what the user should be told about any that is left out or approximate."""

    metrics: dict[str, Any]
    """As in result.json: the trivial baseline's by split, and under `features` and `repeat` those of the others."""
    notes: list[str]

    @classmethod
    def of(
        cls,
        evaluator: Evaluator,
        options: Task,
        store: Location,
        manifest: Manifest,
        schedule: Schedule,
        *,
        stronger: bool,
    ) -> "Baselines":
        """Compute the trivial baseline and, with `stronger`, the others that apply."""
        targets, names, notes = manifest.targets, evaluator.task.baseline_files(manifest), list[str]()
        largest, all_scores = max(targets.size("val"), targets.size("test")), bool(evaluator.own)
        labels = evaluator.task.baseline_labels(options) if stronger and largest else None
        reads_features = labels is not None and _can_read_features(store, manifest, notes)
        reads_history = bool(stronger and largest) and _can_repeat_links(manifest, notes)
        names += [
            *(feature_files(manifest) if reads_features else ()),
            *(manifest.seed_files() if reads_history else ()),
        ]
        with giving_up(f"Could not read {store}"), fetched(store, manifest, dict.fromkeys(names)) as files:
            others = {"repeat": last_link(manifest, files, schedule, evaluator.ranking) if reads_history else None}
            if labels is not None:
                others["repeat"] = last_label(manifest, files, labels, all_scores=all_scores)
                if reads_features:
                    others["features"] = features_alone(manifest, files, labels, schedule.seed, all_scores=all_scores)
            metrics: dict[str, Any] = evaluator.baselines(manifest, files, schedule)
            metrics |= {key: evaluator.of_baseline(each) for key, each in others.items() if each is not None}
        if "features" in metrics and largest > MOST_SCORED:
            notes.append(f"The model of the features alone is scored on at most {MOST_SCORED:,} rows of each split.")
        return cls(metrics, notes)


def _can_read_features(store: Location, manifest: Manifest, notes: list[str]) -> bool:
    if isinstance(store, Path) or (size := sum(feature_files(manifest).values())) <= _MOST_DOWNLOADED:
        return True
    notes.append(
        f"There is no baseline of the features alone, since the driver would have to download {format_size(size)}. "
        "A store on a disk gets one."
    )
    return False


def _can_repeat_links(manifest: Manifest, notes: list[str]) -> bool:
    """Unless links recur, ranking leaves a source's earlier targets out, and so there is nothing to repeat."""
    if not (manifest.targets.edges and manifest.targets.edges.repeats):
        return False
    if (links := sum(map(manifest.targets.size, visible_splits(manifest)))) > _MOST_LINKS:
        notes.append(
            f"There is no baseline that repeats the past, since the driver would have to hold {links:,} links."
        )
    return links <= _MOST_LINKS
