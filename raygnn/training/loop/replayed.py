"""Layer-wise prediction for a model that takes several node or edge types, or edge features or weights."""

import functools
from collections.abc import Collection

import torch

from raygnn.fullgraph.replayed.passes import ReplayedPass
from raygnn.fullgraph.replayed.replay import Replay
from raygnn.fullgraph.traced.trial import make_stack
from raygnn.fullgraph.workspace import Workspace
from raygnn.models.batch import Batch
from raygnn.models.networks import HeterogeneousNetwork, Network
from raygnn.models.tracing.tracer import NotLayerwise
from raygnn.models.user.network import UserNetwork
from raygnn.planning.memory.whole_graph import Budget
from raygnn.sampling.neighbors.subgraphs import Subgraph
from raygnn.sampling.schedule.steps import StepRange
from raygnn.spec.errors import InputError
from raygnn.tasks.heads import TaskHead
from raygnn.training.data.loading import Loader
from raygnn.training.data.staging import Staging
from raygnn.training.loop.passes import PassSteps, check_budget
from raygnn.training.messages import TrainerSetup


def needs_replay(network: Network) -> bool:
    """Tell whether a model needs `ReplayedSteps`. Others can try `WholeGraphSteps`, which is faster and can train."""
    return isinstance(network, HeterogeneousNetwork) or (isinstance(network, UserNetwork) and not network.is_plain)


def obstacle_to_layers(network: UserNetwork, *, embeddings: bool) -> str | None:
    """Return why a user's model cannot predict layer by layer, or None if it can. The model must be on the CPU."""
    cpu, inputs = torch.device("cpu"), network.dims.inputs()
    with torch.no_grad():  # This initialises lazy parameters.
        network.eval().run(network.trial_graph(cpu).whole(1))
    try:
        if needs_replay(network):
            Replay(network, cpu, checked=True, embeddings=embeddings)
        else:
            make_stack(network.plain, inputs, cpu, checked=True, training=False, repeated=False, embeddings=embeddings)
    except NotLayerwise as reason:
        return f"the model cannot run layer by layer: {reason}"
    return None


class ReplayedSteps(PassSteps):
    """Prediction steps that read the outputs of a `ReplayedPass`. They cannot train."""

    def __init__(self, network: Network, task: TaskHead, setup: TrainerSetup, device: torch.device) -> None:
        super().__init__(network.module, task, setup, device)
        user_network = network if isinstance(network, UserNetwork) else UserNetwork(network.module, network.dims)
        is_typed = isinstance(network, HeterogeneousNetwork)
        self._copies: int = network.module.layers[0].convolution.row_copies if is_typed else 1
        self._replay = functools.cache(
            lambda: Replay(user_network, device, checked=user_network is network, embeddings=setup.embeddings)
        )

    def get_ready(self) -> None:
        if self._setup.schedule.epochs:
            raise InputError(
                f"model: {type(self._module).__name__} takes more than a float x and an edge_index, so it cannot be "
                "trained on the whole graph. Set training.mode to sampled"
            )
        check_budget(self._module, self._setup, self._device)

    def forget_traces(self) -> None:
        self._replay.cache_clear()

    def _analyse(self) -> Replay:
        return self._replay()

    def _begin(self, step_range: StepRange, workspace: Workspace, budget: Budget) -> None:
        view, learned = self._context.view, self._context.learned
        loader, staging = Loader(view, 0, degrees=False), Staging(self._device)
        loader.reader = workspace.cached or loader.reader

        def load(subgraph: Subgraph, types: Collection[int]) -> Batch:
            return learned.complete(
                loader.batch(subgraph, staging, types), {at: each.n_id for at, each in enumerate(subgraph.nodes)}, types
            )[0]

        self._module.eval()
        run = ReplayedPass(self._replay(), self._setup.dims, view, load, self._group, workspace, self._copies)
        self._rows = run.outputs()
