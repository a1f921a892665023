"""HTML as a tree, so that no text can become markup."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element, tostring

from raygnn.reporting.summary import Table

STYLE = """
.raygnn { font: 14px/1.45 system-ui, sans-serif; color: #1f2430; background: #fff; max-width: 960px; margin: auto;
  padding: 4px 16px; overflow-wrap: anywhere }
.raygnn h1 { font-size: 22px; margin: 12px 0 2px } .raygnn h2 { font-size: 16px; margin: 24px 0 6px }
.raygnn p { margin: 4px 0; white-space: pre-line } .raygnn .faint { color: #667 }
.raygnn .verdict { border-left: 4px solid #2f6fb3; background: #f1f5fa; padding: 6px 12px; margin: 12px 0 }
.raygnn table { border-collapse: collapse; margin: 8px 0; font-variant-numeric: tabular-nums }
.raygnn td, .raygnn th { padding: 2px 10px; text-align: right; border-bottom: 1px solid #e3e6ea }
.raygnn tr :first-child, .raygnn .words td, .raygnn .words th { text-align: left }
.raygnn .words td:first-child { white-space: nowrap }
.raygnn .row { display: flex; flex-wrap: wrap; gap: 0 16px } .raygnn .row > * { flex: 1 1 300px; max-width: 480px }
.raygnn svg { width: 100%; height: auto; font-size: 11px } .raygnn text { fill: #445 }
.raygnn .key { margin-right: 12px; font-size: 12px; white-space: nowrap; display: inline-block }
.raygnn .key i { display: inline-block; width: 10px; height: 10px; margin-right: 4px }
.raygnn progress { width: 100% } .raygnn pre { white-space: pre-wrap; font-size: 12px }
"""


def tag(name: str, /, *children: "Element | str | Iterable[Element]", **attributes: object) -> Element:
    """A `_` in an attribute's name is a `-`, and `kind` is its class."""
    values = {key: f"{value:.1f}" if isinstance(value, float) else str(value) for key, value in attributes.items()}
    element = Element(name, {"class" if key == "kind" else key.replace("_", "-"): values[key] for key in values})
    for child in children:
        if not isinstance(child, str):
            element.extend([child] if isinstance(child, Element) else list(child))
        elif len(element):
            element[-1].tail = child
        else:
            element.text = child
    return element


def table(content: Table, kind: str = "numbers") -> Element:
    rows = (tag("tr", (tag("td", cell) for cell in row)) for row in content.rows)
    return tag("table", tag("tr", (tag("th", cell) for cell in content.header)), rows, kind=kind)


def fragment(parts: Iterable[Element]) -> str:
    """For a notebook, whose mathematics would otherwise take text between two dollar signs."""
    body = tag("div", tag("style", STYLE), parts, kind="raygnn tex2jax_ignore mathjax_ignore")
    return tostring(body, encoding="unicode", method="html")


def document(title: str, parts: Iterable[Element]) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width"),
        tag("title", title),
        tag("link", rel="icon", href="data:,"),
    )
    head_text = tostring(head, encoding="unicode", method="html")
    return f'<!doctype html><html lang="en">{head_text}<body>{fragment(parts)}</body></html>\n'
