"""Index arithmetic for rows of varying length, in torch operations."""

import torch
from torch import Tensor

from raygnn.training.data.staging import to_host


def entries(sizes: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """Return the row of each entry and its place in that row. Rows have these `sizes`, which add up to `total`."""
    row = torch.repeat_interleave(sizes, output_size=total)
    return row, torch.arange(total, device=sizes.device) - starts(sizes).index_select(0, row)


def starts(sizes: Tensor) -> Tensor:
    """Return where each row starts."""
    return sizes.cumsum(0) - sizes


def true_positions(mask: Tensor) -> Tensor:
    """Return the indices at which `mask` is true. This waits for the device."""
    return torch.nonzero_static(mask, size=int(to_host(mask.sum()))).view(-1)
