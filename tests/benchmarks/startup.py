"""Eight actors with start-up peaks under a 4GB budget: all at once, with sleeps, and through raygnn's node agent.

Usage: python -m tests.benchmarks.startup [PLOT.png]
"""

import itertools
import sys
import time
from dataclasses import dataclass
from statistics import median

import ray

import raygnn
from tests.benchmarks.harness import Goals, connected_cluster
from tests.benchmarks.watch import MB, Watch
from tests.support.loaders import Barrier, Spiker

BUDGET_MB, WAITING_MB, SETTLED_MB, REPEATS = 4096, 58, 100, 3
# Each actor's peak in MB, and how long it holds it.
CASES = {
    "equal": [(1024, 3)] * 8,
    "unequal": [(600, 2), (2000, 4), (800, 5), (1400, 2), (1024, 3), (400, 6), (1700, 3), (1200, 4)],
}


@dataclass
class Trial:
    ready_s: float
    first_s: float
    """Until the first actor began to load."""
    peak_mb: float
    series: list


def fits(loads, starts):
    """Those beyond the end of `starts` have not started."""

    def holds(load, start, at):
        return WAITING_MB if start is None or at < start else load[0] if at < start + load[1] else SETTLED_MB

    return all(sum(holds(*each, at) for each in itertools.zip_longest(loads, starts)) <= BUDGET_MB for at in starts)


def best_schedule_s(loads):
    """Try every order, starting each actor as early as the budget allows, and keep the shortest."""
    best = float("inf")
    for order in set(itertools.permutations(loads)):
        starts, ends = [], [0]
        for _, seconds in order:
            starts.append(next(at for at in sorted(ends) if fits(order, [*starts, at])))
            ends.append(starts[-1] + seconds)
            if ends[-1] >= best:
                break
        else:
            best = max(ends)
    return best


def measure(start):
    """`start` returns once the barrier has been passed, with the actors and a function that ends them."""
    barrier = ray.remote(num_cpus=0)(Barrier).remote(8)
    ray.get(barrier.__ray_ready__.remote(), timeout=120)
    with Watch(0.2) as watch:
        began = time.time()
        actors, end = start(barrier)
        ready_s = time.time() - began
        first = min(ray.get([actor.began.remote() for actor in actors], timeout=60))
        time.sleep(0.5)
    end()
    ray.kill(barrier)
    time.sleep(1)
    watch.titles = {pid: title for pid, title in watch.titles.items() if title != "Barrier"}
    return Trial(ready_s, first - began, watch.peak() / MB, [(at - began, size / MB) for at, size in watch.series()])


def by_hand(loads, sleep_s=0.0, line_up=False):
    def start(barrier):
        cls = ray.remote(num_cpus=0)(Spiker)
        actors = [cls.remote(*load, SETTLED_MB, barrier, rank * sleep_s, line_up) for rank, load in enumerate(loads)]
        ray.get([actor.join.remote() for actor in actors], timeout=600)
        return actors, lambda: [ray.kill(actor) for actor in actors]

    return measure(start)


def by_raygnn(loads, peaks=True, durations=True):
    def start(barrier):
        specs = [
            raygnn.ActorSpec(
                Spiker,
                (peak_mb, seconds, SETTLED_MB, barrier),
                peak=peak_mb * MB if peaks else None,
                steady=SETTLED_MB * MB,
                start_s=seconds if durations else 1,
            )
            for peak_mb, seconds in loads
        ]
        group = raygnn.launch(specs, memory_per_node=BUDGET_MB * MB, then="join")
        return group.actors, group.close

    return measure(start)


def tuned_sleep_s(loads):
    """Begin with the shortest sleep that fits on paper, and lengthen it until it fits in fact."""
    sleep_s = next(step / 10 for step in itertools.count(1) if fits(loads, [rank * step / 10 for rank in range(8)]))
    while by_hand(loads, sleep_s).peak_mb > BUDGET_MB:
        sleep_s += 0.2
    return sleep_s


def run_case(name, loads, goals):
    sleep_s = tuned_sleep_s(loads)
    ways = {
        "all at once": lambda: by_hand(loads),
        "a sleep before a barrier": lambda: by_hand(loads, sleep_s, line_up=True),
        f"the best sleep, {sleep_s:.1f} s a rank": lambda: by_hand(loads, sleep_s),
        "raygnn": lambda: by_raygnn(loads),
    }
    if len(set(loads)) == 1:
        ways["raygnn, peaks learned"] = lambda: by_raygnn(loads, peaks=False)
    else:
        ways["raygnn, durations not given"] = lambda: by_raygnn(loads, durations=False)
    trials = {way: [] for way in ways}
    for turn, (way, run) in itertools.product(range(REPEATS), ways.items()):
        if turn == 0 or "barrier" not in way:
            trials[way].append(run())

    first_s, schedule_s = median(trial.first_s for trial in trials["all at once"]), best_schedule_s(loads)
    best_s = first_s + schedule_s
    print(f"\n{name}: at best {best_s:.1f} s ({first_s:.1f} s for Ray's first process, {schedule_s} s of loading)")
    ready = {way: median(trial.ready_s for trial in each) for way, each in trials.items()}
    for way, each in trials.items():
        print(f"  {way:<32}{ready[way]:6.1f} s {ready[way] / best_s:5.2f}x  peak {max(t.peak_mb for t in each):5.0f}MB")
    print(f"  {'a sleep of 60 s, by arithmetic':<32}{first_s + 7 * 60 + loads[-1][1]:6.1f} s")
    highest = max(trial.peak_mb for way, each in trials.items() if way.startswith("raygnn") for trial in each)
    goals.check(highest <= BUDGET_MB, f"{name}: raygnn's highest is {highest:.0f}MB of {BUDGET_MB}MB")
    goals.check(ready["raygnn"] <= 1.25 * best_s, f"{name}: raygnn takes {ready['raygnn'] / best_s:.2f} times the best")
    return {way: sorted(each, key=lambda trial: trial.ready_s)[len(each) // 2] for way, each in trials.items()}


def plot(cases, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, (name, trials) in zip(figure.subplots(1, len(cases), sharey=True), cases.items(), strict=True):
        for way, trial in trials.items():
            (line,) = axes.plot(*zip(*trial.series, strict=True), label=way, linewidth=2.5 if way == "raygnn" else 1)
            axes.plot(trial.ready_s, trial.series[-1][1], "o", color=line.get_color())
        axes.axhline(BUDGET_MB, color="black", linestyle="--", linewidth=1, label="budget")
        axes.set(
            title=f"{name} peaks and durations",
            xlabel="seconds (a dot marks the barrier)",
            ylabel="MB",
            ylim=(0, 10_000),
        )
        axes.legend(fontsize=8, ncols=2, loc="upper left")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    goals = Goals()
    with connected_cluster([]):
        cases = {name: run_case(name, loads, goals) for name, loads in CASES.items()}
    if sys.argv[1:]:
        plot(cases, sys.argv[1])
    goals.exit()
