"""The editor in which a text is approved, such as a batch's summary or a cell."""

import sys
from functools import partial

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.styles import Style

from rlm.hosts.terminal import wrapping
from rlm.plugin import Keep

_HELP = "Ctrl-S approve  Esc not yet  Ctrl-G $EDITOR"
_MARGIN = "│ "


async def edit(title: str, draft: str, keep: Keep | None) -> str:
    """Enter only breaks the line, as it may have been meant for the input that was here before."""
    keys = KeyBindings()
    keys.add("c-s")(lambda event: event.app.exit(result=event.current_buffer.text))
    keys.add("c-g")(lambda event: event.current_buffer.open_in_editor())
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline())
    room = partial(wrapping.room_after, len(_MARGIN))
    keys.add("up")(lambda event: wrapping.change_row(event.current_buffer, -1, room))
    keys.add("down")(lambda event: wrapping.change_row(event.current_buffer, 1, room))
    for key in ("escape", "c-c", "c-d"):
        keys.add(key)(lambda event: event.app.exit(result=None))
    # The conversation's own `sys.stdout` prints above its input line.
    with create_app_session(output=create_output(sys.__stdout__, always_prefer_tty=True)):
        editor = PromptSession[str | None](
            [("bold", f"\n{title}\n"), ("class:margin", _MARGIN)],
            multiline=True,
            prompt_continuation=[("class:margin", _MARGIN)],
            input_processors=[wrapping.WordWrap(room)],
            bottom_toolbar=_HELP,
            key_bindings=keys,
            erase_when_done=True,
            tempfile_suffix=".md",
            style=Style.from_dict({"bottom-toolbar": "noreverse dim", "margin": "ansicyan"}),
        )
        editor.app.ttimeoutlen = editor.app.timeoutlen = 0.05
        clear_typeahead(editor.app.input)  # What was typed as the last such dialog closed.
        saved = await editor.prompt_async(default=draft, handle_sigint=False)
    if saved is None and keep:
        await keep(editor.default_buffer.text)
    return saved or ""
