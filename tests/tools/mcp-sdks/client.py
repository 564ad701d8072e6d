"""Runs one session for each line of input, with the official Python client."""

import json
import sys

import anyio
from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client


async def session(order):
    server = order.get("url")
    if server is None:
        program, *arguments = order["command"]
        server = StdioServerParameters(command=program, args=arguments)
    elif server.endswith("/sse"):
        server = sse_client(server)
    async with Client(server, mode="auto" if order["modern"] else "legacy") as client:
        listed = await client.list_tools()
        allowed = await client.call_tool("echo", {})
        denied = await client.call_tool("denied", {})
    return {
        "tools": [tool.name for tool in listed.tools],
        "allowed": allowed.content[0].text,
        "denied": denied.is_error and denied.content[0].text,
    }


for line in sys.stdin:
    print(json.dumps(anyio.run(session, json.loads(line))), flush=True)
