"""A stdio server on the official Python SDK that answers each call with what it understood."""

import json

import anyio
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server


async def call_tool(_context, params):
    understood = {"name": params.name, "pid": (params.arguments or {}).get("pid")}
    return types.CallToolResult(content=[types.TextContent(text=json.dumps(understood))])


async def main():
    server = Server("witness", on_call_tool=call_tool)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


anyio.run(main)
