"""Node classification: the loss, and what evaluation counts."""

import torch.nn.functional as F
from torch import Tensor

from raygnn.learning.metrics import Tally


def summed_loss(out: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(out.float(), y, ignore_index=-1, reduction="sum")


def probabilities(out: Tensor, classes: int) -> Tensor:
    """A user's module may have more outputs than there are classes. The extra ones are never predicted."""
    return out[:, :classes].float().softmax(dim=1)


def tally(out: Tensor, y: Tensor, classes: int) -> Tally:
    correct = probabilities(out, classes).argmax(dim=1) == y
    return Tally(int((y >= 0).sum()), float(summed_loss(out, y)), int(correct.sum()))
