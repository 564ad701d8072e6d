// A stdio server on the official TypeScript SDK that answers each call with what it understood.
// Its argument is the SDK's major version.

import process from "node:process";

import { Server as FirstServer } from "@modelcontextprotocol/sdk/server/index.js";
import { StdioServerTransport as FirstStdio } from "@modelcontextprotocol/sdk/server/stdio.js";
import { CallToolRequestSchema } from "@modelcontextprotocol/sdk/types.js";
import { Server } from "@modelcontextprotocol/server";
import { StdioServerTransport } from "@modelcontextprotocol/server/stdio";

const [Witness, Stdio, call] =
  process.argv[2] === "1" ? [FirstServer, FirstStdio, CallToolRequestSchema] : [Server, StdioServerTransport, "tools/call"];

const server = new Witness({ name: "witness", version: "1" }, { capabilities: { tools: {} } });
server.setRequestHandler(call, ({ params }) => {
  // Merged as servers often merge their defaults, which lets `__proto__` supply a member.
  const { pid = null } = Object.assign({}, params.arguments);
  return { content: [{ type: "text", text: JSON.stringify({ name: params.name, pid }) }] };
});
await server.connect(new Stdio());
