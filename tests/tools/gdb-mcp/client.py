"""Runs GDB commands through the official client, which checks the form of each result.

Arguments: the program to debug, the commands as JSON, and then the server's command line.
"""

import json
import sys

import anyio
from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client


async def main(program, commands, server, *arguments):
    launch = StdioServerParameters(command=server, args=list(arguments))
    async with stdio_client(launch) as streams, ClientSession(*streams) as session:
        await session.initialize()
        started = await session.call_tool("start_binary", {"binary_path": program})
        target = {"session_id": json.loads(started.content[0].text)["session_id"]}
        for command in json.loads(commands):
            result = await session.call_tool("gdb_command", {**target, "command": command})
            print(result.model_dump_json(exclude_none=True))


anyio.run(main, *sys.argv[1:])
