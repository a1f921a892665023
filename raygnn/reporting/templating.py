"""Renders the Jinja2 templates in `templates/`. Every value is escaped, so a user's text never becomes markup."""

from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jinja2 import Environment


def render(template: str, **values: Any) -> str:
    """Return a template's HTML: a whole document if `values` has a `title`, or else a fragment for a notebook."""
    return _environment().get_template(template).render(values)


@cache
def _environment() -> "Environment":
    import jinja2  # Only here, so that it adds nothing to start-up.

    return jinja2.Environment(
        loader=jinja2.PackageLoader("raygnn.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        optimized=False,  # Folding constants would take longer than the one rendering that it speeds up.
    )
