"""The CPU's fused layers against the plain torch that other devices run, whose gradients are autograd's."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch_geometric.nn

from raygnn.models.batch import Batch, EdgeBatch, IndexedRows, NodeBatch
from raygnn.models.builtin.base import model_named
from raygnn.models.cpu import pointers, threads
from raygnn.models.cpu.pointers import RowPointers, RowSums, Total
from raygnn.models.linear_layer import LinearLayer
from raygnn.models.networks import HomogeneousNetwork
from raygnn.models.ops import attention
from raygnn.models.ops.block import Block
from raygnn.models.ops.layers import run_layers
from tests.support.on_device import compute_as_on_a_gpu

MODELS = ["sage", "gcn", "gin", "gat", "gatv2"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(threads, "_ROWS_FOR_A_THREAD", 16)  # A chunk must start on a cache line, as real ones do.
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def random_batch(random, hops, width):
    """Targets may have no edges, repeated edges and self loops, and a hop may be empty."""
    ends = np.cumsum([random.integers(1, 60), *random.integers(0, 90, hops)])
    counts = random.integers(0, 5, ends[-2])
    reach = np.repeat(ends[1:], np.diff(ends[:-1], prepend=0))
    source, indptr = random.integers(np.repeat(reach, counts)), np.append(0, np.cumsum(counts))
    degree = torch.tensor(random.integers(4, 9, ends[-1])).int()
    arrays = torch.tensor(indptr).int(), torch.tensor(source).int(), indptr[ends[:-1]].tolist(), degree[: ends[-2]]
    x = torch.tensor(random.standard_normal((ends[-1], width))).bfloat16().float()
    nodes = NodeBatch(x, ends.tolist(), torch.tensor(random.permutation(ends[-2])))
    return Batch([nodes], [EdgeBatch(*arrays, 0, 0, plain_degree=degree)], None, 7, 0)


def with_nodes(batch, **changes):
    return replace(batch, nodes=[replace(batch.nodes[0], **changes)])


def scattered(x, dtype=torch.float32):
    """The same rows, shuffled over two arrays."""
    order = torch.randperm(len(x))
    return RowPointers.to(*(each.clone() for each in x[order].to(dtype).chunk(2))).select(order.argsort().int().numpy())


def network_of(name, width, hops, dropout=0.0):
    model = model_named(name)
    args = {**model.pyg_args, **({"heads": 2} if "heads" in model.settings else {})}
    module = getattr(torch_geometric.nn, model.pyg_class)(width, 8, hops, 3, dropout=dropout, **args)
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return HomogeneousNetwork(model, module, None)


def outputs_and_gradients(network, batch, *inputs):
    out = network(batch)[0]
    with torch.no_grad():
        torch.testing.assert_close(out, network(batch)[0])
    weights = torch.arange(out.numel()).view_as(out).cos()
    found = torch.autograd.grad((out * weights).sum(), [*inputs, *network.parameters()])
    return torch.cat([each.flatten().float() for each in (out, *found)])


def in_plain_torch(monkeypatch):
    monkeypatch.setattr(pointers, "uses_numba", lambda _: False)


def error_of(found, expected):
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("seed", range(12))
def test_outputs_and_gradients_are_autograds(monkeypatch, name, seed):
    random, hops = np.random.default_rng(seed), 1 + seed % 4
    torch.manual_seed(seed)
    torch.set_num_threads(1 + 2 * (seed % 3 == 0))
    width = [3, 6, 70][seed // 4]
    batch, network = random_batch(random, hops, width), network_of(name, width, hops, dropout=0.3 * (seed % 2))
    x = batch.nodes[0].x
    learned = x.clone().requires_grad_()
    forms = [batch, *(with_nodes(batch, x=scattered(x, dtype)) for dtype in (torch.float32, torch.bfloat16))]
    found = [outputs_and_gradients(network, each) for each in forms]
    with_input = outputs_and_gradients(network, with_nodes(batch, x=learned), learned)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = outputs_and_gradients(network, forms[1])

    in_plain_torch(monkeypatch)
    expected = outputs_and_gradients(network, batch)
    assert error_of(found[0], expected) < 2e-6
    assert all(torch.equal(each, found[0]) for each in found), "Where the rows lie must not change a bit"
    assert error_of(with_input, outputs_and_gradients(network, with_nodes(batch, x=learned), learned)) < 2e-6
    outputs = slice(3 * batch.nodes[0].hop_ends[0])
    assert 1e-4 < error_of(rounded[outputs], expected[outputs]) < 0.03
    assert error_of(rounded, expected) < 0.5  # Rounding may flip a ReLU, and there are few.


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("seed", [1, 6, 11])
def test_the_gpus_fused_layers_give_the_same(monkeypatch, name, seed):
    random, hops, width = np.random.default_rng(seed), 1 + seed % 4, [3, 6, 70][seed // 4]
    torch.manual_seed(seed)
    batch, network = random_batch(random, hops, width), network_of(name, width, hops, dropout=0.3 * (seed % 2))
    x, order = batch.nodes[0].x, torch.randperm(batch.nodes[0].hop_ends[-1])
    learned, indexed = x.clone().requires_grad_(), IndexedRows(x[order].bfloat16(), order.argsort().int())
    expected = outputs_and_gradients(network, with_nodes(batch, x=learned), learned)

    compute_as_on_a_gpu(monkeypatch, None)
    assert error_of(outputs_and_gradients(network, with_nodes(batch, x=learned), learned), expected) < 2e-6
    found = outputs_and_gradients(network, with_nodes(batch, x=indexed))
    assert error_of(found, outputs_and_gradients(network, batch)) < 2e-6


@pytest.mark.parametrize("name", ["sage", "gcn", "gin"])
@pytest.mark.parametrize("form", ["dense", "in place", "plain torch"])
def test_a_stored_sum_stands_for_the_first_layers_edges(monkeypatch, name, form):
    torch.manual_seed(0)
    batch, network = random_batch(np.random.default_rng(1), 2, 6), network_of(name, 6, 2)
    x, block = batch.nodes[0].x, Block.within(1, batch)
    term = model_named(name).linear_layers(network.module.convs[0], block)[0].neighbors
    term = replace(term, weight=torch.eye(6), own_weight=term.own_weight if name == "gcn" else None)
    stored = run_layers(x, [LinearLayer(block.targets, term)])
    expected = outputs_and_gradients(network, batch)

    edges, kept = batch.edges[0], batch.edges[0].hop_ends[0]
    edges = replace(edges, indptr=edges.indptr.clamp(max=kept), source=edges.source[:kept], hop_ends=[kept, kept])
    batch = with_nodes(replace(batch, edges=[edges]), neighbor_sum=scattered(stored) if form == "in place" else stored)
    if form == "plain torch":
        in_plain_torch(monkeypatch)
    assert error_of(outputs_and_gradients(network, batch), expected) < 2e-6


@pytest.mark.parametrize("dtype", pointers.DTYPES)
@pytest.mark.parametrize("width", [0, 1, 37, 300, 5000])
def test_a_total_is_rounded_and_gated_as_torch_does(dtype, width):
    torch.manual_seed(width)
    torch.set_num_threads(2)
    x, other, gate = torch.randn(70, width), torch.randn(50, width), torch.randn(60, width).relu().to(dtype)
    ties = [1 + 2**-8, 1 + 3 * 2**-8]
    x[50:56] = torch.tensor([torch.nan, torch.inf, -torch.inf, torch.finfo().max, *ties])[:, None]
    gate[0] = torch.nan
    total = Total([RowSums.each(scattered(x)), RowSums.each(scattered(other, torch.bfloat16))])
    expected = torch.cat([x[:50] + other.bfloat16(), x[50:]])[10:].to(dtype)
    for given, wanted in ((None, expected), (gate, torch.ops.aten.threshold_backward(expected, gate, 0))):
        torch.testing.assert_close(total.of(slice(10, 70), dtype, given), wanted, rtol=0, atol=0, equal_nan=True)


def test_too_few_rows_are_an_error_and_are_never_read():
    batch = random_batch(np.random.default_rng(0), 1, 4)
    block, short = Block.within(0, batch), batch.nodes[0].x[: int(batch.edges[0].source.max())]
    with pytest.raises(IndexError):
        block.convolve(short, torch.eye(4), block.mean_weight)
    with pytest.raises(IndexError):
        attention.additive_scores(block, short, batch.nodes[0].x)
