"""What a new session is told of the notes on the open tasks."""

from rlm_esr.context import clipped, quoted, word
from rlm_esr.note_stores import NoteStore, is_vital, written_on
from rlm_esr.records import Entity, Note
from rlm_esr.store import IS_OPEN_TASK, Store

MARK = "[ESR_NOTES]"
_HEADING = f"{MARK}\nWhat people and agents have stored on the open tasks, oldest first:"
_FOOTER = (
    "{}memory.recall(task_id) has a task's notes in full, and "
    'memory.search("words", session="all") searches earlier sessions.'
)
_LEFT_OUT = "{:,} more are not shown. "
_TASKS = 5000
_LABEL, _NOTE = 200, 1000


def notes(store: Store, note_store: NoteStore, length: int) -> str:
    """At most `length` characters, and nothing if there are no such notes.

    Decisions come first, and the tasks take turns, so that a busy one cannot crowd out the rest.
    """
    order = "state = 'draft', updated_at DESC, id"
    tasks = store.entities(f"WHERE {IS_OPEN_TASK} ORDER BY {order} LIMIT {_TASKS}")
    found = [
        (not is_vital(note), turn, place, note)
        for place, task in enumerate(tasks)
        for turn, note in enumerate(written_on(note_store, task.entity_id))
    ]
    room = length - len(f"{_HEADING}\n{_FOOTER}{_LEFT_OUT.format(len(found))}")
    chosen: dict[int, list[Note]] = {}
    for *_, place, note in sorted(found, key=lambda one: one[:3]):
        lines = [_note_line(note)] if place in chosen else [_line(tasks[place]), _note_line(note)]
        if (size := sum(len(line) + 1 for line in lines)) <= room:
            room -= size
            chosen.setdefault(place, []).append(note)
    if not chosen:
        return ""
    lines = [_HEADING]
    for place, kept in sorted(chosen.items()):
        kept.reverse()  # Several may bear one time.
        kept.sort(key=lambda note: note.created_at)
        lines += [_line(tasks[place]), *map(_note_line, kept)]
    left_out = len(found) - sum(map(len, chosen.values()))
    return "\n".join([*lines, _FOOTER.format(_LEFT_OUT.format(left_out) if left_out else "")])


def _line(task: Entity) -> str:
    label = f" {quoted(clipped(task.label, _LABEL))}" if task.label else ""
    return f"{word(task.entity_id)} {task.state}{label}"


def _note_line(note: Note) -> str:
    return f"- {note.created_at[:10]} {quoted(clipped(note.content, _NOTE))}"
