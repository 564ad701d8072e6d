// The server that the conformance suite expects, on the official TypeScript SDK.
// It serves both eras: over HTTP on a free loopback port or, with --stdio, over stdio.

import { randomUUID } from "node:crypto";
import { createServer } from "node:http";
import process from "node:process";
import { json } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";

import { NodeStreamableHTTPServerTransport, toNodeHandler } from "@modelcontextprotocol/node";
import { McpServer, ResourceTemplate, createMcpHandler, fromJsonSchema } from "@modelcontextprotocol/server";
import { serveStdio } from "@modelcontextprotocol/server/stdio";

const BLOB = "Z3VhcmQ=";
const text = (words) => ({ type: "text", text: words });
const image = { type: "image", mimeType: "image/png", data: BLOB };
const embedded = (uri) => ({ type: "resource", resource: { uri, mimeType: "text/plain", text: "inside" } });
const result = (...content) => ({ content });
const prompt = (...parts) => ({ messages: parts.map((content) => ({ role: "user", content })) });
const object = (properties) => ({ type: "object", properties });
const string = { type: "string" };

const form = (properties = { name: string }) => ({
  method: "elicitation/create",
  params: { message: "Fill this in.", requestedSchema: object(properties) },
});
const sample = {
  method: "sampling/createMessage",
  params: { messages: [{ role: "user", content: text("Say something.") }], maxTokens: 100 },
};
const roots = { method: "roots/list", params: {} };
const choices = (key) => ({ [key]: ["a", "b"].map((value) => ({ const: value, title: value })) });

/** A handler that sends one request to a legacy client. */
const asking = (request) => async (_, { mcpReq }) => result(text(JSON.stringify(await mcpReq.send(request))));

/** A handler that needs each set of inputs in turn. Its state is the number of the round. */
const needing = (rounds, answer = result(text("state-ok"))) => (_, { mcpReq }) => {
  const current = Number(mcpReq.requestState() ?? 0);
  const answered = Object.keys(rounds[current]).every((key) => mcpReq.inputResponses?.[key]);
  const next = answered ? current + 1 : current;
  return next === rounds.length
    ? answer
    : { resultType: "input_required", inputRequests: rounds[next], requestState: String(next) };
};

const notifying = (method, params) => async (_, { mcpReq }) => {
  for (const step of [0, 50, 100]) {
    await mcpReq.notify({ method, params: params(step, mcpReq) });
    await sleep(20);
  }
  return result(text("done"));
};

const tools = (changed, transport) => ({
  test_simple_text: () => result(text("plain")),
  test_image_content: () => result(image),
  test_audio_content: () => result({ type: "audio", mimeType: "audio/wav", data: BLOB }),
  test_embedded_resource: () => result(embedded("test://embedded")),
  test_multiple_content_types: () => result(text("three"), image, embedded("test://mixed")),
  test_error_handling: () => ({ ...result(text("failed")), isError: true }),
  test_tool_with_logging: notifying("notifications/message", (data) => ({ level: "info", data })),
  test_tool_with_progress: notifying("notifications/progress", (progress, { _meta }) => ({
    progressToken: _meta.progressToken,
    progress,
    total: 100,
  })),
  test_logging_tool: async (_, { mcpReq }) => {
    await mcpReq.log("info", "only if asked for");
    return result(text("logged"));
  },
  test_reconnection: async (_, { mcpReq }) => {
    transport?.closeSSEStream(mcpReq.id);
    await sleep(100);
    return result(text("resumed"));
  },
  test_sampling: asking(sample),
  test_elicitation: asking(form()),
  test_elicitation_sep1034_defaults: asking(
    form({
      name: { ...string, default: "John Doe" },
      age: { type: "integer", default: 30 },
      score: { type: "number", default: 95.5 },
      status: { ...string, enum: ["active", "inactive", "pending"], default: "active" },
      verified: { type: "boolean", default: true },
    }),
  ),
  test_elicitation_sep1330_enums: asking(
    form({
      untitledSingle: { ...string, enum: ["a", "b"] },
      titledSingle: { ...string, ...choices("oneOf") },
      legacyEnum: { ...string, enum: ["a", "b"], enumNames: ["A", "B"] },
      untitledMulti: { type: "array", items: { ...string, enum: ["a", "b"] } },
      titledMulti: { type: "array", items: choices("anyOf") },
    }),
  ),
  test_streaming_elicitation: () => result(text("no request on this stream")),
  test_missing_capability: needing([{ reply: sample }]),
  test_input_required_result_elicitation: needing([{ user_name: form() }]),
  test_input_required_result_sampling: needing([{ capital_question: sample }]),
  test_input_required_result_list_roots: needing([{ client_roots: roots }]),
  test_input_required_result_request_state: needing([{ confirm: form({ ok: { type: "boolean" } }) }]),
  test_input_required_result_multiple_inputs: needing([{ user_name: form(), greeting: sample, client_roots: roots }]),
  test_input_required_result_multi_round: needing([{ step1: form() }, { step2: form({ color: string }) }]),
  test_input_required_result_tampered_state: needing([{ confirm: form({ ok: { type: "boolean" } }) }]),
  test_input_required_result_capabilities: needing([{ greeting: sample }]),
  test_trigger_tool_change: () => changed("tools"),
  test_trigger_prompt_change: () => changed("prompts"),
});

const prompts = {
  test_simple_prompt: () => prompt(text("plain")),
  test_prompt_with_arguments: ({ arg1, arg2 }) => prompt(text(`${arg1} ${arg2}`)),
  test_prompt_with_embedded_resource: ({ resourceUri }) => prompt(embedded(resourceUri), text("above")),
  test_prompt_with_image: () => prompt(image, text("above")),
  test_input_required_result_prompt: needing([{ user_context: form({ context: string }) }], prompt(text("done"))),
};

function verify(state) {
  if (!/^\d$/.test(state)) throw new Error("not a state of this server");
  return state;
}

function build({ notifier, transport } = {}) {
  const changing = { listChanged: true };
  const capabilities = { tools: changing, prompts: changing, resources: { subscribe: true }, logging: {}, completions: {} };
  const mcp = new McpServer({ name: "fixture", version: "1" }, { capabilities, requestState: { verify } });
  const changed = async (list) => {
    if (notifier) notifier[`${list}Changed`]();
    else await mcp.server.notification({ method: `notifications/${list}/list_changed` });
    return result(text("changed"));
  };
  const anything = fromJsonSchema(object({}));
  for (const [name, handler] of Object.entries(tools(changed, transport))) {
    mcp.registerTool(name, { description: name, inputSchema: anything }, handler);
  }
  const marked = fromJsonSchema(object({ core: { ...string, "x-mcp-header": "Core" } }));
  mcp.registerTool("test_marked", { description: "marked", inputSchema: marked }, () => result(text("marked")));
  for (const [name, handler] of Object.entries(prompts)) {
    mcp.registerPrompt(name, { description: name, argsSchema: anything }, handler);
  }
  const resource = (name, address, mimeType, body) =>
    mcp.registerResource(name, address, { description: name, mimeType }, (uri) => ({
      contents: [{ uri: uri.href, mimeType, ...body(uri) }],
    }));
  resource("text", "test://static-text", "text/plain", () => ({ text: "plain" }));
  resource("binary", "test://static-binary", "image/png", () => ({ blob: BLOB }));
  const template = new ResourceTemplate("test://template/{id}/data", { list: undefined });
  resource("template", template, "text/plain", (uri) => ({ text: uri.href }));
  mcp.server.setRequestHandler("resources/subscribe", () => ({}));
  mcp.server.setRequestHandler("resources/unsubscribe", () => ({}));
  mcp.server.setRequestHandler("completion/complete", () => ({ completion: { values: [] } }));
  return mcp;
}

function eventStore() {
  const events = [];
  return {
    storeEvent: async (stream, message) => String(events.push({ stream, message }) - 1),
    async replayEventsAfter(last, { send }) {
      const { stream } = events[last];
      for (const [id, event] of events.entries()) {
        if (id > last && event.stream === stream && event.message.jsonrpc) await send(String(id), event.message);
      }
      return stream;
    },
  };
}

function serveHttp() {
  const stateless = createMcpHandler(() => build({ notifier: stateless.notify }));
  const sessions = new Map();
  const isLocal = (host) => /^(127\.0\.0\.1|localhost):\d+$/.test(host);
  const server = createServer(async (request, response) => {
    if (!isLocal(request.headers.host)) return response.writeHead(403).end();
    const body = request.method === "POST" ? await json(request).catch(() => null) : undefined;
    const id = request.headers["mcp-session-id"];
    if (body?.method === "initialize" && !body.params?._meta) {
      const transport = new NodeStreamableHTTPServerTransport({
        sessionIdGenerator: randomUUID,
        onsessioninitialized: (own) => sessions.set(own, transport),
        onsessionclosed: (own) => sessions.delete(own),
        eventStore: eventStore(),
        retryInterval: 100,
      });
      await build({ transport }).connect(transport);
      return transport.handleRequest(request, response, body);
    }
    if (!id) return toNodeHandler(stateless)(request, response, body);
    return sessions.has(id) ? sessions.get(id).handleRequest(request, response, body) : response.writeHead(404).end();
  });
  server.listen(0, "127.0.0.1", () => process.stderr.write(`listening on http://127.0.0.1:${server.address().port}/mcp\n`));
}

if (process.argv.includes("--stdio")) serveStdio(() => build());
else serveHttp();
