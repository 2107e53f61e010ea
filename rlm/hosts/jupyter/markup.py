"""Markdown from a user or a model. It is formatted, but its HTML and images stay text."""

import re

from markdown_it import MarkdownIt

from rlm.text import inert

# An image would be fetched from wherever its author chose, as soon as the export was opened.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_PARSER.disable("image")
_SPAN_OR_MARKUP = re.compile(
    r"\\[\\`]|(?<!`)(`+)(?!`)[^\n]*?(?<!`)\1(?!`)|(?P<markup><(?=[A-Za-z/!?])|!(?=\[)|\\?\$)"
)
# MathJax looks for dollar signs again after Markdown is rendered, but not across elements.
_ENTITIES = {"<": "&lt;", "!": "&#33;"} | dict.fromkeys(("$", "\\$"), "<span>&#36;</span>")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def as_html(markdown: str) -> str:
    return str(_PARSER.render(inert(markdown)))


def defused(markdown: str) -> str:
    """The same Markdown, for a renderer that would obey HTML, and take two prices for maths."""
    markdown = inert(markdown)
    blocks = (t.map for t in _PARSER.parse(markdown) if t.type in ("fence", "code_block") and t.map)
    code = {number for block in blocks for number in range(*block)}
    return "\n".join(
        line if number in code else _SPAN_OR_MARKUP.sub(_entity, line)
        for number, line in enumerate(markdown.split("\n"))
    )


def _entity(found: re.Match[str]) -> str:
    return _ENTITIES.get(found["markup"], found[0])


def literal(text: str) -> str:
    """Markdown that reads as exactly this one line."""
    return re.sub(r"[\\`*_\[\]<>&$|~#]", lambda c: f"&#{ord(c[0])};", inert(" ".join(text.split())))


def fenced(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{inert(text)}\n{fence}"


def as_seen(output: str) -> str:
    """Output without colour codes, and with only the last state of a progress bar."""
    lines = _COLOUR.sub("", output).split("\n")
    return inert("\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines))
