"""Turns a user's file into text. Every reader of such files comes here."""

import codecs
from typing import NamedTuple

from rlm_namespace.errors import ignoring

# What Windows and spreadsheets save. With rarer ones in the race, short files are misread.
_CANDIDATES = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874"),
    *("cp932", "gb18030", "cp949", "big5"),
)
# A few accents fit several code pages about as well, and this one is by far the commonest.
_HEAD_START = {"Windows-1252": 2}


class NotTextError(ValueError):
    """Its message completes a sentence that begins with the file's name."""


class Decoded(NamedTuple):
    text: str
    """Without a byte order mark, and with its line endings as they are."""
    encoding: str
    guessed: bool = False
    """If UTF-8 is a guess, some bytes did not fit it, and have become U+FFFD."""


def decode(data: bytes, encoding: str | None = None) -> Decoded:
    # Valid UTF-8 is never put to a guess: chardet takes a log with colour codes for binary.
    if encoding is None and b"\0" not in data:
        with ignoring(UnicodeDecodeError):
            return Decoded(data.decode("utf-8-sig"), "utf-8")
    if encoding is None and (text := _damaged_utf8(data)):
        return Decoded(text, "utf-8", guessed=True)
    name = codecs.lookup(encoding or _guess(data)).name
    try:
        text = data.decode(name)
    except UnicodeError as error:
        raise NotTextError(f"is not {name} text ({error})") from None
    marked = data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = text if name in ("utf-8-sig", "utf-16", "utf-32") else text.removeprefix("\ufeff")
    return Decoded(text, name, guessed=not (encoding or marked or name == "utf-8"))


def _damaged_utf8(data: bytes) -> str:
    """A log that is cut within a character, or has a stray byte, would pass for a code page."""
    if b"\0" in data:
        return ""
    text = data.decode("utf-8-sig", "replace")
    damaged = text.count("\ufffd")
    sound = len(text) - len(text.encode("ascii", "ignore")) - damaged
    return text if data.startswith(codecs.BOM_UTF8) or sound >= 4 * damaged else ""


def _guess(data: bytes) -> str:
    import chardet

    found = chardet.detect_all(data, True, max_bytes=len(data), include_encodings=_CANDIDATES)
    found = [one for one in found if b"\0" in data or one["encoding"] != "utf-8"]
    if not found:  # Its only character outside ASCII is cut off.
        return "cp1252"
    best = max(found, key=lambda one: one["confidence"] * _HEAD_START.get(one["encoding"] or "", 1))
    if best["encoding"] is None:
        raise NotTextError("is binary, not text")
    return best["encoding"]
