"""HTML tables for notebooks, in which text stays text."""

from collections.abc import Iterable, Sequence
from html import escape

# Jupyter would typeset whatever lies between two dollar signs.
_NO_MATHS = "tex2jax_ignore mathjax_ignore"
_STYLE = "text-align: left; white-space: pre-wrap"


def html_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        inner = "".join(f'<{tag} style="{_STYLE}">{escape(str(cell))}</{tag}>' for cell in cells)
        return f"<tr>{inner}</tr>"

    body = "".join(line("td", row) for row in rows)
    return (
        f'<table class="{_NO_MATHS}">'
        f"<thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"
    )
