"""Serves `execute` to an MCP client on stdio."""

import base64
import itertools
import json
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import anyio
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from rlm.agent.prompt import function_lines
from rlm.agent.replies import DESCRIPTION, PARAMETERS, BadCall, Call
from rlm.api.asynchronous import AsyncSession
from rlm.api.mounts import BUILT_IN
from rlm.hosts import text, tool
from rlm_namespace.errors import RLMError


class _Kernel:
    """Clients start their servers in every window and folder, so only a call opens the session."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self._opening = AsyncSession.open(name, **options)
        self._session: AsyncSession | None = None
        self._lock = anyio.Lock()

    async def call(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        count = itertools.count(1)

        async def report(output: str, progress: str) -> None:
            message = text.inert(output or progress) or None
            await context.session.report_progress(next(count), message=message)

        try:
            code, timeout = Call("", params.name, json.dumps(params.arguments or {})).parse()
            result = await tool.execute(await self._open(), code, timeout, report)
        except (BadCall, RLMError) as error:
            return types.CallToolResult(content=[_text(str(error))], is_error=True)
        images = (
            types.ImageContent(data=base64.b64encode(one.data).decode(), mime_type=one.mime_type)
            for one in result.images
        )
        return types.CallToolResult(
            content=[_text(result.text), *images], is_error=result.status != "ok"
        )

    async def _open(self) -> AsyncSession:
        async with self._lock:
            with anyio.CancelScope(shield=True):  # Half an opening would keep the session locked.
                self._session = self._session or await self._opening
        assert self._session
        return self._session

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            async with self._lock:
                if self._session:
                    await self._session.close()


def _text(words: str) -> types.TextContent:
    return types.TextContent(text=words.encode(errors="replace").decode())


async def _list_tools(context: object, params: object) -> types.ListToolsResult:
    execute = types.Tool(name="execute", description=DESCRIPTION, input_schema=PARAMETERS)
    return types.ListToolsResult(tools=[execute])


def _instructions() -> str:
    # `rlm.answer` ends a turn of our own agent, which is not the caller here.
    lines = (line for line in function_lines(BUILT_IN) if not line.startswith("rlm.answer("))
    return files(__package__).joinpath("mcp.md").read_text(encoding="utf-8") + "\n".join(lines)


async def serve(name: str, options: dict[str, Any]) -> None:
    kernel = _Kernel(name, options)
    server = Server(
        "rlm",
        version=version("rlm-kernel"),
        instructions=_instructions(),
        on_list_tools=_list_tools,
        on_call_tool=kernel.call,
    )
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(tool.close_on_signal, kernel.close)
        try:
            async with stdio_server() as (reading, writing):
                await server.run(reading, writing, server.create_initialization_options())
        finally:
            await tool.close_or_say_why(kernel.close)
        tasks.cancel_scope.cancel()
