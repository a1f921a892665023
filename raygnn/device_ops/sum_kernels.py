"""The Triton kernels that sum rows along edges. `with_torch.py` says what each computes.

An argument that is None is left out when the kernel is compiled. All sums are in float32, and none uses atomic adds.
"""

import triton
import triton.language as tl

from raygnn.device_ops.kernels import extent, span

_SHORT = tl.constexpr(32)  # A row's edges beyond this many are summed a tile at a time.


@triton.jit
def _load_rows(
    x: tl.tensor,
    index: tl.tensor,
    node: tl.tensor,
    is_node: tl.tensor,
    column: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    row = node if index is None else tl.load(index + node, is_node, other=0)
    return tl.load(x + row.to(tl.int64) * STRIDE + column, is_node & (column < WIDTH), other=0).to(tl.float32)


@triton.jit
def _terms(
    x: tl.tensor,
    index: tl.tensor,
    source: tl.tensor,
    order: tl.tensor,
    weight: tl.tensor,
    factor: tl.tensor,
    edge: tl.tensor,
    is_edge: tl.tensor,
    column: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
) -> tl.tensor:
    """Return `weight[order[edge]] * factor[source[edge]] * x[index[source[edge]]]`, for a column of edges."""
    node = tl.load(source + edge, is_edge, other=0)
    rows = _load_rows(x, index, node, is_edge, column, STRIDE, WIDTH)
    if weight is not None:
        place = edge if order is None else tl.load(order + edge, is_edge, other=0)
        rows *= tl.load(weight + place.to(tl.int64) * HEADS, is_edge, other=0)
    if factor is not None:
        rows *= tl.load(factor + node, is_edge, other=0)
    return rows


@triton.jit
def _sums(
    x: tl.tensor,
    index: tl.tensor,
    source: tl.tensor,
    order: tl.tensor,
    weight: tl.tensor,
    factor: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    column: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Return the sum of each row's `_terms`.

    Most rows have few edges, so all rows first advance together. A hub then gets the whole tile to itself.
    """
    sums, most = tl.zeros((ROWS, COLUMNS), tl.float32), tl.max(size)
    done = most * 0
    while done < tl.minimum(most, _SHORT):
        sums += _terms(x, index, source, order, weight, factor, start + done, done < size, column, STRIDE, WIDTH, HEADS)
        done += 1
    line = tl.arange(0, ROWS)[:, None]
    while most > _SHORT:
        is_hub = line == tl.min(tl.where(size == most, line, ROWS))
        first, part = tl.sum(tl.where(is_hub, start, 0)), tl.zeros((ROWS, COLUMNS), tl.float32)
        taken = done
        while taken < most:
            edge, is_edge = first + taken + line, taken + line < most
            part += _terms(x, index, source, order, weight, factor, edge, is_edge, column, STRIDE, WIDTH, HEADS)
            taken += ROWS
        sums += tl.where(is_hub, tl.sum(part, axis=0)[None, :], 0.0)
        size = tl.where(is_hub, 0, size)
        most = tl.max(size)
    return sums


@triton.jit(do_not_specialize=["targets"])
def layer_inputs(
    x: tl.tensor,
    index: tl.tensor,
    indptr: tl.tensor,
    source: tl.tensor,
    edge_weight: tl.tensor,
    scale: tl.tensor,
    own_weight: tl.tensor,
    out: tl.tensor,
    targets: tl.int64,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Gather and aggregate in one pass: the sources' rows are read where they lie, and only the sums are written."""
    row, column = span(0, ROWS)[:, None], span(1, COLUMNS)[None, :]
    is_row = row < targets
    start, size = extent(indptr, row, is_row)
    sums = _sums(x, index, source, None, edge_weight, None, start, size, column, WIDTH, WIDTH, 1, ROWS, COLUMNS)
    if scale is not None:
        sums *= tl.load(scale + row, is_row, other=0)
    if own_weight is not None:
        sums += tl.load(own_weight + row, is_row, other=0) * _load_rows(x, index, row, is_row, column, WIDTH, WIDTH)
    into, is_entry = out + row * (PARTS * WIDTH) + column, is_row & (column < WIDTH)
    tl.store(into, sums, is_entry)
    if PARTS == 2:
        tl.store(into + WIDTH, _load_rows(x, index, row, is_row, column, WIDTH, WIDTH), is_entry)


@triton.jit(do_not_specialize=["sources", "targets"])
def layer_inputs_gradient(
    gradient: tl.tensor,
    bounds: tl.tensor,
    target: tl.tensor,
    order: tl.tensor,
    edge_weight: tl.tensor,
    scale: tl.tensor,
    own_weight: tl.tensor,
    activation: tl.tensor,
    out: tl.tensor,
    sources: tl.int64,
    targets: tl.int64,
    factor: tl.float32,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = span(0, ROWS)[:, None], span(1, COLUMNS)[None, :]
    is_row, is_target = row < sources, row < targets
    start, size = extent(bounds, row, is_row)
    stride: tl.constexpr = PARTS * WIDTH
    sums = _sums(
        gradient, None, target, order, edge_weight, scale, start, size, column, stride, WIDTH, 1, ROWS, COLUMNS
    )
    if own_weight is not None:
        of_sum = _load_rows(gradient, None, row, is_target, column, stride, WIDTH)
        sums += tl.load(own_weight + row, is_target, other=0) * of_sum
    if PARTS == 2:
        sums += _load_rows(gradient + WIDTH, None, row, is_target, column, stride, WIDTH)
    if activation is not None:
        sums = tl.where(_load_rows(activation, None, row, is_row, column, WIDTH, WIDTH) > 0, sums * factor, 0.0)
    tl.store(out + row * WIDTH + column, sums, is_row & (column < WIDTH))


@triton.jit(do_not_specialize=["count"])
def head_sums(
    x: tl.tensor,
    index: tl.tensor,
    indptr: tl.tensor,
    source: tl.tensor,
    order: tl.tensor,
    share: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    X_HEADS: tl.constexpr,
    OUT_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """All heads read the same values if `X_HEADS` is 1, and are added up if `OUT_HEADS` is 1."""
    row, column = span(0, ROWS)[:, None], span(1, COLUMNS)[None, :]
    start, size = extent(indptr, row, row < count)
    stride: tl.constexpr = X_HEADS * WIDTH
    sums, head = tl.zeros((ROWS, COLUMNS), tl.float32), tl.program_id(2)
    while head < HEADS:
        rows, weight = x + head % X_HEADS * WIDTH, share + head
        sums += _sums(
            rows, index, source, order, weight, None, start, size, column, stride, WIDTH, HEADS, ROWS, COLUMNS
        )
        head += OUT_HEADS
    tl.store(out + (row * OUT_HEADS + tl.program_id(2)) * WIDTH + column, sums, (row < count) & (column < WIDTH))


@triton.jit(do_not_specialize=["edges"])
def edge_dots(
    x: tl.tensor,
    index: tl.tensor,
    source: tl.tensor,
    y: tl.tensor,
    target: tl.tensor,
    out: tl.tensor,
    edges: tl.int64,
    X_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    edge = span(0, ROWS)[:, None]
    is_edge, head = edge < edges, tl.program_id(0) * 0
    one, other = tl.load(source + edge, is_edge, other=0), tl.load(target + edge, is_edge, other=0)
    while head < HEADS:
        products = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in tl.static_range(0, WIDTH, COLUMNS):
            column = first + tl.arange(0, COLUMNS)[None, :]
            left = _load_rows(x + head % X_HEADS * WIDTH, index, one, is_edge, column, X_HEADS * WIDTH, WIDTH)
            products += left * _load_rows(y + head * WIDTH, None, other, is_edge, column, HEADS * WIDTH, WIDTH)
        tl.store(out + edge * HEADS + head, tl.sum(products, axis=1)[:, None], is_edge)
        head += 1
