"""How a long wait learns that it is in vain."""

from collections.abc import Callable

Check = Callable[[], None]
"""Is called now and then during a long wait. It raises a `Fault` if what is waited for is no longer wanted."""
CHECK_PERIOD_S = 0.25
