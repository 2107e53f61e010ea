"""Completion and inspection, which must also find the variables that are not yet loaded."""

from typing import Any

from ipykernel.ipkernel import IPythonKernel
from IPython.utils.tokenutil import line_at_cursor, token_at_cursor

from rlm_namespace.live import Namespace
from rlm_namespace.reach import names_in_text


class Assistant:
    def __init__(self, kernel: IPythonKernel, namespace: Namespace) -> None:
        self._kernel: Any = kernel
        self._namespace = namespace

    def complete(self, code: str, cursor: int) -> Any:
        line, start = line_at_cursor(code, cursor)
        self._load(line[: cursor - start])
        completer = self._kernel.shell.Completer
        # Jedi reads `builtins` from stubs, and so would miss every mount.
        completer.use_jedi = False
        saved = (binding.name for binding, _ in self._namespace.bindings())
        completer.global_namespace = dict.fromkeys(filter(self._namespace.is_deferred, saved))
        return self._kernel.do_complete(code, cursor)

    def inspect(self, code: str, cursor: int, detail: int) -> Any:
        self._load(token_at_cursor(code, cursor))
        return self._kernel.do_inspect(code, cursor, detail)

    def _load(self, text: str) -> None:
        self._namespace.reach(filter(self._namespace.is_deferred, names_in_text(text)))
