"""`raygnn.loader`: sampled PyG batches for a training loop of your own."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from raygnn.graph.format.manifest import SPLITS, Manifest
from raygnn.graph.format.store_files import fetched
from raygnn.graph.format.user_ids import UserIds
from raygnn.jobs.job import Job, read_job
from raygnn.runtime.backend import backend_for
from raygnn.sampling.samplers.weighted import AUTO
from raygnn.spec.errors import InputError, suggest
from raygnn.spec.job import Trainers
from raygnn.spec.model import Model
from raygnn.storage.folders import Location
from raygnn.telemetry.events import Event, EventLog
from raygnn.training.messages import TrainerSetup

if TYPE_CHECKING:
    from raygnn.control.serving import ServingController


class Loader:
    """A source of batches. Its workers hold and sample the graph until `close` or the end of a `with` block."""

    def __init__(self, job: Job) -> None:
        backend, events = backend_for(job.spec.resources), EventLog(_print_note)
        with ExitStack() as stack, backend.booting():
            from raygnn.control import serving
            from raygnn.jobs.pyg.subgraph import is_plain
            from raygnn.jobs.session import JobSession, WorkerSetup

            def set_up_workers(_: Location, manifest: Manifest) -> WorkerSetup:
                return WorkerSetup(manifest, lambda shards: _for_own_loop(job.setup(manifest, shards)))

            session = stack.enter_context(
                JobSession(job, job.store_request(), backend, events, None, set_up_workers=set_up_workers)
            )
            session.start()
            setup, manifest = session.pool.factories.setup, session.manifest
            self._controller: ServingController | None = serving.ServingController(
                session.pool, session.poll_cluster, events
            )
            types = range(len(manifest.node_types))
            files = stack.enter_context(fetched(session.store, manifest, manifest.id_files(types)))
            self._ids = [UserIds(files, manifest, node_type, stays_mapped=True) for node_type in types]
            self._stack = stack.pop_all()
        self._manifest, self._schedule, self._epoch = manifest, setup.schedule, 0
        widths = {each.name: each.features.width for each in manifest.node_types}
        self.in_channels: int | dict[str, int] = next(iter(widths.values())) if is_plain(manifest) else widths
        """The number of features, by type if the graph names its types."""
        self.classes: list[Any] = list(manifest.targets.classes)
        """What each index or column of the labels stands for."""
        names = [name.relation for each in manifest.relation_names for name in each]
        self.relations: dict[int, str] = dict(zip(setup.dims.relations, names, strict=True))
        """The name of the relation that each number in `edge_type` stands for."""

    def batches(self, split: str = "train", *, epoch: int | None = None) -> Iterator[Any]:
        """Iterate once over a split, in batches of PyG `Data` or `HeteroData`.

        `epoch` decides how the training seeds are shuffled. By default it counts up from 0 with each call for `train`.
        The other splits have the same batches every time.
        """
        if split not in SPLITS:
            raise InputError(f"split: {split!r} is not known. {suggest(str(split), SPLITS)}")
        if split != "train":
            return self._batches(split, None)
        self._epoch = 1 + (self._epoch if epoch is None else epoch)
        return self._batches(split, self._epoch - 1)

    def close(self) -> None:
        """Stop the workers."""
        self._controller = None
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _batches(self, split: str, epoch: int | None) -> Iterator[Any]:
        from raygnn.jobs.pyg.subgraph import as_batch

        for shard, features in self._open().serve(self._schedule.steps(split, epoch)):
            yield as_batch(self._manifest, shard, features, self._ids)
            self._open()

    def _open(self) -> "ServingController":
        if self._controller is None:
            raise InputError("This loader is closed. Take its batches inside its with block")
        return self._controller


def loader(job: Any = None, /, *, overrides: Mapping[str, Any] | None = None, **keys: Any) -> Loader:
    """Start a job's partitions and samplers, for a training loop of your own. The arguments are as for `train`."""
    given = read_job(job, overrides, keys).fitted(None)
    if given.callbacks:
        raise InputError("callbacks: a loader has no steps to report. Call them from your own loop")
    spec = given.spec
    for key, is_set, remedy in (
        ("negatives.shared", spec.task.negatives.shared, "Set task.negatives to a number for each link"),
        ("rank", spec.task.rank == "both", "Remove it, and draw negative sources in your loop"),
        ("pair_history", spec.task.pair_history, "Remove it"),
    ):
        if is_set:
            raise InputError(f"task.{key}: a loader's batches have no place for that. {remedy}")
    model = {"hidden": 1, "layers": spec.num_layers, "embeddings": 0, "edge_weight": False}
    is_open = spec.graph.relations == "auto" and not spec.graph.store  # The loop's model may not read an `edge_type`.
    # With a minimal model and one trainer, the memory plan leaves room for a batch and almost none for a model.
    changes = {
        "graph": spec.graph.model_copy(update={"relations": "types"}) if is_open else spec.graph,
        "model": Model.model_validate(model | {"edge_age": spec.model.edge_age}),
        "training": spec.training.model_copy(update={"mode": "sampled", "shards": 1, "init_from": None}),
        "resources": spec.resources.model_copy(
            update={"trainers": Trainers(max=1), "device": "cpu", "graph_on": "host"}
        ),
    }
    return Loader(replace(given, spec=spec.model_copy(update=changes), module=None))


def _for_own_loop(setup: TrainerSetup) -> TrainerSetup:
    """Set up sampling so that every hop has its edges, and edge weights count once whether or not the loop uses them.

    A loop that ignores `edge_weight` needs neighbours sampled by weight. A loop that multiplies by `edge_weight` needs
    the weights corrected for that sampling.
    """
    setup = replace(setup, schedule=replace(setup.schedule, stored_sum=None))
    if setup.schedule.sampler != AUTO or not any(setup.dims.edge_weights):
        return setup
    return replace(setup, schedule=setup.schedule.for_weighted_messages(linearly=True))


def _print_note(event: Event) -> None:
    if event["event"] == "note":
        print(event["text"], flush=True)
