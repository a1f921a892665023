"""A model's size and the memory of its steps, from a trial of it. Without one there is only a rough estimate."""

from dataclasses import dataclass, replace
from itertools import pairwise

from raygnn.embeddings.settings import PLANES
from raygnn.graph.format.dimensions import Dimensions
from raygnn.models.builtin.base import BuiltInModel, LayerShape, LayerwiseSize, model_named
from raygnn.planning.memory.workload import ShardShape, Workload
from raygnn.spec.job import JobSpec
from raygnn.spec.units import MB

_ASSUMED_WIDTH = 128  # of a user's model that has not been built yet
_LIKE_SAGE = BuiltInModel()  # for the tables of a user's model
_NEGLIGIBLE = 48 * MB
# glibc keeps what a trainer frees. Shards differ in size, and a large block may not fit the holes that others left.
_LEAST_SLACK, _MOST_SLACK = 1.08, 1.35


@dataclass(frozen=True)
class StepTrial:
    """The peak bytes of one shard's forward and backward pass, beside its batch and the weights."""

    shape: ShardShape
    fixed: int
    """The part that does not depend on the shard's size."""
    growing: int
    largest: int
    """The largest block of the growing part."""

    def on_heap(self, shape: ShardShape) -> int:
        """Return the memory that a process holds after many such steps, on shards of `shape`."""
        growing = min(_MOST_SLACK * self.growing, _LEAST_SLACK * self.growing + self.largest)
        fixed = 2 * self.fixed  # These are a few large blocks, so the holes beside them may be as large.
        return fixed + int(shape.times(self.shape) * growing)


@dataclass(frozen=True)
class ModelTrial:
    """What was measured on a copy of a job's model, together with its task's decoder."""

    parameters: int
    """The number of values that are trained."""
    weights: int
    """The bytes of the `state_dict`, which has frozen parameters and buffers too."""
    width: int
    """The widest output of a message-passing layer of a user's model."""
    training: StepTrial | None = None
    evaluation: StepTrial | None = None
    """None if evaluation's shards are no larger than training's, and so need less."""
    reads_in_place: bool = False
    """Whether a batch has only the addresses of the feature rows that are in the trainer's memory."""


@dataclass(frozen=True)
class ModelSize:
    """The sizes of a job's model."""

    built_in: BuiltInModel | None
    """None for a user's model and for `TypedGNN`."""
    widths: list[int]
    """The width of the input, and then of each layer's output."""
    heads: int
    parameters: int
    weights: int
    learned: tuple[int, ...] = ()
    """The width of each node type's learned embeddings."""
    learned_planes: int = 0
    """The arrays that are kept for each embedding table: the values, and in training the optimiser's state."""
    trial: ModelTrial | None = None
    passes_messages: bool = True
    residual: bool = False
    """Whether `DeepGNN` adds each layer's input to its output."""
    on_edges: bool = False
    moments: int = 2
    """The copies of the trained weights in the optimiser's state."""
    temporaries: int = 0
    """Those that its step allocates beside them."""

    @classmethod
    def of(cls, spec: JobSpec, graph: Dimensions, trial: ModelTrial | None = None) -> "ModelSize":
        model = spec.model
        hidden = model.hidden or (trial and trial.width) or _ASSUMED_WIDTH
        learned = tuple(model.learned_width(name, width) for name, _, width in graph.node_types)
        inputs = max(
            [1, graph.features, *(each[2] + more for each, more in zip(graph.node_types, learned, strict=True))]
        )
        built_in = model_named(model.name) if model.name else None
        has_types = (
            graph.edge_types + graph.column_relations > 1 or len(graph.node_types) > 1 or graph.edge_features > 0
        )
        is_typed = has_types or (built_in is not None and built_in.pyg_class is None)
        is_typed &= built_in is None or not built_in.joins_types
        has_weights = built_in is None or built_in.has_weights
        hidden = hidden if has_weights else inputs
        outputs = hidden if spec.task.on_edges or is_typed else graph.classes
        widths, heads = [inputs, *[hidden] * (spec.num_layers - 1), outputs], model.heads or 1
        if not spec.num_layers:
            outputs = max([hidden, *learned]) if spec.task.on_edges else graph.classes
            widths = [inputs, hidden, outputs] if graph.features or not spec.task.on_edges else [inputs, inputs]
        # Without a trial, a layer is taken to have a matrix for each relation, and one for a node's own row.
        edge_types = max(graph.edge_types, graph.column_relations) if spec.num_layers else 0
        matrices = has_weights * (edge_types + 1) * sum(before * after for before, after in pairwise(widths))
        parameters, weights = (trial.parameters, trial.weights) if trial else (matrices, 4 * matrices)
        planes = PLANES if spec.training.epochs else 1
        return cls(
            None if is_typed else built_in,
            widths,
            heads,
            parameters,
            weights,
            learned,
            planes,
            trial,
            spec.num_layers > 0,
            model.residual and not is_typed,
            spec.task.on_edges,
            moments=spec.training.optimizer.moments,
            temporaries=spec.training.optimizer.temporaries,
        )

    def layers(self, sparse_input: bool) -> list[LayerShape]:
        last = len(self.widths) - 2
        return [
            LayerShape(*widths, self.heads, depth == 0, depth == last, sparse_input and depth == 0)
            for depth, widths in enumerate(pairwise(self.widths))
        ]

    def layerwise_size(self, layer: LayerShape, *, learning: bool) -> LayerwiseSize:
        model = self.built_in or _LIKE_SAGE
        if not self.residual:
            return model.layerwise_size(layer, learning=learning)
        # The narrower of a skip's input and output goes past the layer, and sparse features are made dense for it.
        reads_features = layer.is_first and layer.inputs <= layer.outputs
        plain = replace(layer, is_first=reads_features and not layer.is_sparse, is_sparse=False)
        size = model.layerwise_size(plain, learning=learning)
        carried = min(layer.inputs, layer.outputs) * (2 if learning and not reads_features else 1)
        return replace(size, per_target=size.per_target + carried)

    def operations(self, shape: ShardShape) -> int:
        """Estimate the floating-point operations of the matrix products in one shard's forward and backward pass."""
        total = 0
        for hops_left, layer in enumerate(reversed(self.layers(sparse_input=False))):
            products = 2 if layer.is_first else 3  # The features need no gradient.
            total += 4 * products * shape.nodes[hops_left] * layer.inputs * layer.outputs
        return total

    def step(self, workload: Workload) -> int:
        """Return the bytes that computing a shard takes, in training or in evaluation, whichever is more."""
        trial = self.trial or ModelTrial(0, 0, 0)
        steps = (trial.training, workload.training), (trial.evaluation, workload.evaluation)
        if measured := [step.on_heap(shape) for step, shape in steps if step is not None]:
            return max(measured)
        return max(self._rough_step(shape, workload.graph.sparse) for _, shape in steps)

    def needs_trial(self, workload: Workload) -> bool:
        """Tell whether a built-in model could take enough memory to matter, with rows for all its nodes and edges."""
        graph, shapes = workload.graph, (workload.training, workload.evaluation)
        edge_types = graph.edge_types if self.passes_messages else 1
        rows = max(2 * edge_types * shape.nodes[-1] + shape.edges[-1] for shape in shapes)
        widths = sum(self.widths[graph.sparse : -1]) + self.heads * self.widths[-1]
        return 4 * rows * widths + 8 * self.weights > _NEGLIGIBLE

    def _rough_step(self, shape: ShardShape, sparse_input: bool) -> int:
        """Estimate a step without a trial: a layer keeps two inputs and an output for a target, and their gradients."""
        values = 0
        for hops_left, layer in enumerate(reversed(self.layers(sparse_input))):
            inputs = layer.outputs if layer.is_sparse else layer.inputs
            values += shape.nodes[hops_left] * (2 * inputs + layer.outputs) * (1 if layer.is_first else 2)
        return 4 * (values + self.parameters)
