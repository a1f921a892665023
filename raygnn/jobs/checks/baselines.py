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
from raygnn.tasks.baselines.last_link import MOST_LINKS, last_link, visible_splits
from raygnn.tasks.metrics import Evaluator

_MOST_DOWNLOADED = 256 * MB


@dataclass(frozen=True)
class Baselines:
    """The baselines' metrics, and what the user should be told about any that is missing or approximate."""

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
        targets, notes = manifest.targets, []
        largest = max(targets.size("val"), targets.size("test"))
        labels = evaluator.task.baseline_labels(options) if stronger and largest else None
        features = feature_files(manifest) if labels is not None else {}
        is_too_far = not isinstance(store, Path) and sum(features.values()) > _MOST_DOWNLOADED
        if is_too_far:
            notes.append(
                "There is no baseline of the features alone, since the driver would have to download "
                f"{format_size(sum(features.values()))}. A store on a disk gets one."
            )
        repeats_links = bool(stronger and largest and targets.edges and targets.edges.repeats)
        if repeats_links and sum(map(targets.size, visible_splits(manifest))) > MOST_LINKS:
            notes.append(f"There is no baseline that repeats the past, since there are over {MOST_LINKS:,} links.")
            repeats_links = False
        names = [*evaluator.task.baseline_files(manifest), *(() if is_too_far else features)]
        names += manifest.seed_files() if repeats_links else ()
        with giving_up(f"Could not read {store}"), fetched(store, manifest, dict.fromkeys(names)) as files:
            metrics: dict[str, Any] = evaluator.baselines(manifest, files, schedule)
            all_scores = bool(evaluator.own)
            if labels is not None and not is_too_far:
                if model := features_alone(manifest, files, labels, schedule.seed, all_scores=all_scores):
                    metrics["features"] = evaluator.of_baseline(model)
                if model and largest > MOST_SCORED:
                    notes.append(
                        f"The baseline of the features alone is scored on {MOST_SCORED:,} rows of a larger split."
                    )
            if labels is not None and (past := last_label(manifest, files, labels, all_scores=all_scores)):
                metrics["repeat"] = evaluator.of_baseline(past)
            if repeats_links:
                metrics["repeat"] = evaluator.of_baseline(last_link(manifest, files, schedule, evaluator.ranking))
        return cls(metrics, notes)
