"""What trying a user's model out has shown of it. The driver reads this without torch."""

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
    """The attributes of `data`."""
    by_type: bool = False
    """Whether it takes dicts or `HeteroData`. Otherwise all types are joined, as by PyG's `to_homogeneous`."""
    integer_x: tuple[int, ...] = ()
    """The node types whose features it takes as integers."""
    integer_attr: bool = False
    as_vectors: bool = False
    """Whether a single column of integers comes as a vector."""
    without_reverses: bool = False
    """Whether the `rev_` edge types are left out, for a module that was built without them."""

    @property
    def parts(self) -> set[Part]:
        return {*self.args, *self.kwargs.values(), *self.in_data} - {"data"}


@dataclass(frozen=True)
class Lookup:
    """A column of features that the model casts to integers, or looks up in an embedding table."""

    table_rows: int
    """0 where no table is known."""
    of_edges: bool
    type_index: int
    column: int


@dataclass(frozen=True)
class ModelTraits:
    call: Call | None = None
    """None if the model could not be built in this process."""
    runs: bool = False
    """Otherwise the rest follows from its layers alone, and a trainer will report the model's error."""
    hops: int = 0
    """How far from a node the features are that reach its output, or 0 if none were seen to."""
    is_cut_off: bool = False
    """Whether it passes messages, of which none reaches the types that the task needs."""
    mixes_seeds: bool = False
    """Whether one seed's loss depends on the others of its batch, as under batch norm."""
    uses_weights: bool = False
    is_linear_in_weights: bool = False
    uses_edge_features: bool = False
    lookups: tuple[Lookup, ...] = ()
    unreached: frozenset[str] = frozenset()
    """The names of the parameters that its output does not depend on."""
    distributed_call: str | None = None
    """What it calls of `torch.distributed` if there is a process group."""
    needs_whole_graph: str | None = None
    """What it does that is right only if every call has the same graph, and the remedy."""
    ends_in: str | None = None
    """`softmax` or `sigmoid`, if it returns probabilities."""
