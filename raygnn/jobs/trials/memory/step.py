"""Builds a model, and measures its training and evaluation steps on shards of growing size."""

import io
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from typing import cast
from unittest import mock

import torch
from torch import Tensor, nn

from raygnn.device_ops.selection import without_numba
from raygnn.jobs.trials.building import SparingMemory
from raygnn.jobs.trials.memory.allocations import Allocations, peak_at
from raygnn.jobs.trials.memory.batches import SmallShard
from raygnn.jobs.trials.memory.request import TrialFailed, TrialRequest
from raygnn.models.batch import Batch
from raygnn.models.building import build_network
from raygnn.models.cpu import pointers
from raygnn.models.networks import Encoded
from raygnn.models.user.network import UserNetwork
from raygnn.models.weights import weights_of
from raygnn.planning.memory.model import ModelTrial, StepTrial
from raygnn.planning.memory.workload import ShardShape
from raygnn.spec.units import MB
from raygnn.tasks.heads import build_head
from raygnn.training.precision import has_instructions

_CPU = torch.device("cpu")
_FIRST_SIZE = 2_000  # nodes and edges
# A shard is this many times the last. They are no round numbers, so that no two growing blocks get the same size.
_FIRST_GROWTH, _LEAST_GROWTH, _MOST_GROWTH = 4.3, 2.3, 17.3
_MOST_BYTES = 128 * MB  # that a trial step's growing blocks may be expected to take
_HUGE_GRADIENT = 256 * MB  # A larger one is counted without being computed.
_SMALL_SHARD = 20_000  # nodes and edges


def measure(request: TrialRequest) -> ModelTrial:
    """Run the trial in this process, or raise `TrialFailed`. It changes torch's generator and number of threads.

    What the model prints is dropped, and its breakpoints are skipped.
    """
    torch.set_num_threads(1)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys, "breakpointhook", lambda *_, **__: None))
        if request.model_config.built_in is None:
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(redirect_stderr(io.StringIO()))
        if request.on_gpus:
            stack.enter_context(without_numba())
        try:
            return _Trial(request).run()
        except Exception as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise TrialFailed(f"it fails on a trial batch on the driver's CPU ({cause})") from error


def main() -> None:
    """Serve `run_apart`: read a request from standard input, and write the result to standard output."""
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)
        pickle.dump(measure(pickle.load(sys.stdin.buffer)), output)
    os._exit(0)  # Unloading torch takes a second.


class _Trial:
    """A throw-away copy of a job's network and head, called as a trainer calls them."""

    def __init__(self, request: TrialRequest) -> None:
        self._request = request
        self._is_bf16 = request.precision == "bf16" and has_instructions("bf16", _CPU)
        with SparingMemory():
            self._network = network = build_network(request.model_config, request.dims, 0).cpu()
        if not request.on_gpus:
            network.compile_kernels()
        hops = len(shard.edges) if (shard := request.training or request.evaluation) else request.hops
        with torch.no_grad():  # This initialises lazy parameters.
            widths = [out.shape[1] for out in network.eval()(network.trial_graph(_CPU).whole(hops)).values()]
        self._width, self._forward = network.hidden_width(_CPU), cast(Callable[[Batch], Encoded], network)
        stored = [getattr(torch, x.dtype) in pointers.DTYPES and x.sparse_entries is None for x in request.features]
        self._in_place = network.takes_indexed_rows and all(stored) and not request.on_gpus
        self._head = build_head(replace(request.seeds.objective, own_loss=None), widths) if request.seeds else None

    def run(self) -> ModelTrial:
        request, decoder = self._request, self._head.decoder if self._head else nn.Identity()
        parameters = [each for part in (self._network, decoder) for each in part.parameters() if each.requires_grad]
        huge = [each for each in parameters if each.nbytes > _HUGE_GRADIENT]
        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(_drop_gradient)
        for parameter in huge if len(huge) < len(parameters) else ():
            parameter.requires_grad_(False)
        training = self._step(request.training, learns=True) if request.training else None
        return ModelTrial(
            sum(each.numel() for each in parameters),
            sum(each.nbytes for each in weights_of(self._network.module, decoder).values()),
            self._width,
            training and replace(training, fixed=training.fixed + max((each.nbytes for each in huge), default=0)),
            self._step(request.evaluation, learns=False) if request.evaluation else None,
            self._in_place,
        )

    def _step(self, shape: ShardShape, *, learns: bool) -> StepTrial:
        """Measure ever larger shards, up to the real one or to `_MOST_BYTES`, and extrapolate from the last two."""
        typed = shape.by_type(len(self._request.dims.node_types), len(self._request.dims.edge_types))
        self._network.train(learns)
        trimming = self._request.model_config.trimming
        runs_own_code = learns and not (trimming and trimming.training)
        if isinstance(self._network, UserNetwork) and runs_own_code and typed.size < _SMALL_SHARD:
            # In training mode its `forward` may log or count steps, and here it has little to drop out.
            self._network.module.training, self._forward = False, self._network.untrimmed
        step = self._learn if learns else self._evaluate
        in_place, degrees = self._in_place, self._network.needs_degrees

        def batch(scale: float) -> Batch:
            return SmallShard(self._request, typed, scale, in_place=in_place, degrees=degrees).batch(learns=learns)

        def record(scale: float) -> Allocations:
            return Allocations.of(partial(step, batch(scale)), scale)

        first = min(1, _FIRST_SIZE / typed.size)
        step(batch(first))  # A first call may trace or compile.
        smaller, larger = None, record(first)
        while larger.scale < 1:
            scale = min(1, larger.scale * (_MOST_GROWTH if smaller else _FIRST_GROWTH))
            while scale > _LEAST_GROWTH * larger.scale and peak_at(scale, larger, smaller).growing > _MOST_BYTES:
                scale *= 0.9
            if smaller and peak_at(scale, larger, smaller).growing > _MOST_BYTES:
                break
            smaller, larger = larger, record(scale)
        peak = peak_at(1, larger, smaller)
        return StepTrial(typed.totals(), peak.fixed, peak.growing, peak.largest)

    def _learn(self, batch: Batch) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=self._is_bf16):
            encoded = self._forward(batch)
        if self._head is None or batch.seeds is None or self._request.seeds is None:
            torch.stack([out.float().square().sum() for out in encoded.values()]).sum().backward()
        else:
            task = self._request.seeds.objective.task
            outputs = task.training_outputs(self._head.decoder, encoded, batch.seeds)
            loss = torch.stack([self._head.loss(out, task.example_labels(out.detach())) for out in outputs]).sum()
            del encoded, outputs
            loss.backward()

    @torch.no_grad()
    def _evaluate(self, batch: Batch) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=self._is_bf16):
            (self._network.with_embeddings if self._request.embeddings else self._network)(batch)


def _drop_gradient(parameter: Tensor) -> None:
    """Free a gradient once it is complete, as DDP does when it has copied it into a bucket."""
    parameter.grad = None
