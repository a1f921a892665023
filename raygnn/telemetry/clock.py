"""Time and background threads, as the driver uses them. A simulation replaces both."""

import random
import threading
import time
from collections.abc import Callable


class Clock:
    def now(self) -> float:
        """Return seconds since an arbitrary moment. They never go back."""
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def sleep_between(self, least_s: float, most_s: float) -> None:
        """Sleep for a random time, without drawing from the caller's `random`."""
        self.sleep(random.SystemRandom().uniform(least_s, most_s))

    def wait(self, event: threading.Event, timeout_s: float) -> bool:
        return event.wait(timeout_s)

    def spawn(self, work: Callable[[], None], name: str) -> None:
        """Run `work` beside the caller."""
        threading.Thread(target=work, name=name, daemon=True).start()
