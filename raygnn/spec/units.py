"""Parse and format sizes such as `8GB` and `10240MB`. Units are binary: 1GB is 1024MB. Also format spans of time."""

import re

KB, MB, GB, TB = 2**10, 2**20, 2**30, 2**40
_UNITS = {"": 1, "k": KB, "m": MB, "g": GB, "t": TB}
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"


def parse_size(size: str | int) -> int:
    """Return `size` in bytes. A number without a unit counts bytes."""
    text = str(size).strip().lower()
    match = re.fullmatch(_NUMBER + r"\s*(?:([kmgt])i?)?b?", text)
    if match is None:
        raise ValueError(f"{size!r} is not a size. Write it like 8GB or 10240MB")
    number = float(match[1])
    if text == match[1] and 0 < number < MB:
        raise ValueError(f"{size!r} would be that many bytes. Add a unit, as in {size}GB")
    return int(number * _UNITS[match[2] or ""])


def parse_budget(budget: str | int, whole: int) -> int:
    """Return a budget in bytes. It is written as a size, or as a percentage of `whole`."""
    match = re.fullmatch(_NUMBER + r"\s*%", str(budget).strip())
    if match is None:
        return parse_size(budget)
    if not 0 < float(match[1]) <= 100:
        raise ValueError(f"{budget!r} must be above 0% and at most 100%")
    return int(whole * float(match[1]) / 100)


def format_size(size: float) -> str:
    for unit, name in ((TB, "TB"), (GB, "GB"), (MB, "MB"), (KB, "KB")):
        if size >= unit:
            return f"{size / unit:.{0 if size >= 100 * unit else 1}f}{name}"
    return f"{size:.0f}B"


def format_span(seconds: float) -> str:
    """Format a span of time in its two largest units, as in `45s`, `4m10s` or `2d3h`."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours // 24}d{hours % 24}h" if hours >= 24 else f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def round_up(size: int) -> str:
    """Format `size` for the user to put in a job, rounded up to a multiple of 50MB, or of 1GB from 10GB on."""
    return f"{-(-size // (50 * MB)) * 50}MB" if size < 10 * GB else f"{-(-size // GB)}GB"
