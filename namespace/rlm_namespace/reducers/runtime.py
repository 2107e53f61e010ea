"""Objects that belong to the running process: its streams, its loggers and its event loop."""

import asyncio
import decimal
import logging
import os
import sys
from pathlib import Path
from typing import Any

from rlm_namespace import rebuild
from rlm_namespace.reducers import resources
from rlm_namespace.reducers.protocol import Context, Reduced, Reducer, with_state


def _file(value: Any, context: Context) -> Any:
    for name in ("stdout", "stderr", "stdin", "__stdout__", "__stderr__", "__stdin__"):
        if value is getattr(sys, name) and _is_standard(value):
            return rebuild.imported, ("sys", name)
    return context.lose(value, "file")


def _is_standard(stream: Any) -> bool:
    """A cell may have bound `sys.stdout` to a file of its own."""
    return stream.fileno() <= 2 if type(stream).__module__ == "_io" else True


def _event_loop(value: Any, context: Context) -> Any:
    if value is asyncio._get_running_loop():
        return rebuild.running_loop, ()
    return context.lose(value, "event loop")


def _future(value: Any, context: Context) -> Any:
    if not value.done() or value.cancelled():
        return context.lose(value, "task")
    # `exception()` would silence the warning that nobody retrieved it.
    outcome = value._exception, value._result
    return with_state(rebuild.future, (), rebuild.finish_future, outcome)


def _logger(value: logging.Logger, context: Context) -> Any:
    registered = logging.root.manager.loggerDict.get(value.name) is value
    if context.is_kernel and (registered or value is logging.root):
        return rebuild.logger, (value.name,)  # Its configuration is the process's.
    maker = logging.getLogger if registered or value is logging.root else type(value)
    state = value.level, value.propagate, value.disabled, list(value.handlers), list(value.filters)
    return with_state(maker, (value.name,), rebuild.configure_logger, state)


def _file_handler(value: logging.FileHandler, context: Context) -> Any:
    """It opens its file at the next message, and then to append."""
    state = vars(value) | {"stream": None, "mode": "a", "_builtin_open": open}
    if context.is_kernel and Path(value.baseFilename).is_relative_to(rebuild.project.folder):
        inside = os.path.relpath(value.baseFilename, rebuild.project.folder)
        state["baseFilename"] = Reduced(rebuild.in_the_project, (inside,))
    return with_state(rebuild.instance, (type(value),), rebuild.set_dict, state)


def _decimal_context(value: Any, context: Context) -> Any:
    if context.is_kernel and value is decimal.getcontext():
        return decimal.getcontext, ()
    return value.__reduce__()


_KINDS: dict[str | None, Reducer] = {"file": _file, "event loop": _event_loop, "task": _future}


def reducer_for(cls: type) -> Reducer | None:
    if issubclass(cls, logging.Logger):
        return _logger
    if issubclass(cls, logging.FileHandler):
        return _file_handler
    if cls is decimal.Context:
        return _decimal_context
    if kind := resources.kind_of(cls):
        return _KINDS.get(kind) or (lambda value, context: context.lose(value, kind))
    return None
