"""What raygnn learns about a user's model by running it on a small trial graph. This module needs no torch."""

from dataclasses import dataclass, field
from typing import Literal

Part = Literal["x", "edge_index", "adj_t", "edge_attr", "edge_weight", "edge_type", "node_type", "batch", "data"]
"""What an argument of `forward` is given, by PyG's name for it."""


@dataclass(frozen=True)
class Call:
    """How a module's `forward` is called."""

    args: tuple[Part, ...]
    kwargs: dict[str, Part] = field(default_factory=dict)
    in_data: tuple[Part, ...] = ()
    """The attributes to set on the `Data` or `HeteroData` object, if `forward` takes one."""
    by_type: bool = False
    """Whether `forward` takes dicts or `HeteroData`. Otherwise all types are joined, as by PyG's `to_homogeneous`."""
    integer_x: tuple[int, ...] = ()
    """The node types whose features are passed as integers."""
    integer_attr: bool = False
    as_vectors: bool = False
    """Whether a single column of integers is passed with shape `[N]` instead of `[N, 1]`."""
    without_reverses: bool = False
    """Whether the `rev_` edge types are left out, for a module that was built without them."""

    @property
    def parts(self) -> set[Part]:
        return {*self.args, *self.kwargs.values(), *self.in_data} - {"data"}


@dataclass(frozen=True)
class Lookup:
    """A column of features that the model casts to integers, or looks up in an embedding table."""

    table_rows: int
    """The number of rows in the embedding table, or 0 if no table is known."""
    of_edges: bool
    type_index: int
    column: int


@dataclass(frozen=True)
class ModelTraits:
    """The properties of a user's model that decide how a job samples for it, calls it and checks it."""

    call: Call | None = None
    """How to call the model, or None if it could not be built in this process."""
    runs: bool = False
    """Whether the trial ran. If not, the other fields come from the layers alone, and a trainer reports the error."""
    hops: int = 0
    """The receptive field: from how many hops away features reach a node's output. It is 0 if none were seen to."""
    is_cut_off: bool = False
    """Whether the model passes messages, but none of them reaches the node types that the task needs."""
    mixes_seeds: bool = False
    """Whether one seed's loss depends on the others of its batch, as under batch norm."""
    uses_weights: bool = False
    is_linear_in_weights: bool = False
    uses_edge_features: bool = False
    lookups: tuple[Lookup, ...] = ()
    unreached: frozenset[str] = frozenset()
    """The names of the parameters that the model's output does not depend on."""
    distributed_call: str | None = None
    """The function of `torch.distributed` that the model calls when there is a process group."""
    needs_whole_graph: str | None = None
    """For an error message: what the model does that is right only if every call gets the same graph, and the fix."""
    ends_in: str | None = None
    """`softmax` or `sigmoid`, if the model returns probabilities."""


Method = Literal["plain", "fused", "bipartite"]
"""How an operation runs: as written, with raygnn's kernels, or as a layer that is given (sources, targets)."""


@dataclass(frozen=True)
class NeededRows:
    """The part of a traced operation's result that the seeds' outputs depend on. It is the first rows."""

    of_edges: bool
    type_index: int
    hops: int = 0
    """The rows are those of the nodes within this many hops of the seeds, or of the edges into those nodes."""
    axis: int = 0
    method: Method = "plain"


@dataclass(frozen=True)
class TrimPlan:
    """How a user's model computes only the rows that are needed, in one mode: training or evaluation."""

    outline: tuple[str, ...]
    """The traced operations that were checked. A trainer uses the plan only for a trace that has the same."""
    needed: dict[str, NeededRows]
    """By the name of the operation. Those that the outputs do not depend on are left out."""
    first_sum: Literal["mean", "sum"] | None = None
    """How the model aggregates `x`, if it needs no more of the last hop than that plain mean or sum."""

    @property
    def hops(self) -> int:
        return max(each.hops for each in self.needed.values())


@dataclass(frozen=True)
class Trimming:
    """Whether a user's model is trimmed. The driver decides this once for all trainers."""

    training: TrimPlan | None = None
    evaluation: TrimPlan | None = None
    obstacle: str | None = None
    """Why the job's steps are not trimmed, as a clause. Evaluation may be, though training is not."""
