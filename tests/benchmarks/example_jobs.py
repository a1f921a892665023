"""What the benchmarks of the example jobs share."""

import sys
import tempfile
from pathlib import Path

from tests.benchmarks.harness import Goals
from tests.support.examples import use_graphs


def run_parts(parts):
    """Run the parts that the command line names, or all, on the real graphs. Each takes the goals and a folder."""
    if unknown := set(sys.argv[1:]) - set(parts):
        raise SystemExit(f"There is no part {min(unknown)}. Choose from: {', '.join(parts)}")
    goals = Goals()
    with tempfile.TemporaryDirectory() as scratch:
        use_graphs(scratch)
        for part in sys.argv[1:] or parts:
            parts[part](goals, Path(scratch))
    goals.exit()
