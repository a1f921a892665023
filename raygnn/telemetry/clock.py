"""`Clock`: the driver's access to time and to background threads. The tests' simulation replaces it."""

import random
import threading
import time
from collections.abc import Callable


def stamped(text: str) -> str:
    """Put the local time before each line, in the form by which the Ray dashboard filters a log."""
    stamp = time.strftime("%Y-%m-%d %H:%M:%S")
    return "\n".join(f"{stamp} {line}".rstrip() for line in text.split("\n"))


class Clock:
    """Real time and real threads."""

    def now(self) -> float:
        """Return monotonic time, in seconds since an arbitrary moment."""
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def sleep_between(self, least_s: float, most_s: float) -> None:
        """Sleep for a random time, without changing the state of the global `random` generator."""
        self.sleep(random.SystemRandom().uniform(least_s, most_s))

    def wait(self, event: threading.Event, timeout_s: float) -> bool:
        return event.wait(timeout_s)

    def spawn(self, work: Callable[[], None], name: str) -> None:
        """Run `work` in a daemon thread."""
        threading.Thread(target=work, name=name, daemon=True).start()
