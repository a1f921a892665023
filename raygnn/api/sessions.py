"""`raygnn.session`: let several runs share their workers."""

from typing import Self

from raygnn.runtime.ray.session import state


class Session:
    """An open session, which `raygnn.session` returns. It ends with its `with` block, `close`, or this process."""

    def __init__(self) -> None:
        self._is_outermost, self._session = state.current() is None, state.begin()

    def close(self) -> None:
        """End the idle workers, and the Ray cluster if the session started it."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._is_outermost:
            self.close()

    def __repr__(self) -> str:
        return f"Session({'open' if state.current() is self._session else 'closed'})"


def session() -> Session:
    """Keep each run's workers and loaded partitions for the next, which then starts almost at once.

    ```python
    with raygnn.session():
        runs = [raygnn.train("job.yaml", training={"lr": lr}, output=f"runs/{lr}") for lr in (0.01, 0.001)]
    ```

    The session is open from this call, so that it can span a notebook's cells. A process has one at most: a second call
    joins it. It serves `train`, `predict` and `loader`, and changes none of their results.
    """
    return Session()
