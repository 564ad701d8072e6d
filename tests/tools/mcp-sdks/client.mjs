// Runs one session for each line of input, with an official TypeScript client, and prints what it saw.

import process from "node:process";
import { createInterface } from "node:readline";
import { URL } from "node:url";

import * as current from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";
import { Client as FirstClient } from "@modelcontextprotocol/sdk/client/index.js";
import { SSEClientTransport } from "@modelcontextprotocol/sdk/client/sse.js";
import { StdioClientTransport as FirstStdio } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport as FirstHttp } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const versions = {
  1: { Client: FirstClient, Stdio: FirstStdio, Http: FirstHttp },
  2: { Client: current.Client, Stdio: StdioClientTransport, Http: current.StreamableHTTPClientTransport },
};

for await (const line of createInterface({ input: process.stdin })) {
  const { version, modern, url, command } = JSON.parse(line);
  const { Client, Stdio, Http } = versions[version];
  const client = new Client({ name: "test", version: "1" }, { versionNegotiation: { mode: modern ? "auto" : "legacy" } });
  const Remote = url?.endsWith("/sse") ? SSEClientTransport : Http;
  await client.connect(url ? new Remote(new URL(url)) : new Stdio({ command: command[0], args: command.slice(1) }));
  const { tools } = await client.listTools();
  const allowed = await client.callTool({ name: "echo", arguments: {} });
  const denied = await client.callTool({ name: "denied", arguments: {} });
  await client.close();
  const seen = {
    tools: tools.map((tool) => tool.name),
    allowed: allowed.content[0].text,
    denied: denied.isError && denied.content[0].text,
  };
  process.stdout.write(`${JSON.stringify(seen)}\n`);
}
