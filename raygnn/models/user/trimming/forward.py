"""`TrimmedForward`: what a trainer calls in place of a user's `forward`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from raygnn.device_ops.errors import is_out_of_memory
from raygnn.models.batch import Batch
from raygnn.models.dims import ModelDims
from raygnn.models.tracing.debugger import without_breakpoints
from raygnn.models.tracing.effects import hook_tables
from raygnn.models.tracing.tracer import NotLayerwise
from raygnn.models.traits import Call, TrimPlan
from raygnn.models.user.trimming.evaluation import Evaluation
from raygnn.models.user.trimming.program import Program
from raygnn.models.user.trimming.subgraph import Subgraph


class TrimmedForward:
    """Runs a module's trace by its plan, in one mode. It traces again if anything that `forward` reads has changed."""

    def __init__(self, module: nn.Module, call: Call, dims: ModelDims, plan: TrimPlan) -> None:
        self._module, self._call, self._dims, self._plan = module, call, dims, plan
        self._program: Program | None = None
        self.obstacle: str | None = None
        """Why the last call returned None. Hooks are not reported, since raygnn adds some to a trainer's first call."""

    def __call__(self, batch: Batch) -> Any:
        """Return what `forward` would, but only for the seeds. Return None if the module itself must run instead.

        It must if it now does something else than was checked. It also must if an operation fails, so that the error
        has the user's own lines in its traceback.
        """
        if (program := self.program()) is None:
            return None
        with self._noting_failure():
            return Evaluation(program, self._plan.needed, Subgraph(batch, self._call, self._dims)).run()
        return None

    def program(self) -> Program | None:
        """Return the trace of the module as it is now, or None if the module itself must run."""
        self.obstacle = None
        with self._noting_failure():
            if self._program is None or not self._program.is_current:
                if any(hook_tables(self._module).values()):
                    return None
                self._program = without_breakpoints(self._traced)
            return self._program
        return None

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.obstacle = str(error) if isinstance(error, NotLayerwise) else f"it raises {type(error).__name__}"

    def forget(self) -> None:
        """Have the next call trace the module again."""
        self._program = None

    def _traced(self) -> Program:
        program = Program(self._module, self._call, self._dims)
        if program.outline != self._plan.outline:
            raise NotLayerwise(
                "its forward now runs other operations, or layers with other settings, than were checked"
            )
        return program
