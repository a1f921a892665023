"""The driver's side of the stored sum. The trainers compute it, and no row passes through the driver."""

from collections.abc import Sequence

from raygnn.control.generation import Generation
from raygnn.control.membership.pool import WorkerPool
from raygnn.control.workers import Partition, Trainer
from raygnn.planning.elastic.membership import Member


def complete_stored_sum(pool: WorkerPool, generation: Generation) -> int:
    """Have the trainers fill the table of each partition that lacks it, as a new worker does. Return how many did."""
    partitions, trainers = generation.group.partitions, generation.group.trainers
    asked = [pool.partition(member).call(Partition.has_sums) for member in partitions]
    lacking = [index for index, has in enumerate(generation.wait(asked, "answer")) if not has]
    calls = [
        pool.trainer(trainer).call(Trainer.make_sums, index, share, len(helpers))
        for index in lacking
        for helpers in [_nearest(partitions[index], trainers)]
        for share, trainer in enumerate(helpers)
    ]
    generation.wait(calls, "make the stored sum")
    return len(lacking)


def _nearest(partition: Member, trainers: Sequence[Member]) -> list[Member]:
    """Return the trainers on the partition's node, which map its edges and features, or else one of the others."""
    here = [each for each in trainers if each.node_id == partition.node_id]
    return here or [trainers[partition.number[0] % len(trainers)]]
