"""What a trial of a model's memory is given, and how it runs in a process of its own. This module needs no torch."""

import os
import pickle
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import raygnn
from raygnn.models.config import ModelConfig
from raygnn.models.dims import ModelDims
from raygnn.planning.memory.model import ModelTrial
from raygnn.planning.memory.workload import ShardShape
from raygnn.tasks.objective import Objective

# raygnn may be on this process's path alone. Its folder comes last, so that it hides nothing.
_PROGRAM = "import sys; sys.path.append(sys.argv[1]); from raygnn.jobs.trials.memory.step import main; main()"


class TrialFailed(Exception):
    """The model cannot be measured on the driver's machine. The message says why, as a clause to follow "since"."""


@dataclass(frozen=True)
class TrialFeatures:
    """How a node type's features are stored."""

    dtype: str
    sparse_entries: int | None = None
    """The mean number of values in a row, if they are sparse."""


@dataclass(frozen=True)
class TrialSeeds:
    """What the task's head is given for one training shard."""

    objective: Objective
    count: int
    negatives: int
    in_shard: bool
    shared: int = 0
    group_size: int = 1
    corrupts_sources: bool = False

    @property
    def of_negatives(self) -> tuple[int, ...]:
        """The settings that decide how many scores a link has."""
        return self.negatives, self.in_shard, self.shared, self.group_size, self.corrupts_sources


@dataclass(frozen=True)
class TrialRequest:
    """A model, and the shards on which its memory is to be measured."""

    model_config: ModelConfig
    dims: ModelDims
    features: list[TrialFeatures]
    """By node type."""
    training: ShardShape | None
    evaluation: ShardShape | None
    """Each is None if no such step is to be measured."""
    precision: str
    on_gpus: bool
    has_stored_sum: bool
    seeds: TrialSeeds | None = None
    """None for a graph that has no store, whose task is then left out."""
    weighted_degrees: bool = False
    embeddings: bool = False
    hops: int = 1
    """How many hops the model reads, if there is no shard to tell."""


def run_apart(request: TrialRequest, timeout_s: float) -> ModelTrial:
    """Run the trial of a built-in model in a new process, so that this one does not have to import torch."""
    command = [sys.executable, "-P", "-c", _PROGRAM, str(Path(raygnn.__file__).parents[1])]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    try:
        done = subprocess.run(
            command, input=pickle.dumps(request), capture_output=True, env=environment, timeout=timeout_s
        )
    except subprocess.TimeoutExpired:
        raise TrialFailed(f"its trial took more than {timeout_s:g} s") from None
    except OSError as error:
        raise TrialFailed(f"no process could be started for its trial ({error})") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise TrialFailed(f"its trial ended with {cause or f'status {done.returncode}'}")
    return cast(ModelTrial, pickle.loads(done.stdout))
