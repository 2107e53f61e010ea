"""What our two MCP servers share."""

import contextlib
import logging
import sys
from collections.abc import Awaitable, Callable, Sequence
from importlib.metadata import version
from typing import Any

from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from rlm_namespace.base.masking import mask

_log = logging.getLogger(__name__)
Context = ServerRequestContext[Any]
OnCall = Callable[[Context, types.CallToolRequestParams], Awaitable[types.CallToolResult]]


def result(text: str, *images: types.ImageContent, failed: bool = False) -> types.CallToolResult:
    # The SDK cannot serialise a lone surrogate, such as a file's name may hold.
    words = types.TextContent(text=mask(text).encode(errors="replace").decode())
    return types.CallToolResult(content=[words, *images], is_error=failed)


async def serve(name: str, instructions: str, tools: Sequence[types.Tool], on_call: OnCall) -> None:
    """Until the client goes."""

    async def list_tools(context: Context, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=list(tools))

    server = Server(
        name,
        version=version("rlm-kernel"),
        instructions=instructions,
        on_list_tools=list_tools,
        on_call_tool=on_call,
    )
    try:
        async with stdio_server() as (reading, writing):
            # The SDK diverts the descriptor, but what a pack prints would wait in Python's buffer.
            with contextlib.redirect_stdout(sys.stderr):
                await server.run(reading, writing, server.create_initialization_options())
    except* BrokenPipeError:
        # It died with a message on its way, which the SDK's buffer tries to send again as it goes.
        sys.unraisablehook = _unless_a_broken_pipe


def _unless_a_broken_pipe(failure: "sys.UnraisableHookArgs") -> None:
    if isinstance(failure.exc_value, BrokenPipeError):
        _log.debug("the client has gone: %r", failure.exc_value)
    else:
        sys.__unraisablehook__(failure)
