"""The interface that every task implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from raygnn.graph.format.manifest import KNOWN_LINKS, TARGETS, Manifest, Targets, target_file
from raygnn.spec.errors import counted

if TYPE_CHECKING:
    from torch import Tensor, nn

    from raygnn.models.batch import SeedBatch
    from raygnn.models.networks import Encoded
    from raygnn.sampling.schedule.steps import Schedule
    from raygnn.spec.task import Task
    from raygnn.storage.local_copy import LocalArrays
    from raygnn.tasks.baselines.labels import Labels
    from raygnn.tasks.ranks import RankingMetrics

MetricInputs = Mapping[str, np.ndarray]
"""The arrays that metrics are computed from, such as `y` and `scores`. Each has one row per seed."""
Baseline = Callable[[str], MetricInputs]
"""Takes the name of a split, and returns the metric inputs that a trivial predictor gives for it."""
CHECK_THE_LABELS = "Check the label and the split, and which values count as unlabelled"


@dataclass(frozen=True)
class DecoderConfig:
    """A job's `task.decoder` and `task.temperature`."""

    name: str = "dot"
    temperature: float = 1.0
    history_width: int = 0
    """The width of `PairHistory.x`, with `task.pair_history`."""


@dataclass(frozen=True)
class BaseTask(ABC):
    """One task, on the labels of one store.

    The driver and the store worker use the first half of the methods, and must not import torch. Only trainers use the
    second half. So a task's file imports torch inside the methods that need it, never at its top.
    """

    targets: Targets

    baseline_name: ClassVar[str]
    """What the baseline predicts, to end the sentence "The baseline is ..."."""
    metrics_note: ClassVar[str] = ""
    """A sentence about the metrics, printed with a run's result."""
    scores_note: ClassVar[str] = ""
    """A sentence about the predicted scores, printed before training."""
    lower_is_better: ClassVar[tuple[str, ...]] = ()
    """The metrics, other than the loss, of which the best epoch has the lowest value."""
    needs_logits: ClassVar[bool] = False
    """Whether the loss applies a softmax or a sigmoid, so that the model must not end in one."""
    ranks_nodes: ClassVar[bool] = False
    """Whether all nodes can be ranked for a seed, as `mrr` and `top_k` need. Such a task implements `query`."""

    # The half that needs no torch.

    @property
    def output_width(self) -> int:
        """How many numbers the model, or on edges the decoder, must return for each seed."""
        return len(self.targets.classes)

    @property
    def score_width(self) -> int:
        """How many numbers `scores` returns for each seed."""
        return len(self.targets.classes)

    def check_options(self, options: "Task", schedule: "Schedule") -> None:  # noqa: B027
        """Raise an `InputError` if the job's `task` section does not fit this store."""

    def check_labels(self) -> None:  # noqa: B027
        """Raise an `InputError` if the training labels are all alike: a model would learn nothing, yet score well."""

    def positive_class(self, given: object) -> int | None:
        """Return the index of the positive class in binary classification, else None. `given` is `task.positive`."""
        return None

    def class_weights(self, options: "Task") -> list[float] | None:
        """Return the weights that `loss` will be given, or None."""
        return None

    @abstractmethod
    def metric_names(self, options: "Task") -> list[str]:
        """Return the names of the built-in metrics, other than the loss, in the order in which they are reported."""

    def preferred_metrics(self, options: "Task") -> list[str]:
        """Return the metrics to move to the front when the job names none. The first one picks the best epoch."""
        return []

    def prepare(self, inputs: MetricInputs, positive: int | None) -> MetricInputs:
        """Convert a split's `metric_inputs` to the form that `measure` and a user's metric function take.

        By default, a single column of labels and scores becomes a vector.
        """
        if inputs["scores"].shape[1] != 1:
            return inputs
        return {**inputs, "y": inputs["y"].ravel(), "scores": inputs["scores"][:, 0]}

    @abstractmethod
    def measure(self, inputs: MetricInputs) -> dict[str, float]:
        """Compute the built-in metrics of a whole split. One that its labels do not define is left out, or NaN."""

    def confusion(self, shards: Sequence[MetricInputs]) -> dict[str, Any] | None:
        """Return the confusion matrix of a split from its shards' `metric_inputs`, if each row has one class."""
        return None

    def why_undefined(self, split: str) -> str:
        """Return the reason why a split lacks a metric, to follow the word "since"."""
        return f"a label has only one value in the {split} split's {counted(self.targets.size(split), 'row')}"

    def baseline_files(self, manifest: Manifest) -> list[str]:
        """Return the store's files that `baseline` may read. From a bucket, the driver downloads them."""
        if self.targets.holds_out_edges:  # Links in no split are filtered too, when heads are ranked.
            return [*manifest.seed_files(), KNOWN_LINKS]
        return [name for name in manifest.seed_files() if not name.startswith(f"{TARGETS}/other/")]

    @abstractmethod
    def baseline(
        self, manifest: Manifest, files: "LocalArrays", schedule: "Schedule", *, ranks: "RankingMetrics | None"
    ) -> Baseline:
        """Fit a trivial predictor on the training rows. `ranks` has the ranking metrics, if links are ranked."""

    def baseline_labels(self, options: "Task") -> "Labels | None":
        """Describe the labels to the baselines that use the features alone or repeat the past. None goes without."""
        return None

    @abstractmethod
    def prediction_columns(self, scores: np.ndarray, positive: int | None) -> dict[str, Any]:
        """Turn rows of `scores` into the column `prediction`, and any others that are written.

        A column is an Arrow array or a NumPy array. A matrix is written as a column of fixed-size lists.
        """

    # The half that computes, on trainers.

    @abstractmethod
    def build_decoder(self, config: DecoderConfig, width: int) -> "nn.Module":
        """Build the module that `forward` applies to the model's outputs. `models.decoders.label_decoder` suits most.

        `width` is that of the model's outputs.
        """

    def forward(self, decoder: "nn.Module", h: "Encoded", seeds: "SeedBatch") -> "Tensor":
        """Compute `out`, with a float32 row for each seed, from the model's outputs `h` for each node type."""
        own, edges = h[self.targets.node_type].float().index_select(0, seeds.node), self.targets.edges
        if edges is None:
            return decoder(own)
        assert seeds.target is not None
        return decoder(own, h[edges.target_type].float().index_select(0, seeds.target), seeds.x, seeds.relation)

    def training_outputs(self, decoder: "nn.Module", h: "Encoded", seeds: "SeedBatch") -> "list[Tensor]":
        """Return one or more `out`s for a training step, whose loss is the mean of theirs."""
        return [self.forward(decoder, h, seeds)]

    def query(self, decoder: Any, h: "Encoded", seeds: "SeedBatch", *, heads: bool = False) -> "Tensor":
        """Return each seed's `LinkDecoder.query`, or with `heads` its `inverse_query`."""
        raise NotImplementedError

    @abstractmethod
    def loss(self, out: "Tensor", y: Any, weight: "Tensor | None", name: str | None) -> "Tensor":
        """Return the built-in loss as a sum over the seeds, so that the losses of a batch's shards add up.

        `weight` holds the `class_weights`, and `name` is `task.loss`.
        """

    def loss_arguments(self, out: "Tensor", y: Any) -> "tuple[Tensor, Tensor]":
        """Return the two arguments that a user's loss function is called with."""
        return out, y

    def example_labels(self, out: "Tensor") -> "Tensor":
        """Make up labels for random outputs, to try a user's loss function on before training."""
        return (out.flip(0)[:, : len(self.targets.classes)] > 0).float()

    @abstractmethod
    def scores(self, out: "Tensor") -> "Tensor":
        """Convert `out` to the numbers that predictions are made from, such as probabilities."""

    def metric_inputs(self, out: "Tensor", y: Any, *, all_scores: bool) -> "dict[str, Tensor]":
        """Return what the driver needs for the metrics. Without `all_scores`, no user's metric reads `scores`."""
        return {"y": y, "scores": self.scores(out)}


def constant_baseline(files: "LocalArrays", fit: Callable[[np.ndarray], np.ndarray]) -> Baseline:
    """Return a baseline that gives every row the same scores, which `fit` computes from the training labels."""
    scores = fit(files.map(target_file("train", "y")))

    def inputs(split: str) -> MetricInputs:
        y = files.map(target_file(split, "y"))
        return {"y": y, "scores": np.broadcast_to(scores, (len(y), len(scores)))}

    return inputs
