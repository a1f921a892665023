"""Why one run is faster or slower than another."""

from dataclasses import dataclass

from raygnn.reporting.diagnosis import CAUSES, costs
from raygnn.reporting.record import Record
from raygnn.reporting.step_profile import StepProfile, duration
from raygnn.reporting.summary import Table, verdict
from raygnn.runs.scores import describe_metrics
from raygnn.spec.errors import InputError, counted, listing
from raygnn.spec.units import format_size

_WORTH_TELLING = 0.1  # of the gap


@dataclass(frozen=True)
class _Side:
    record: Record
    account: StepProfile
    steps: int
    """Of an epoch."""

    @classmethod
    def of(cls, record: Record) -> "_Side":
        account, plan = StepProfile.of(record), record.last("training_started")
        if account is None or not plan:
            raise InputError(f"{record.location} has no timed step to compare. Wait until it has trained")
        return cls(record, account, plan["steps"] // plan["epochs"])

    @property
    def trainers(self) -> int:
        return len(self.account.ranks)

    @property
    def epoch_s(self) -> float:
        return self.steps * self.account.wall_s

    @property
    def epoch_costs(self) -> dict[str, float]:
        """They are scaled to add up to the epoch."""
        seconds = costs(self.account)
        return {cause: value * self.epoch_s / max(1e-9, sum(seconds.values())) for cause, value in seconds.items()}

    def facts(self) -> dict[str, str]:
        account = self.account
        return {
            "trainers": str(self.trainers),
            "nodes with trainers": str(account.nodes),
            "seeds a step": f"{account.seeds:,.0f}",
            "seeds a step and trainer": f"{account.seeds / self.trainers:,.0f}",
            "steps an epoch": f"{self.steps:,}",
            "a step": duration(account.wall_s),
            "an epoch": duration(self.epoch_s),
            "sampled edges an epoch": f"{account.count('edges') * self.steps:,.0f}",
            "bytes between nodes an epoch": format_size(account.sent() * self.steps),
        }


def compare(first: Record, second: Record) -> list[str | Table]:
    a, b = _Side.of(first), _Side.of(second)
    scale, speed_up = b.trainers / a.trainers, a.epoch_s / b.epoch_s
    ideal, real = {cause: seconds / scale for cause, seconds in a.epoch_costs.items()}, b.epoch_costs
    gaps, gap_s = {cause: real[cause] - ideal[cause] for cause in CAUSES}, b.epoch_s - a.epoch_s / scale
    order = sorted((cause for cause in CAUSES if real[cause] or ideal[cause]), key=lambda cause: -gaps[cause] * gap_s)

    words = [f"B's speed-up over A is {speed_up:.2f}."]
    if scale != 1:
        words = [
            f"With {counted(b.trainers, 'trainer')} instead of {a.trainers}, B's speed-up is {speed_up:.2f} of an "
            f"ideal {scale:.3g}: an efficiency of {speed_up / scale:.0%}."
        ]
    if a.steps != b.steps:
        words.append(
            f"An epoch has {counted(b.steps, 'step')} instead of {a.steps:,}, so compare epochs and not steps."
        )
    if main := [cause for cause in order if gap_s and gaps[cause] / gap_s >= _WORTH_TELLING]:
        words.append(
            f"Its epoch takes {duration(abs(gap_s))} {'more' if gap_s > 0 else 'less'} than "
            f"{'the ideal' if scale != 1 else 'that of A'}, because of "
            f"{listing(f'{CAUSES[cause]} ({gaps[cause] / gap_s:.0%})' for cause in main)}."
        )
    jobs = first.result["identity"], second.result["identity"]
    if differing := [key for key, value in jobs[0].items() if jobs[1].get(key, value) != value]:
        words.append(f"The jobs differ in {listing(differing, 8)}.")
    rows = [
        [CAUSES[cause], *(f"{each[cause]:.3f}" for each in (a.epoch_costs, real, ideal)), f"{gaps[cause]:+.3f}"]
        for cause in order
    ]
    return [
        f"A: {_heading(first)}\nB: {_heading(second)}",
        Table(["", "A", "B"], [[name, value, b.facts()[name]] for name, value in a.facts().items()]),
        " ".join(words),
        Table(["seconds of an epoch", "A", "B", "ideal B", "gap"], rows),
        f"In B: {verdict(second, b.account)[0]}",
    ]


def _heading(record: Record) -> str:
    scores = f": {describe_metrics(record.result)}" if record.result.get("metrics") else ""
    return f"{record.name} ({record.location}){scores}"
