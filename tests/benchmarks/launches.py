"""What one step of the reference job asks of a GPU, counted on CPU tensors with Triton's interpreter.

Usage: TRITON_INTERPRET=1 python -m tests.benchmarks.launches
"""

import tempfile
from pathlib import Path

import raygnn
from tests.benchmarks.harness import Goals
from tests.benchmarks.peers import reference_arrays
from tests.support.graphs import StoreContents
from tests.support.launches import steady_step


def main():
    goals = Goals()
    with tempfile.TemporaryDirectory() as folder:
        store = StoreContents(
            raygnn.partition(
                output=Path(folder) / "store", graph={"arrays": str(reference_arrays()), "partitions": 1}
            ).path
        )
        counters = steady_step(store, batch_size=1024)
    for name, counter, most in zip(("launches", "waits"), counters, (150, 4), strict=True):
        print(", ".join(f"{count} {operator}" for operator, count in counter.most_common()))
        goals.check(counter.total() <= most, f"{counter.total()} {name} in a step, of at most {most}")
    goals.exit()


if __name__ == "__main__":
    main()
