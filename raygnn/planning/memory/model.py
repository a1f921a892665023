"""A model's parameters, and the most that its activations hold at once on one shard.

The counts follow `models/ops/layers.py` and `models/ops/sage_stack.py`. They are in float32 values per node or edge,
and bf16 is not assumed to save any.
"""

from dataclasses import dataclass
from itertools import pairwise

from raygnn.embeddings.settings import PLANES
from raygnn.graph.format.dimensions import Dimensions
from raygnn.planning.memory.workload import ShardShape
from raygnn.spec.job import JobSpec

GATHER_COST = 16  # of moving one value along an edge, in multiply-adds of a matrix product
_GUESSED_WIDTH = 256
_WIDTH_WORDS = ("hidden", "width", "dim")


@dataclass(frozen=True)
class ModelSize:
    name: str | None
    """None for the user's own."""
    widths: list[int]
    """The input's, then each layer's output's."""
    heads: int
    dropout: bool
    parameters: int
    learned: tuple[int, ...] = ()
    """The width of each node type's learned embeddings."""
    learned_planes: int = 0

    @classmethod
    def of(cls, spec: JobSpec, graph: Dimensions, module_sizes: tuple[int, int] | None = None) -> "ModelSize":
        """`module_sizes` are the hidden width and the parameter count that a trainer has reported."""
        model = spec.model
        named = [v for k, v in model.args.items() if isinstance(v, int) and any(word in k for word in _WIDTH_WORDS)]
        hidden = model.hidden or (module_sizes[0] if module_sizes else max(named, default=_GUESSED_WIDTH))
        learned = tuple(model.learned_width(name, width) for name, _, width in graph.node_types)
        inputs = max(
            [1, graph.features, *(each[2] + more for each, more in zip(graph.node_types, learned, strict=True))]
        )
        # The typed model is sized as a user's is: generously, and measured when the first trainer starts.
        is_typed = graph.edge_types > 1 or len(graph.node_types) > 1 or graph.edge_features > 0 or model.name == "rgcn"
        outputs = hidden if spec.task.on_edges or is_typed else graph.classes
        widths, heads, parameters = [inputs, *[hidden] * (spec.num_layers - 1), outputs], model.heads or 1, 0
        for inputs, outputs in pairwise([*widths[:-1], widths[-1] * heads]):
            second_matrix = {"gcn": 0, "gat": 0, "gin": outputs * outputs}.get(model.name or "", inputs * outputs)
            parameters += (inputs * outputs + second_matrix + 3 * outputs) * graph.edge_types
        parameters = module_sizes[1] if module_sizes else parameters
        planes = PLANES if spec.training.epochs else 1
        return cls(None if is_typed else model.name, widths, heads, model.dropout != 0, parameters, learned, planes)

    def is_one_function(self, sparse_input: bool, on_gpus: bool) -> bool:
        """Tell whether the model runs through `models/ops/sage_stack.py`."""
        return self.name == "sage" and not (sparse_input or on_gpus or any(self.learned))

    def activations(self, shape: ShardShape, *, learning: bool, sparse_input: bool, on_gpus: bool) -> int:
        """Bytes kept for the backward pass, plus the most that any one layer adds for a moment."""
        if self.is_one_function(sparse_input, on_gpus):
            return 4 * self._sage_stack(shape, learning)
        kept, passing = 0, 0
        for depth in range(len(self.widths) - 1):
            layer = self._users_layer if self.name is None else self._built_in_layer
            saved, temporary = layer(depth, shape, sparse_input and depth == 0)
            kept, passing = (
                (kept + saved, max(passing, temporary)) if learning else (0, max(passing, saved + temporary))
            )
        return 4 * (kept + passing)

    def _sage_stack(self, shape: ShardShape, learning: bool) -> int:
        """Each layer's joined inputs and its outputs, and in the backward pass the gradients of the former."""
        layers = list(zip(reversed(shape.nodes[:-1]), pairwise(self.widths), strict=True))
        joined, results = zip(*((rows * 2 * inputs, rows * outputs) for rows, (inputs, outputs) in layers), strict=True)
        return sum(results) + (sum(joined) + max(joined[1:], default=0) if learning else 0)

    def _built_in_layer(self, depth: int, shape: ShardShape, sparse: bool) -> tuple[int, int]:
        hops_left = len(shape.edges) - 1 - depth
        sources, targets, edges = shape.nodes[hops_left + 1], shape.nodes[hops_left], shape.edges[hops_left]
        inputs, outputs = self.widths[depth : depth + 2]
        result = targets * outputs * (3 if self.dropout and hops_left else 1)
        input_gradient = 2 * sources * inputs if depth else 0
        if self.name == "gat":
            wide = outputs * (1 if hops_left else self.heads)
            saved = result + (sources + targets) * wide + edges * (8 * self.heads + 6)
            return saved, max(3 * sources * wide, input_gradient) + 8 * edges
        projects_first = sparse or (sources - targets) * inputs * outputs < GATHER_COST * edges * (inputs - outputs)
        saved = result + 6 * edges + (sources * outputs if projects_first else targets * inputs)
        saved += targets * outputs if self.name == "gin" else 0
        return saved, max(2 * targets * outputs, input_gradient) + 4 * edges

    def _users_layer(self, depth: int, shape: ShardShape, sparse: bool) -> tuple[int, int]:
        """As a plain PyG layer: every node at every layer, and a message for each edge."""
        nodes, edges = shape.nodes[-1], shape.edges[-1]
        inputs, outputs = self.widths[depth : depth + 2]
        saved = nodes * (inputs * (2 if sparse else 1) + 3 * outputs) + 6 * edges
        return saved, (edges + 2 * nodes) * max(inputs, outputs)
