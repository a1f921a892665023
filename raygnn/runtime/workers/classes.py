"""The worker class for each kind of factory. Its constructor takes the factory and the `Process`."""

from collections.abc import Callable
from typing import Any

from raygnn.control.workers import LoaderFactory, PartitionFactory, SamplerFactory, StoreFactory, TrainerFactory
from raygnn.runtime.workers.graph import LoaderWorker, PartitionWorker, SamplerWorker
from raygnn.runtime.workers.process import Process, Worker
from raygnn.runtime.workers.store import StoreWorker
from raygnn.runtime.workers.trainer import TrainerWorker

WORKER_CLASSES: dict[type, Callable[[Any, Process], Worker]] = {
    StoreFactory: StoreWorker,
    PartitionFactory: PartitionWorker,
    SamplerFactory: SamplerWorker,
    LoaderFactory: LoaderWorker,
    TrainerFactory: TrainerWorker,
}
