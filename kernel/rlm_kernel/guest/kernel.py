"""The requests that the kernel answers, beyond and in place of ipykernel's."""

import asyncio
import base64
import socket
from collections.abc import Callable
from typing import Any

from ipykernel.ipkernel import IPythonKernel
from rlm_namespace.errors import describe
from rlm_namespace.records import pack, unpack
from traitlets import Type

from rlm_kernel.guest.cells import Cells
from rlm_kernel.guest.shell import Compiler, MainModule, Shell


class Kernel(IPythonKernel):
    shell_class = Type(Shell)
    compiler_class: Any = Type(Compiler)

    def __init__(self, **options: Any) -> None:
        main = MainModule("__main__")
        super().__init__(**options | {"user_module": main, "user_ns": vars(main)})
        self._execute_sleep = 0

    def prepare(
        self, settings: dict[str, Any], handoff: socket.socket, loop: asyncio.AbstractEventLoop
    ) -> dict[str, Any]:
        assert isinstance(self.shell, Shell)
        cells = self._cells = Cells(self.shell, settings, handoff, loop)
        for action in (cells.save, cells.bind, cells.settle, cells.close):
            self.shell_handlers[f"{action.__name__}_request"] = self._handler(action)
        self.control_handlers["stop_request"] = self._handler(cells.stop)
        return cells.restore(settings["records"])

    def _handler(self, action: Callable[..., Any]) -> Any:
        async def handle(stream: Any, identity: Any, request: dict[str, Any]) -> None:
            try:
                result = action(**unpack(base64.b64decode(request["content"]["payload"])))
                answer = {"value": await result if asyncio.iscoroutine(result) else result}
            except Exception as error:
                answer = {"error": describe(error)}
            # Jupyter does not sign binary buffers, so the payload travels as content.
            content = {"status": "ok", "payload": base64.b64encode(pack(answer)).decode()}
            assert self.session is not None
            self.session.send(stream, f"{action.__name__}_reply", content, request, identity)

        return handle

    async def do_execute(  # type: ignore[override]
        self, code: str, *, cell_meta: dict[str, Any], **ignored: Any
    ) -> dict[str, Any]:
        outcome = await self._cells.run(cell_meta["cell"], code)
        payload = base64.b64encode(pack({"value": outcome})).decode()
        return {"status": "error" if outcome["error"] else "ok", "payload": payload}

    def _unheard(self, *args: Any, **kwargs: Any) -> None:
        """The host reads outcomes from replies, so it subscribes to no broadcasts."""

    _publish_status = _publish_execute_input = _unheard
    # These swap the SIGINT handler around each request. `Cells` keeps one of its own.
    pre_handler_hook = post_handler_hook = _unheard
