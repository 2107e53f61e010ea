"""A text file and the way in which it was saved, so that it can be saved in that way again."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rlm_kernel.decoding import NotTextError, decode
from rlm_kernel.toolbox import text as texts
from rlm_kernel.toolbox.text import BOM

NEWLINES = {"\n": "LF", "\r\n": "CRLF", "\r": "CR"}


@dataclass(frozen=True)
class TextFile:
    path: Path
    data: bytes = b""
    text: str = ""
    """With LF endings, if all its lines end alike. Otherwise each line has its own."""
    encoding: str = "utf-8"
    guessed: bool = False
    newline: str = "\n"

    @classmethod
    def load(cls, path: Path, encoding: str | None = None) -> Self:
        data = texts.read(path)
        try:
            exact, name, guessed = decode(data, encoding)
        except NotTextError as error:
            raise NotTextError(f"{path} {error}; use open() for it") from None
        newline = _newline_of(exact)
        return cls(path, data, exact.replace(newline, "\n"), name, guessed, newline)

    @property
    def has_bom(self) -> bool:
        marks = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE
        return self.encoding.startswith("utf") and self.data.startswith(marks)

    def with_own_endings(self, text: str) -> str:
        if "\r" not in self.text and text.count("\r\n") == text.count("\n") and "\n" in self.text:
            return with_newline(text, self.newline)
        if "\r\n" in self.text and "\r" not in text:
            return texts.with_endings_of(self.text, text)
        if self.newline not in text:
            return text.replace("\n", self.newline)
        # These endings are deliberate, as those of a CSV file with a line break in a field.
        kept = set(texts.lines(self.text))
        return "".join(
            line.replace("\n", self.newline) if line in kept else line for line in texts.lines(text)
        )

    def encode(self, text: str) -> bytes:
        """Refuses if that would change more than `text` does."""
        mark, family = BOM * self.has_bom, self.encoding.removesuffix("-sig")
        if self.has_bom and not self.text.startswith(BOM):
            text = text.removeprefix(BOM)
        names = [f"{family}-le", f"{family}-be"] if family in ("utf-16", "utf-32") else [family]
        before = mark + self.text.replace("\n", self.newline)
        for name in names:
            if before.encode(name, "replace") == self.data:
                return encoded(self.path, mark + text, name)
        raise ValueError(
            f"{self.path} was not changed: some of its bytes would not survive being saved as "
            f"{self.encoding}. Write bytes, or convert it with tools.write(..., encoding='utf-8')."
        )


def encoded(path: Path, text: str, encoding: str) -> bytes:
    try:
        return text.encode(encoding)
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{path} was not changed: {encoding} has no {text[error.start]!r}. To convert the "
            "file, use tools.write(path, text, encoding='utf-8')."
        ) from None


def with_newline(text: str, newline: str) -> str:
    if newline not in NEWLINES:
        raise ValueError(f"`newline` is one of {', '.join(map(repr, NEWLINES))}")
    return re.sub(r"\r?\n", newline, text)


def _newline_of(text: str) -> str:
    """The one that can be turned into LF and back with no loss."""
    if "\n" not in text:
        return "\r" if "\r" in text else "\n"
    return "\r\n" if text.count("\r\n") == text.count("\n") and "\r\r\n" not in text else "\n"
