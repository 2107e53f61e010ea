"""IPython, made to keep nothing and to wait for nobody."""

import ast
import base64
import builtins
import json
import subprocess
import sys
import types
import zlib
from collections.abc import Callable
from typing import Any

from ipykernel.displayhook import ZMQShellDisplayHook
from ipykernel.zmqshell import ZMQDisplayPublisher, ZMQInteractiveShell
from IPython.core.compilerop import CachingCompiler
from IPython.core.interactiveshell import InteractiveShell
from jupyter_client.jsonutil import json_default
from traitlets import Type

from rlm_kernel.guest.headroom import Headroom
from rlm_namespace.rebuild import AWAITABLE

Bundle = dict[str, Any]
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_MARKUP_TYPES = ("text/markdown", "text/latex", "text/html")


class MainModule(types.ModuleType):
    """Lets `pickle` and other libraries find a variable of `__main__` that is not yet loaded."""

    revive: Callable[[str], object] = staticmethod(lambda name: None)

    def __getattr__(self, name: str) -> Any:
        MainModule.revive(name)
        return object.__getattribute__(self, name)


class Compiler(CachingCompiler):
    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        # Functions travel between sessions with their source, so a number alone would collide.
        checksum = zlib.crc32(transformed_code.encode(errors="replace"))
        return f"<cell {number} {checksum:08x}>"


class _AwaitMounts(ast.NodeTransformer):
    """Models write `await rlm.run(...)`, although mount calls return plain values."""

    def visit_Await(self, node: ast.Await) -> ast.AST:
        self.generic_visit(node)
        if isinstance(call := node.value, ast.Call):
            wrapper = ast.Call(ast.Name(AWAITABLE, ast.Load()), [call.func], [])
            call.func = ast.copy_location(wrapper, call.func)
        return node


class _Hook(ZMQShellDisplayHook):
    def __call__(self, result: object = None) -> None:
        shell = self.shell
        assert isinstance(shell, Shell)
        quiet = ";" in shell.source and self.semicolon_at_end_of_expression(shell.source)
        if result is None or quiet:
            return
        data, metadata = self.compute_format_data(result)
        if not data:  # It displayed itself, or its `__repr__` failed.
            return
        shell.result, images = split(data)
        message = shell.message("execute_result", data=data, metadata=metadata)
        if images or message:
            shell.show("", images, message)


class _Publisher(ZMQDisplayPublisher):
    def publish(self, data: Bundle, metadata: Any = None, *args: Any, **options: Any) -> None:
        assert isinstance(self.shell, Shell)
        text, images = split(data)
        message = self.shell.message(
            "update_display_data" if options.get("update") else "display_data",
            data=data,
            metadata=metadata or {},
            transient=options.get("transient") or {},
        )
        self.shell.show(text + "\n" if text and not images else "", images, message)

    def clear_output(self, wait: bool = False) -> None:
        assert isinstance(self.shell, Shell)
        if message := self.shell.message("clear_output", wait=wait):
            self.shell.show("", [], message)


def split(bundle: Bundle) -> tuple[str, list[tuple[str, bytes]]]:
    """What a model can take in: text, and at most one image."""
    text = bundle.get("text/plain", "")
    if not text or text.startswith("<IPython.core.display."):
        text = next((bundle[kind] for kind in _MARKUP_TYPES if kind in bundle), text)
    for kind in _IMAGE_TYPES:
        if image := bundle.get(kind):
            return text, [(kind, base64.b64decode(image) if isinstance(image, str) else image)]
    return text, []


class Shell(ZMQInteractiveShell):
    displayhook_class = Type(_Hook)
    display_pub_class = Type(_Publisher)

    source = ""
    result: str | None = None
    error: BaseException | None = None
    rich = False
    """Whether a notebook is watching the cell."""
    show: Callable[[str, list[tuple[str, bytes]], str], object]

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.headroom = Headroom()
        self.ast_transformers.append(_AwaitMounts())
        # The globals are the user's alone. What IPython put there works as well from builtins.
        for name in ("In", "Out", "_ih", "_oh", "exit", "quit", "open", "_", "__", "___"):
            self.user_ns.pop(name, None)
        vars(builtins)["get_ipython"] = self.user_ns.pop("get_ipython")
        self.builtin_trap.auto_builtins.clear()

    def take_outcome(self) -> tuple[str | None, BaseException | None]:
        """The last cell's result and error. Keeping them would keep deleted values alive."""
        outcome = self.result, self.error
        self.result = self.error = self.last_execution_result = None
        return outcome

    def message(self, kind: str, **content: Any) -> str:
        """A Jupyter display message as JSON, or nothing if no notebook would show it."""
        return json.dumps([kind, content], default=json_default) if self.rich else ""

    def init_environment(self) -> None:
        """ipykernel's would force colour on every subprocess."""

    def init_hooks(self) -> None:
        InteractiveShell.init_hooks(self)  # ipykernel's would send `help?` to a notebook's pager.

    def system(self, cmd: str) -> None:
        """IPython gives `!cmd` a terminal, on which it could wait for a keyboard for ever."""
        command = self.var_expand(cmd, depth=1)
        self.user_ns["_exit_code"] = subprocess.call(command, shell=True)

    def showtraceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        self.headroom.release()
        self.error = exc_tuple[1] if exc_tuple else sys.exception()

    def showsyntaxerror(self, *args: Any, **kwargs: Any) -> None:
        self.error = sys.exception()

    showindentationerror = showsyntaxerror
