"""An actor's memory over its life, and the least that a set of actors needs to start."""

from collections.abc import Iterable
from dataclasses import dataclass

from raygnn.spec.units import MB

WORKER = 60 * MB  # a Ray worker that has run nothing yet
NODE_AGENT = 62 * MB
CUDA_CONTEXT = 850 * MB  # On the device. An H100's took 760 to 820MB, with cuBLAS and Triton's kernels loaded.
# Summing shards in float64 makes the result independent of which rank took which. It doubles the all-reduce,
# so large models go without, and two shards do not need it: a + b is b + a.
MOST_PARAMETERS_IN_FLOAT64 = 4_000_000
STATE_COPIES = 4  # of the weights in a trainer's state: the latest, the best, and Adam's two moments
LARGE_STATE = 4 * MB  # A larger state is passed on through a file.
# Predictions are put in order in at most this many passes over their row numbers, each for at least this many rows.
MOST_ORDERING_PASSES, LEAST_ORDERED_ROWS = 16, 2**20


@dataclass(frozen=True)
class Footprint:
    """An actor's memory in bytes, for its whole process but without the object store and mapped files."""

    peak: int
    """The most that it uses while its constructor runs."""
    settled: int
    """What it uses just after its constructor has returned."""
    steady: int
    """What it uses at work. Its placement group bundle reserves this much."""
    known: bool = True
    """Whether `peak` can be trusted. If not, it is a lower bound until an actor of this kind has been measured."""
    waiting: int = WORKER
    """What it uses before its constructor runs."""

    @classmethod
    def flat(cls, settled: int, working: int = 0) -> "Footprint":
        """Return the footprint of an actor that has no peak at start-up."""
        return cls(settled, settled, settled + working)

    @property
    def priority(self) -> tuple[bool, int]:
        """A sort key, lowest first. Actors that free most after their peak should start while the others are small."""
        return self.known, self.settled - self.peak


def one_at_a_time(footprints: Iterable[Footprint]) -> int:
    """Return the peak of starting these actors one after another, in the best order."""
    ordered = sorted(footprints, key=lambda footprint: footprint.priority)
    held = highest = sum(footprint.waiting for footprint in ordered)
    for footprint in ordered:
        highest = max(highest, held - footprint.waiting + footprint.peak)
        held += footprint.settled - footprint.waiting
    return highest
