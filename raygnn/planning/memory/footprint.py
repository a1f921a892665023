"""An actor's memory over its life, and the least that a set of actors needs to start."""

from collections.abc import Iterable
from dataclasses import dataclass

from raygnn.spec.units import MB

WORKER = 60 * MB  # a Ray worker that has run nothing yet
NODE_AGENT = 62 * MB
CUDA_CONTEXT = 600 * MB  # on the device; not measured


@dataclass(frozen=True)
class Footprint:
    """Bytes of the whole process, without the object store and without pages of files."""

    peak: int
    """While its constructor runs."""
    settled: int
    """Just after."""
    steady: int
    """At work. This is what its bundle reserves."""
    known: bool = True
    """Otherwise `peak` is only a lower bound, until one actor of its kind has been measured."""
    waiting: int = WORKER
    """Before its constructor runs."""

    @classmethod
    def flat(cls, settled: int, working: int = 0) -> "Footprint":
        return cls(settled, settled, settled + working)

    @property
    def priority(self) -> tuple[bool, int]:
        """Low goes first. Actors that give most back do best to start while the others are still small."""
        return self.known, self.settled - self.peak


def one_at_a_time(footprints: Iterable[Footprint]) -> int:
    """Return the peak of starting these actors one after another, in the best order."""
    ordered = sorted(footprints, key=lambda footprint: footprint.priority)
    held = highest = sum(footprint.waiting for footprint in ordered)
    for footprint in ordered:
        highest = max(highest, held - footprint.waiting + footprint.peak)
        held += footprint.settled - footprint.waiting
    return highest
