"""Estimates tokens with no vocabulary."""

import bisect
import math
import re

# Digits and punctuation cost about a token each, so data is denser than prose.
_PIECE = re.compile(r"[A-Za-z]{1,8}|\S")
_LONGEST_TOKEN = 4


def count(text: str) -> int:
    return max(_PIECE.subn("", text)[1], math.ceil(len(text) / _LONGEST_TOKEN))


def head(text: str, tokens: int) -> str:
    """The longest start of `text` that fits."""
    text = text[: max(tokens, 0) * _LONGEST_TOKEN]
    return text[: bisect.bisect(range(1, len(text) + 1), tokens, key=lambda n: count(text[:n]))]


def tail(text: str, tokens: int) -> str:
    return head(text[::-1], tokens)[::-1]


def abridged(text: str, tokens: int) -> str:
    """Its start and its end."""
    if count(text) <= tokens:
        return text
    start, end = head(text, tokens // 2), tail(text, tokens // 2)
    return f"{start}\n[{len(text) - len(start) - len(end):,} characters left out]\n{end}"
