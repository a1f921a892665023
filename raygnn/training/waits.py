"""The callback that cancels a long wait."""

from collections.abc import Callable

Check = Callable[[], None]
"""A function that is called periodically during a long wait. It raises a `Fault` if the wait should be abandoned."""
CHECK_PERIOD_S = 0.25
