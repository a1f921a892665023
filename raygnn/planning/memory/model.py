"""A model's parameters and its peak activations on one shard. A built-in model gives the figures for its own layers."""

from dataclasses import dataclass
from itertools import pairwise

from raygnn.embeddings.settings import PLANES
from raygnn.graph.format.dimensions import Dimensions
from raygnn.models.builtin.base import BuiltInModel, LayerShape, LayerwiseSize, model_named
from raygnn.planning.memory.workload import ShardShape
from raygnn.spec.job import JobSpec

_GUESSED_WIDTH = 256
_WIDTH_WORDS = ("hidden", "width", "dim")
_LIKE_SAGE = BuiltInModel()  # for what is not known of a user's model


@dataclass(frozen=True)
class ModelSize:
    """The sizes of a job's model, worked out without building it."""

    built_in: BuiltInModel | None
    """None for a user's model and for `TypedGNN`. Those are sized generously, and measured as a trainer starts."""
    widths: list[int]
    """The width of the input, and then of each layer's output."""
    heads: int
    dropout: bool
    parameters: int
    learned: tuple[int, ...] = ()
    """The width of each node type's learned embeddings."""
    learned_planes: int = 0
    """The arrays that are kept for each embedding table: the values, and in training the optimiser's state."""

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
        built_in = model_named(model.name) if model.name else None
        has_types = graph.edge_types > 1 or len(graph.node_types) > 1 or graph.edge_features > 0
        is_typed = has_types or (built_in is not None and built_in.pyg_class is None)
        outputs = hidden if spec.task.on_edges or is_typed else graph.classes
        widths, heads = [inputs, *[hidden] * (spec.num_layers - 1), outputs], model.heads or 1
        layers = pairwise([*widths[:-1], widths[-1] * heads])
        estimate = graph.edge_types * sum((built_in or _LIKE_SAGE).parameters(*layer) for layer in layers)
        parameters = module_sizes[1] if module_sizes else estimate
        planes = PLANES if spec.training.epochs else 1
        return cls(None if is_typed else built_in, widths, heads, model.dropout != 0, parameters, learned, planes)

    def layers(self, sparse_input: bool) -> list[LayerShape]:
        last = len(self.widths) - 2
        return [
            LayerShape(*widths, self.heads, depth == 0, depth == last, sparse_input and depth == 0, self.dropout)
            for depth, widths in enumerate(pairwise(self.widths))
        ]

    def layerwise_size(self, layer: LayerShape, *, learning: bool) -> LayerwiseSize:
        return (self.built_in or _LIKE_SAGE).layerwise_size(layer, learning=learning)

    def operations(self, shape: ShardShape) -> int:
        """Estimate the floating-point operations of the matrix products in one shard's forward and backward pass."""
        total = 0
        for hops_left, layer in enumerate(reversed(self.layers(sparse_input=False))):
            rows = shape.nodes[-1 if self.built_in is None else hops_left]
            products = 2 if layer.is_first else 3  # The features need no gradient.
            total += 2 * products * rows * (self.built_in or _LIKE_SAGE).parameters(layer.inputs, layer.outputs)
        return total

    def fused_activations(self, shape: ShardShape, *, learning: bool, sparse_input: bool, on_gpus: bool) -> int | None:
        """Return the peak bytes of the model's fused forward pass, or None if the job cannot use one."""
        if self.built_in is None or sparse_input or on_gpus or any(self.learned):
            return None
        values = self.built_in.fused_memory(self.widths, list(shape.nodes), learning=learning)
        return None if values is None else 4 * values

    def activations(self, shape: ShardShape, *, learning: bool, sparse_input: bool) -> int:
        """Return the bytes that all layers keep for the backward pass, plus the most that one adds for a moment."""
        kept, passing = 0, 0
        for hops_left, layer in enumerate(reversed(self.layers(sparse_input))):
            if self.built_in is None:
                saved, temporary = _plain_pyg_layer(layer, shape.nodes[-1], shape.edges[-1])
            else:
                sources, targets, edges = shape.nodes[hops_left + 1], shape.nodes[hops_left], shape.edges[hops_left]
                saved, temporary = self.built_in.sampled_memory(layer, sources, targets, edges)
            kept += saved if learning else 0
            passing = max(passing, temporary if learning else saved + temporary)
        return 4 * (kept + passing)


def _plain_pyg_layer(layer: LayerShape, nodes: int, edges: int) -> tuple[int, int]:
    """As `BuiltInModel.sampled_memory`, for a layer that computes every node and makes a message for each edge."""
    saved = nodes * (layer.inputs * (2 if layer.is_sparse else 1) + 3 * layer.outputs) + 6 * edges
    return saved, (edges + 2 * nodes) * max(layer.inputs, layer.outputs)
