"""Compares the speed of runs. For two, it explains the difference in their time per epoch."""

from collections.abc import Mapping
from dataclasses import dataclass

from raygnn.reporting.diagnosis import CAUSES, costs, findings
from raygnn.reporting.record import Record
from raygnn.reporting.step_profile import StepProfile, duration
from raygnn.reporting.summary import Table, bottleneck_lines
from raygnn.spec.errors import counted, listing
from raygnn.spec.units import format_size

_WORTH_TELLING = 0.1  # A cause is named if it explains this share of the gap.


@dataclass(frozen=True)
class _Side:
    """One of the runs."""

    record: Record
    profile: StepProfile
    steps: int
    """The number of training steps in an epoch."""

    @property
    def trainers(self) -> int:
        return len(self.profile.ranks)

    @property
    def epoch_s(self) -> float:
        return self.steps * self.profile.wall_s

    @property
    def epoch_costs(self) -> dict[str, float]:
        """The seconds of an epoch by cause, scaled so that they add up to `epoch_s`."""
        seconds = costs(self.profile)
        return {cause: value * self.epoch_s / max(1e-9, sum(seconds.values())) for cause, value in seconds.items()}

    def facts(self) -> dict[str, str]:
        profile = self.profile
        return {
            "trainers": str(self.trainers),
            "cluster nodes with trainers": str(profile.nodes),
            "seeds per step": f"{profile.seeds:,.0f}",
            "seeds per step and trainer": f"{profile.seeds / self.trainers:,.0f}",
            "steps per epoch": f"{self.steps:,}",
            "time per step": duration(profile.wall_s),
            "time per epoch": duration(self.epoch_s),
            "sampled edges per epoch": f"{profile.count('edges') * self.steps:,.0f}",
            "network traffic per epoch": format_size(profile.sent() * self.steps),
        }


def compare_speed(runs: Mapping[str, Record], profiles: Mapping[str, StepProfile | None]) -> list[str | Table]:
    """Return the paragraphs and tables on the speed of some runs, which are given by their letters."""
    sides = {
        letter: _Side(record, profile, plan["steps"] // plan["epochs"])
        for letter, record in runs.items()
        if (profile := profiles[letter]) and (plan := record.last("training_started"))
    }
    if len(sides) == len(runs) == 2:
        return _explain(*sides.values())
    untimed = [letter for letter in runs if letter not in sides]
    blocks: list[str | Table] = [_overview(sides)] if sides else []
    return blocks + [f"No step has been timed in {listing(untimed)}."] * bool(untimed)


def _overview(sides: Mapping[str, _Side]) -> Table:
    (first, a), names = next(iter(sides.items())), ["trainers", "seeds per step", "time per step", "time per epoch"]
    rows = [
        [
            letter,
            *map(side.facts().__getitem__, names),
            f"{a.epoch_s / side.epoch_s:.2f}",
            CAUSES[findings(side.record, side.profile)[0].cause],
        ]
        for letter, side in sides.items()
    ]
    return Table(["run", *names, f"times {first}'s speed", "bottleneck"], rows)


def _explain(a: _Side, b: _Side) -> list[str | Table]:
    """Say why B is faster or slower than A."""
    scale, speed_up = b.trainers / a.trainers, a.epoch_s / b.epoch_s
    ideal, real = {cause: seconds / scale for cause, seconds in a.epoch_costs.items()}, b.epoch_costs
    gaps, gap_s = {cause: real[cause] - ideal[cause] for cause in CAUSES}, b.epoch_s - a.epoch_s / scale
    order = sorted((cause for cause in CAUSES if real[cause] or ideal[cause]), key=lambda cause: -gaps[cause] * gap_s)

    words = [f"B runs at {speed_up:.2f} times A's speed."]
    if scale != 1:
        words = [
            f"With {counted(b.trainers, 'trainer')} instead of {a.trainers}, B runs at {speed_up:.2f} times A's speed. "
            f"Perfect scaling would give {scale:.3g} times, so the efficiency is {speed_up / scale:.0%}."
        ]
    if a.steps != b.steps:
        words.append(
            f"B's epoch has {counted(b.steps, 'step')} instead of {a.steps:,}, so compare epochs and not steps."
        )
    if main := [cause for cause in order if gap_s and gaps[cause] / gap_s >= _WORTH_TELLING]:
        words.append(
            f"B's epoch takes {duration(abs(gap_s))} {'more' if gap_s > 0 else 'less'} than "
            f"{'with perfect scaling' if scale != 1 else 'that of A'}, because of "
            f"{listing(f'{CAUSES[cause]} ({gaps[cause] / gap_s:.0%})' for cause in main)}."
        )
    rows = [
        [CAUSES[cause], *(f"{each[cause]:.3f}" for each in (a.epoch_costs, real, ideal)), f"{gaps[cause]:+.3f}"]
        for cause in order
    ]
    return [
        Table(["", "A", "B"], [[name, value, b.facts()[name]] for name, value in a.facts().items()]),
        " ".join(words),
        Table(["seconds per epoch", "A", "B", "B if scaling were perfect", "difference"], rows),
        f"Run B. {bottleneck_lines(b.record, b.profile)[0]}",
    ]
