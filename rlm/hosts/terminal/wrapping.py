"""Folds the input at spaces. prompt_toolkit folds it wherever the window ends."""

import re
import shutil
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate

from prompt_toolkit.buffer import Buffer
from prompt_toolkit.formatted_text import fragment_list_to_text
from prompt_toolkit.layout.processors import Processor, Transformation, TransformationInput
from prompt_toolkit.layout.utils import explode_text_fragments
from prompt_toolkit.utils import get_cwidth

_LONGEST = 10_000
"""A longer line is pasted data, and folding it at each key would make typing slow."""
Room = Callable[[int], tuple[int, int]]
"""For a line's number, the columns of its first row and of each later one."""


def room_after(lead: int, line: int) -> tuple[int, int]:
    """`lead` columns stand before the very first row, and two before each other one."""
    columns = shutil.get_terminal_size().columns
    later = max(columns - 2, 2)
    return later if line else max(columns - lead, 0), later


def folds(line: str, first: int, later: int) -> dict[int, int]:
    """Where each row after the first begins, with the columns left empty before it."""
    if len(line) > _LONGEST or (len(line) <= first and line.isascii() and line.isprintable()):
        return {}
    found, left = {}, first
    for word in re.finditer(r"\S+| |\s", line):
        if left < get_cwidth(word[0]) <= later and word.start():
            found[word.start()], left = left, later
        for index, character in enumerate(word[0], word.start()):
            if (size := _size(character)) > left:
                found[index], left = left, later
            left -= size
    return found


def _size(character: str) -> int:
    """A tab, like any control character, is drawn as two, such as `^I`."""
    return 2 if character < " " else get_cwidth(character)


def row_away(text: str, cursor: int, step: int, room: Room) -> int | None:
    """The cursor's place `step` rows further down, if the input has such a row."""
    starts, offset = list[int](), 0
    for number, line in enumerate(text.split("\n")):
        starts += (offset + index for index in (0, *folds(line, *room(number))))
        offset += len(line) + 1
    row = bisect_right(starts, cursor) - 1
    if not 0 <= row + step < len(starts):
        return None
    column = get_cwidth(text[starts[row] : cursor])
    start, end = [*starts, offset][row + step : row + step + 2]
    return start + bisect_right(list(accumulate(map(_size, text[start : end - 1]))), column)


def change_row(buffer: Buffer, step: int, room: Room) -> None:
    """What Up and Down do. Past the first row and the last, they recall other input."""
    if (place := row_away(buffer.text, buffer.cursor_position, step, room)) is not None:
        buffer.cursor_position = place
    elif step < 0:
        buffer.history_backward()
    else:
        buffer.history_forward()


class WordWrap(Processor):
    """It fills each row with spaces, so that the window ends between two words."""

    def __init__(self, room: Room) -> None:
        self._room = room

    def apply_transformation(self, given: TransformationInput) -> Transformation:
        if not (gaps := folds(fragment_list_to_text(given.fragments), *self._room(given.lineno))):
            return Transformation(given.fragments)
        characters = explode_text_fragments(given.fragments)
        shifts = accumulate(gaps.get(index, 0) for index in range(len(characters) + 1))
        places = [index + shift for index, shift in enumerate(shifts)]
        shown = list(characters)
        for index in sorted(gaps, reverse=True):
            shown.insert(index, ("", " " * gaps[index]))
        return Transformation(
            shown,
            source_to_display=lambda index: places[min(index, len(places) - 1)],
            display_to_source=lambda place: max(bisect_right(places, place) - 1, 0),
        )
