"""What `make gpu-check` concludes from its parts' figures."""

import math
import re

MOST_EPOCH_S, LEAST_SPEEDUP, LOSS_TOLERANCE = 1.0, 3.0, 0.01
_OUTCOME = re.compile(r"\[gw\d+\] \[.*?\] (PASSED|FAILED|ERROR|SKIPPED) (.+?) *$")


def pytest_figures(lines):
    """Read the output of `pytest -v -n`, which unlike a report file is there even if the run was cut short."""
    outcomes = [match.groups()[::-1] for line in lines if (match := _OUTCOME.match(line))]
    passed = sum(outcome == "PASSED" for _, outcome in outcomes)
    skipped = [name for name, outcome in outcomes if outcome == "SKIPPED"]
    return {"passed": passed, "skipped": skipped, "failed": [n for n, o in outcomes if o in ("FAILED", "ERROR")]}


def goals(results, *, rehearsal):
    """Return each goal's `text`, and whether it is `met`. A rehearsal cannot meet or miss those that need a GPU."""

    def figure(part, name):
        return results.get(part, {}).get(name, math.nan)

    def goal(met, text, needs_gpu=True):
        return {"met": None if rehearsal and needs_gpu else bool(met), "text": text}

    device, host, pyg = (figure(part, "epoch_s") for part in ("device", "host", "plain_pyg"))
    gap = abs(figure("device", "first_epoch_loss") / figure("host", "first_epoch_loss") - 1)
    return [
        goal(figure("tests", "passed") > 0, f"{figure('tests', 'passed')} gpu tests passed"),
        goal(
            gap <= LOSS_TOLERANCE,
            f"the first epoch's loss on the device differs from the host's by {gap:.3%}, goal {LOSS_TOLERANCE:.0%}",
            needs_gpu=False,
        ),
        goal(device <= MOST_EPOCH_S, f"graph_on: device takes {device:.2f} s an epoch, goal {MOST_EPOCH_S}"),
        goal(
            host / device >= LEAST_SPEEDUP,
            f"graph_on: host takes {host:.2f} s, or {host / device:.1f} times as long, goal {LEAST_SPEEDUP:g}",
        ),
        {"met": None, "text": f"plain PyG takes {pyg:.2f} s, without its sampling and copies"},
    ]
