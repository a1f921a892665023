"""The Triton kernels against the torch operations. With no GPU they run in Triton's interpreter."""

import os

import pytest
import torch

from raygnn.device_ops.with_torch import RANK_BITS, UNSEEN, TorchOps

with_triton = pytest.importorskip("raygnn.device_ops.with_triton")
DEVICE = torch.device("cpu" if os.environ.get("TRITON_INTERPRET") else "cuda")
pytestmark = [pytest.mark.gpu] * (DEVICE.type == "cuda")
TORCH, SOURCES = TorchOps(), 20


@pytest.fixture
def triton():
    """With the tiles that a GPU gets."""
    torch.manual_seed(0)
    return with_triton.TritonOps()


def with_hubs():
    """Return `indptr` and `source`. Some targets have no edges, two of the same size are hubs, and so is a source."""
    sizes = torch.tensor([0, 3, 0, 50, 1, 32, 50, 33, 2], dtype=torch.int32)
    source = (SOURCES * torch.rand(int(sizes.sum())) ** 4).int()
    return sizes.cumsum(0, dtype=torch.int32).to(DEVICE), source.to(DEVICE)


@pytest.mark.parametrize(
    ("fan_out", "odd", "key"), [(0, False, 1), (1, True, 0), (5, False, 2**63 - 1), (16, True, 2**40)]
)
def test_draw(triton, fan_out, odd, key):
    sizes = torch.cat([torch.tensor([0, 2**33]), torch.randint(25, (98,))])  # The hub takes positions past 32 bits.
    indptr, ids = torch.cat([sizes[:1], sizes]).cumsum(0).to(DEVICE), (torch.randperm(100) << 30).to(DEVICE)
    arguments = indptr, ids, (torch.randperm(101) - 1).int().to(DEVICE), fan_out
    expected = TORCH.draw(*arguments, key, odd)
    assert expected.degree[arguments[2] < 0].tolist() == [0]
    for ops, given in ((triton, key), *((each, torch.tensor(key, device=DEVICE)) for each in (triton, TORCH))):
        torch.testing.assert_close(ops.draw(*arguments, given, odd), expected, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_relabel_numbers_new_nodes_in_the_order_of_their_slots(triton, dtype):
    neighbours, position = torch.randint(300, (900,), dtype=dtype), torch.randint(-200, 900, (1300,)).clamp(min=-1)
    index_of = {node: at for at, node in enumerate(torch.randperm(300)[:40].tolist())}
    start = torch.full((300,), UNSEEN, dtype=torch.int32).index_put_(
        (torch.tensor([*index_of]),), torch.arange(40).int()
    )
    expected = [index_of.setdefault(node, len(index_of)) for node in neighbours[position[position >= 0]].tolist()]
    for ops in (TORCH, triton):
        table, source = start.to(DEVICE, copy=True), torch.empty(1300, dtype=dtype, device=DEVICE)
        for first, part in zip((0, 701), position.to(DEVICE).split(701), strict=True):
            ops.claim(neighbours.to(DEVICE), part, table, 40, source, first)
        entry, ranks = ops.rank(source, table, 40)
        added, edges = divmod(int(ranks[-1]), 1 << RANK_BITS)
        local, new = ops.relabel(source, entry, ranks, table, 40, edges, added)
        assert (local.tolist(), new.tolist()) == (expected, [*index_of][40:])
        assert table.tolist() == [index_of.get(node, UNSEEN) for node in range(300)]


def factors(indptr, source, given):
    """Return `edge_weight`, `scale` and `own_weight`, each only if its letter is given, and their matrix."""
    sizes = {"e": len(source), "s": len(indptr) - 1, "o": len(indptr) - 1}
    edge, scale, own = (torch.randn(size, device=DEVICE) if name in given else None for name, size in sizes.items())
    matrix = dense_matrix(indptr, source, torch.ones(len(source), device=DEVICE) if edge is None else edge)
    matrix = matrix if scale is None else matrix * scale[:, None]
    diagonal = 0 if own is None else torch.eye(*matrix.shape, device=DEVICE) * own[:, None]
    return (edge, scale, own), matrix + diagonal


def dense_matrix(indptr, source, weight):
    target = torch.repeat_interleave(indptr.diff())
    return weight.new_zeros(len(indptr) - 1, SOURCES).index_put((target, source), weight, accumulate=True)


@pytest.mark.parametrize(
    ("width", "stored", "dtype", "indexed", "given", "root"),
    [
        (5, torch.float32, torch.float32, False, "", False),
        (130, torch.float16, torch.float32, True, "s", True),
        (8, torch.bfloat16, torch.bfloat16, True, "eso", False),
    ],
)
def test_layer_inputs(triton, width, stored, dtype, indexed, given, root):
    x, edges = torch.randn(50, width).to(DEVICE, stored), with_hubs()
    index = torch.randperm(50)[:SOURCES].int().to(DEVICE) if indexed else None
    weights, matrix = factors(*edges, given)
    rows = (x[index] if indexed else x[:SOURCES]).float()
    expected = torch.cat([matrix @ rows, *[rows[: len(matrix)]] * root], dim=1).to(dtype)
    for ops in (TORCH, triton):
        found = ops.layer_inputs(x, index, *edges, *weights, root, dtype)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=2 * torch.finfo(dtype).eps)
    assert triton.launched == {"layer_inputs"}


@pytest.mark.parametrize(("width", "given", "root", "gated"), [(7, "eso", False, False), (130, "s", True, True)])
def test_the_gradient_of_layer_inputs_is_autograds(triton, width, given, root, gated):
    leaf, edges = torch.randn(SOURCES, width, device=DEVICE, requires_grad=True), with_hubs()
    x = leaf.relu() * TORCH.dropout_mask(torch.arange(SOURCES, device=DEVICE), width, 0.25, 3) if gated else leaf
    weights, matrix = factors(*edges, given)
    gradient = torch.randn(len(matrix), (1 + root) * width, device=DEVICE)
    torch.cat([matrix @ x, *[x[: len(matrix)]] * root], dim=1).backward(gradient)
    for ops in (TORCH, triton):
        out, activation = torch.full_like(leaf, torch.nan), x.detach() if gated else None
        ops.layer_inputs_gradient_(out, gradient, *edges, *weights, activation, 4 / 3)
        torch.testing.assert_close(out, leaf.grad, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("x_heads", "heads", "width"), [(1, 2, 130), (3, 3, 5)])
def test_head_sums_and_their_gradients_are_autograds(triton, x_heads, heads, width):
    (indptr, source), index = with_hubs(), torch.randperm(SOURCES).int().to(DEVICE)
    x = torch.randn(SOURCES, x_heads, width, device=DEVICE, requires_grad=True)
    share = torch.randn(len(source), heads, device=DEVICE, requires_grad=True)
    expected = torch.stack([dense_matrix(indptr, source, share[:, at]) @ x[:, at % x_heads] for at in range(heads)], 1)
    expected.backward(gradient := torch.randn(expected.shape, device=DEVICE))
    table, weight, target = x.detach()[index.argsort()], share.detach(), torch.repeat_interleave(indptr.diff())
    for ops in (TORCH, triton):
        found = (
            ops.head_sums(table, index, indptr, source, weight),
            ops.head_sums_gradient_(torch.full_like(x, torch.nan), gradient, indptr, source, weight),
            ops.edge_dots(table, index, source, gradient, target),
        )
        torch.testing.assert_close(found, (expected, x.grad, share.grad), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("width", "p"), [(1, 0.5), (37, 0.3), (130, 0.999)])
def test_dropout(triton, width, p):
    ids, x, key = torch.arange(20, device=DEVICE) * 7919 << 28, torch.randn(20, width, device=DEVICE), 2**62 + 11
    x[3, 0] = torch.nan
    assert torch.equal(triton.dropout_mask(ids, width, p, key), TORCH.dropout_mask(ids, width, p, key))
    stored = torch.tensor(key, device=DEVICE)
    found, expected = triton.relu_dropout_(x.clone(), ids, p, stored), TORCH.relu_dropout_(x.clone(), ids, p, key)
    torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True)
