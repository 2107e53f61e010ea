"""The flags and exit codes that commands share."""

import contextlib
import enum
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from rlm.hosts.cli import project
from rlm_namespace.errors import UsageError

if TYPE_CHECKING:
    from rlm.api.asynchronous import AsyncSession
    from rlm.api.options import Options
    from rlm.session.reader import Reader
    from rlm.session.root import StateRoot


class Exit(enum.IntEnum):
    DONE = 0
    FAILED = 1
    USAGE = 2
    HALTED = 3
    OUT_OF_BUDGET = 4
    INTERRUPTED = 130


Name = Annotated[str | None, Option("-s", "--session", metavar="NAME", help="The session.")]
Continue = Annotated[bool, Option("-c", "--continue", help="Use the session that was used last.")]
Force = Annotated[bool, Option("--force", help="Replace a file that is no earlier export.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Trust = Annotated[bool, Option("--trust", help="Accept another's session or project config.")]
ContextPaths = Annotated[
    list[Path] | None,
    Option(metavar="PATH", help="A file or folder to bind to `context`. Repeatable."),
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The context's encoding, where a guess is wrong.")
]


def state_root() -> "StateRoot":
    from rlm.session.root import StateRoot

    return StateRoot.locate(None, project.folder())


def named(name: str | None, latest: bool, *, deletes: bool = False) -> str | None:
    """The session that the flags name, if they name one."""
    from rlm.session.catalog import last_used

    if latest and not deletes:
        project.search_upward()
    if name is not None and latest:
        state_root().existing(name)
    return last_used(state_root()) if name is None and latest else name


def looked_at(name: str | None) -> str:
    """Commands that only look fall back on the session that was used last."""
    from rlm.session.catalog import last_used

    project.search_upward()
    if name is None:
        return last_used(state_root(), to_look=True)
    return named(name, latest=True) or ""


def changed(name: str | None, latest: bool, *, deletes: bool = False) -> str:
    """Commands that change history never guess which session is meant."""
    if (found := named(name, latest, deletes=deletes)) is None:
        raise UsageError("name the session with -s NAME, or pass -c for the one used last")
    return found


@contextlib.contextmanager
def reading(name: str) -> Iterator["Reader"]:
    from rlm.session.reader import Reader

    with contextlib.closing(Reader.read(state_root(), name)) as store:
        yield store


def print_change(
    name: str, change: Callable[["AsyncSession"], Awaitable[str]], **options: Any
) -> None:
    """Open a session for one step, and print what the step says."""
    import anyio

    from rlm.api.asynchronous import open_in_host

    async def in_session() -> str:
        async with open_in_host(name, cwd=project.folder(), **options) as session:
            return await change(session)

    print(anyio.run(in_session))


def options_for(name: str, given: dict[str, Any], *, trust: bool) -> "Options":
    """What a session would open with, so that a refusal leaves no new session behind."""
    from rlm.api import confinement, stored_settings
    from rlm.api.options import Options
    from rlm.settings import load_settings

    root, cwd = state_root(), project.folder()
    settings = load_settings(root.path, given, trust=trust, cwd=cwd)
    options = Options(cwd, settings, (), trust, given=given, in_host=True)
    if not root.has(name):
        return options
    with reading(name) as store:
        return confinement.checked_for(stored_settings.applied(options, store), store)


def for_a_fork(store: "Reader", given: dict[str, Any], *, trust: bool) -> "Options":
    """Refuses settings that could not run it, before there is a fork to leave behind."""
    from rlm.api import confinement

    options = options_for(store.name, given, trust=trust)
    confinement.check(options)
    return confinement.for_a_root(options, store)
