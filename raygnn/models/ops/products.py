"""The two matrix products that layers are made of. Importing this module does not import torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from raygnn.models.batch import Features

GATHER_COST = 16
"""The cost of moving one value along an edge, in multiply-adds of a dense matrix product."""
_LEAST_CHUNKS = 2  # With fewer rows, a product gains nothing from oneDNN.


def projects_first(sources: int, targets: int, edges: int, inputs: int, outputs: int) -> bool:
    """Tell whether a linear layer is cheaper on all sources before the aggregation than on the targets after it."""
    return (sources - targets) * inputs * outputs < GATHER_COST * edges * (inputs - outputs)


def project(x: Features, weight: Tensor, bias: Tensor | None = None, rows: int | None = None) -> Tensor:
    """Apply a linear layer to the first `rows` of `x`, or to all. Sparse features are not made dense."""
    import torch

    from raygnn.models.batch import IndexedRows, SparseFeatures
    from raygnn.models.cpu.layers import run_fused
    from raygnn.models.cpu.pointers import is_for_numba
    from raygnn.models.cpu.threads import chunk_rows
    from raygnn.models.linear_layer import LinearLayer

    if not isinstance(x, SparseFeatures):
        count = len(x) if rows is None else rows
        is_large = count >= _LEAST_CHUNKS * chunk_rows() and is_for_numba(x) and weight.dtype == torch.float32
        if is_large and not isinstance(x, IndexedRows):
            return run_fused(x, [LinearLayer(count, root=weight, bias=bias)])
        x = x if rows is None else x[:rows]
        return torch.nn.functional.linear(x if isinstance(x, torch.Tensor) else x.to_dense(), weight, bias)
    if rows == 0 or len(x.indptr) == 1:
        return weight.new_empty(0, len(weight))
    entries = len(x.column) if rows is None else x.entries_in_first[rows]
    indptr = x.indptr if rows is None else x.indptr[: rows + 1]
    table = weight.transposed if hasattr(weight, "transposed") else weight.t().contiguous()
    out = weighted_sum(table, indptr, x.column[:entries], x.value[:entries])
    return out if bias is None else out + bias


def keep_transposed(weight: Tensor) -> None:
    """For a weight that never changes again, spare `project` its copy, which costs more than a few sparse rows do."""
    vars(weight)["transposed"] = weight.detach().t().contiguous()


def weighted_sum(table: Tensor, indptr: Tensor, index: Tensor, weight: Tensor | None) -> Tensor:
    """Multiply a CSR matrix by `table`. The kernel is fused, on CPUs and on CUDA: no row is copied for each edge."""
    import torch

    weight = None if weight is None else weight.to(table.dtype)
    return torch.nn.functional.embedding_bag(
        index, table, indptr, mode="sum", per_sample_weights=weight, include_last_offset=True
    )
