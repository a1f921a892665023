"""What is kept of the release that later ones must stay compatible with."""

from pathlib import Path

import yaml

RELEASE = Path(__file__).parent / "releases/42836a8"
STORED = RELEASE / "stored"
DOCUMENTED = yaml.safe_load((RELEASE / "documented.yaml").read_text())


def look_up(values, dotted):
    """Return the value under a dotted key, in which a number is a position in a list."""
    for key in dotted.split("."):
        values = values[int(key) if isinstance(values, list) else key]
    return values


def missing_keys(values, dotted_keys):
    missing = []
    for dotted in dotted_keys:
        try:
            look_up(values, dotted)
        except (LookupError, TypeError):
            missing.append(dotted)
    return missing


def missing_members(given, kind):
    return [name for name in DOCUMENTED["members"][kind] if not hasattr(given, name)]
