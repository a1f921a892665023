"""The Triton kernels against the torch operations. With no GPU they run in Triton's interpreter."""

import os

import pytest
import torch

from raygnn.device_ops.with_torch import RANK_BITS, UNSEEN, TorchOps

with_triton = pytest.importorskip("raygnn.device_ops.with_triton")
DEVICE = torch.device("cpu" if os.environ.get("TRITON_INTERPRET") else "cuda")
pytestmark = [pytest.mark.gpu] * (DEVICE.type == "cuda")
TORCH = TorchOps()


@pytest.fixture
def triton():
    """With the tiles that a GPU gets."""
    torch.manual_seed(0)
    return with_triton.TritonOps()


def csr(rows, most, sources):
    sizes = (most * torch.rand(rows) ** 3).int()
    indptr = torch.cat([sizes.new_zeros(1), sizes]).cumsum(0, dtype=torch.int32)
    return indptr.to(DEVICE), torch.randint(sources, (int(indptr[-1]),), dtype=torch.int32).to(DEVICE)


@pytest.mark.parametrize(
    ("fan_out", "odd", "key"), [(0, False, 1), (1, True, 0), (5, False, 2**63 - 1), (16, True, 2**40)]
)
def test_draw(triton, fan_out, odd, key):
    sizes = torch.cat([torch.tensor([0, 2**33]), torch.randint(25, (98,))])  # The hub takes positions past 32 bits.
    indptr, ids = torch.cat([sizes[:1], sizes]).cumsum(0).to(DEVICE), (torch.randperm(100) << 30).to(DEVICE)
    arguments = indptr, ids, torch.randperm(100).int().to(DEVICE), fan_out, key, odd
    torch.testing.assert_close(triton.draw(*arguments), TORCH.draw(*arguments), atol=0, rtol=0)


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


@pytest.mark.parametrize(
    ("width", "stored", "dtype", "indexed"),
    [
        (5, torch.float32, torch.float32, False),
        (130, torch.float16, torch.float32, True),
        (8, torch.bfloat16, torch.bfloat16, True),
    ],
)
def test_mean_and_own(triton, width, stored, dtype, indexed):
    x, index = torch.randn(50, width).to(DEVICE, stored), torch.randperm(50)[:30].int().to(DEVICE) if indexed else None
    arguments = x, index, *csr(10, 12, 30), dtype
    torch.testing.assert_close(triton.mean_and_own(*arguments), TORCH.mean_and_own(*arguments))
    assert triton.launched == {"mean_and_own"}


@pytest.mark.parametrize("width", [7, 130])
def test_the_gradient_is_autograds(triton, width):
    given, (indptr, source) = torch.randn(9, width, device=DEVICE, requires_grad=True), csr(7, 60, 8)
    activation = given.relu() * TORCH.dropout_mask(torch.arange(9, device=DEVICE), width, 0.25, 3)
    gradient = torch.randn(7, 2 * width, device=DEVICE)
    TORCH.mean_and_own(activation, None, indptr, source, torch.float32).backward(gradient)
    for ops in (TORCH, triton):
        torch.testing.assert_close(
            ops.mean_and_own_gradient(gradient, indptr, source, activation.detach(), 4 / 3), given.grad
        )


@pytest.mark.parametrize(("width", "p"), [(1, 0.5), (37, 0.3), (130, 0.999)])
def test_dropout(triton, width, p):
    ids, x, key = torch.arange(20, device=DEVICE) * 7919 << 28, torch.randn(20, width, device=DEVICE), 2**62 + 11
    x[3, 0] = torch.nan
    assert torch.equal(triton.dropout_mask(ids, width, p, key), TORCH.dropout_mask(ids, width, p, key))
    found, expected = (ops.relu_dropout_(x.clone(), ids, p, key) for ops in (triton, TORCH))
    torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True)
