"""The torch module that follows the model on a trainer. It holds a task's decoder and calls its loss."""

from dataclasses import replace

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from raygnn.models.batch import SeedBatch
from raygnn.models.decoders import LinkDecoder
from raygnn.models.networks import Encoded
from raygnn.models.user.errors import users_code
from raygnn.models.user.shipping import unpack
from raygnn.models.weights import split_weights
from raygnn.spec.errors import InputError
from raygnn.tasks.base import BaseTask, DecoderConfig
from raygnn.tasks.metrics import MetricState
from raygnn.tasks.objective import Objective


class TaskHead(nn.Module):
    """Turns the model's outputs for nodes into outputs for seeds, and those into a loss, metric inputs and scores.

    The mathematics is the task's: see `BaseTask`. This module holds the state, and runs a user's own loss function.
    """

    weight: Tensor | None

    def __init__(self, objective: Objective, width: int) -> None:
        """`width` is that of the model's outputs."""
        super().__init__()
        self._objective, self._task, self.width = objective, objective.task, width
        self.decoder = objective.task.build_decoder(objective.decoder, width)
        weights = objective.class_weights
        self.register_buffer("weight", None if weights is None else torch.tensor(weights), persistent=False)
        # In a list, a loss that is a module does not become a submodule, so it is neither trained nor saved.
        self._own_loss = [] if objective.own_loss is None else [unpack(objective.own_loss)]

    def forward(self, h: Encoded, seeds: SeedBatch) -> Tensor:
        """Return a row for each seed, in float32."""
        return self._task.forward(self.decoder, h, seeds)

    @property
    def link_decoder(self) -> LinkDecoder:
        """The decoder of a task that `ranks_nodes`."""
        assert isinstance(self.decoder, LinkDecoder)
        return self.decoder

    def query(self, h: Encoded, seeds: SeedBatch, *, heads: bool = False) -> Tensor:
        """Return a vector for each seed, whose dot product with a node's key ranks it as the target, or the source."""
        return self._task.query(self.decoder, h, seeds, heads=heads)

    def loss(self, out: Tensor, y: Tensor | None) -> Tensor:
        """Return the loss summed over the seeds. A user's function may return each seed's loss, or their mean."""
        if not self._own_loss:
            return self._task.loss(out, y, self.weight, self._objective.loss)
        function = self._own_loss[0]
        with users_code("loss"):
            function = function.to(out.device) if isinstance(function, nn.Module) else function
            loss = function(*self._task.loss_arguments(out, y))
        if not isinstance(loss, Tensor) or loss.shape[:1] not in ((), (len(out),)):
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise InputError(
                f"task.loss returned {found} for {len(out)} seeds. It must return each one's loss, or their mean"
            )
        return loss.mean() * len(out)

    def training_loss(self, h: Encoded, seeds: SeedBatch) -> Tensor:
        """Return the loss of a training shard, summed over its seeds."""
        losses = [self.loss(out, seeds.y) for out in self._task.training_outputs(self.decoder, h, seeds)]
        return losses[0] if len(losses) == 1 else torch.stack(losses).mean()

    def metric_state(self, out: Tensor, y: Tensor | None, rows: np.ndarray) -> MetricState:
        """Return the loss and the metric inputs of validation or test seeds. `rows` are their indices in the split."""
        inputs = self._task.metric_inputs(out, y, all_scores=self._objective.has_own_metric)
        kept = {name: values.cpu().numpy() for name, values in inputs.items()}
        return MetricState(
            len(out),
            float(self.loss(out, y)),
            ({"rows": rows.astype(np.min_scalar_type(rows.max(initial=0))), **kept},),
        )

    def scores(self, out: Tensor) -> Tensor:
        """Return the numbers that the written predictions are made from."""
        return self._task.scores(out)


def build_head(objective: Objective, widths: list[int]) -> TaskHead:
    """`widths` are those of the model's outputs, for each node type that the task reads."""
    if len(set(widths)) > 1:
        raise InputError(
            f"model: it returns {widths[0]} numbers for an edge's source and {widths[1]} for its target. "
            "Make them as many"
        )
    return TaskHead(objective, widths[0])


def load_decoder(task: BaseTask, config: DecoderConfig, weights: dict[str, Tensor]) -> nn.Module:
    """Build a task's decoder with trained weights, whose shapes give its width."""
    widths = [weights[key].shape[1] for key in ("out.weight", "relations") if key in weights]
    if "history.0.weight" in weights:
        config = replace(config, history_width=weights["history.0.weight"].shape[1])
    with torch.random.fork_rng(devices=[]):
        decoder = task.build_decoder(config, max(widths, default=0))
    decoder.load_state_dict(weights)
    return decoder.eval()


def load_saved_decoder(task: BaseTask, config: DecoderConfig, weights: bytes, origin: str) -> nn.Module:
    """Load the decoder from the bytes of a run's safetensors file. `origin` names that file in an error."""
    try:
        return load_decoder(task, config, split_weights(safetensors.torch.load(weights))[1])
    except RuntimeError as error:
        raise InputError(f"{origin} does not load into the task's decoder: {error}") from None
