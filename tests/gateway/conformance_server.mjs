// A server on the official TypeScript SDK with the tools, resources and prompts that the conformance suite asks for.
// Usage: conformance_server.mjs stdio | tcp | http     The last two listen on loopback, and print where.
// With `tcp`, each connection is served as `stdio` would be, which saves starting Node for each session.
import { randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { createServer as createTcpServer } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";

const require = createRequire(new URL("../peers/", import.meta.url));
const sdk = (path) => require(`@modelcontextprotocol/sdk/${path}.js`);
const types = sdk("types");

const BYTES = Buffer.from("any bytes will do").toString("base64");
const text = (words) => ({ type: "text", text: words });
const image = { type: "image", data: BYTES, mimeType: "image/png" };
const embedded = (uri) => ({ type: "resource", resource: { uri, mimeType: "text/plain", text: "embedded" } });
const titled = (...values) => values.map((value) => ({ const: value, title: value.toUpperCase() }));

async function thrice(call, method, params) {
  for (const step of [0, 50, 100]) {
    await call.sendNotification({ method, params: params(step) });
    await sleep(20);
  }
  return [text("done")];
}

async function elicit(call, properties) {
  const params = { message: "Fill this in.", requestedSchema: { type: "object", properties } };
  return [text(JSON.stringify(await call.sendRequest({ method: "elicitation/create", params }, types.ElicitResultSchema)))];
}

const TOOLS = {
  test_simple_text: () => [text("plain")],
  test_image_content: () => [image],
  test_audio_content: () => [{ type: "audio", data: BYTES, mimeType: "audio/wav" }],
  test_embedded_resource: () => [embedded("test://embedded-resource")],
  test_multiple_content_types: () => [text("mixed"), image, embedded("test://mixed-content-resource")],
  test_error_handling: () => [text("this one always fails")],
  json_schema_2020_12_tool: () => [text("fine")],
  test_tool_with_logging: (call) => thrice(call, "notifications/message", (data) => ({ level: "info", data })),
  test_tool_with_progress: (call) =>
    thrice(call, "notifications/progress", (progress) => ({ progressToken: call._meta.progressToken, progress, total: 100 })),
  async test_sampling(call, { prompt }) {
    const params = { messages: [{ role: "user", content: text(prompt) }], maxTokens: 100 };
    return [(await call.sendRequest({ method: "sampling/createMessage", params }, types.CreateMessageResultSchema)).content];
  },
  async test_reconnection(call) {
    call.closeSSEStream?.();
    await sleep(100);
    return [text("sent after the stream was closed")];
  },
  test_elicitation: (call) => elicit(call, { username: { type: "string" }, email: { type: "string" } }),
  test_elicitation_sep1034_defaults: (call) =>
    elicit(call, {
      name: { type: "string", default: "John Doe" }, // The suite checks for these very values.
      age: { type: "integer", default: 30 },
      score: { type: "number", default: 95.5 },
      status: { type: "string", enum: ["active", "inactive", "pending"], default: "active" },
      verified: { type: "boolean", default: true },
    }),
  test_elicitation_sep1330_enums: (call) =>
    elicit(call, {
      untitledSingle: { type: "string", enum: ["option1", "option2"] },
      titledSingle: { type: "string", oneOf: titled("value1", "value2") },
      legacyEnum: { type: "string", enum: ["opt1", "opt2"], enumNames: ["One", "Two"] },
      untitledMulti: { type: "array", items: { type: "string", enum: ["option1", "option2"] } },
      titledMulti: { type: "array", items: { anyOf: titled("value1", "value2") } },
    }),
};
const SCHEMA = {
  $schema: "https://json-schema.org/draft/2020-12/schema",
  type: "object",
  $defs: { address: { type: "object" } },
  properties: { prompt: { type: "string" }, message: { type: "string" }, address: { $ref: "#/$defs/address" } },
  additionalProperties: false,
};
const PROMPTS = {
  test_simple_prompt: () => text("plain"),
  test_prompt_with_arguments: ({ arg1, arg2 }) => text(`${arg1} and ${arg2}`),
  test_prompt_with_embedded_resource: ({ resourceUri }) => embedded(resourceUri),
  test_prompt_with_image: () => image,
};
const listed = (table, more) => Object.keys(table).map((name) => ({ name, description: name, ...more }));

const HANDLERS = {
  ListTools: () => ({ tools: listed(TOOLS, { inputSchema: SCHEMA }) }),
  CallTool: async ({ name, arguments: given }, call) => ({
    content: await TOOLS[name](call, given),
    isError: name === "test_error_handling",
  }),
  ListPrompts: () => ({ prompts: listed(PROMPTS) }),
  GetPrompt: ({ name, arguments: given }) => ({ messages: [{ role: "user", content: PROMPTS[name](given) }] }),
  ListResources: () => ({ resources: [{ uri: "test://static-text", name: "text", description: "Some text." }] }),
  ReadResource: ({ uri }) => ({
    contents: [uri.endsWith("binary") ? { uri, mimeType: "image/png", blob: BYTES } : { uri, mimeType: "text/plain", text: uri }],
  }),
  Subscribe: () => ({}),
  Unsubscribe: () => ({}),
  Complete: () => ({ completion: { values: [] } }),
};

async function serve(transport) {
  const capabilities = { tools: {}, prompts: {}, resources: { subscribe: true }, logging: {}, completions: {} };
  const server = new (sdk("server/index").Server)({ name: "conformance", version: "1" }, { capabilities });
  for (const [name, handle] of Object.entries(HANDLERS)) {
    server.setRequestHandler(types[`${name}RequestSchema`], (request, call) => handle(request.params, call));
  }
  await server.connect(transport);
  return transport;
}

function eventStore() {
  const events = [];
  return {
    storeEvent: async (stream, message) => String(events.push({ stream, message })),
    async replayEventsAfter(last, { send }) {
      const { stream } = events[last - 1];
      for (const [index, event] of events.entries()) {
        if (index >= last && event.stream === stream) await send(String(index + 1), event.message);
      }
      return stream;
    },
  };
}

if (process.argv[2] === "stdio") {
  await serve(new (sdk("server/stdio").StdioServerTransport)());
} else if (process.argv[2] === "tcp") {
  const tcp = createTcpServer({ noDelay: true }, (link) => {
    link.on("error", () => link.destroy());
    serve(new (sdk("server/stdio").StdioServerTransport)(link, link));
  });
  tcp.listen(0, "127.0.0.1", () => console.log(`127.0.0.1:${tcp.address().port}`));
} else {
  const sessions = new Map();
  const http = createServer(async (request, response) => {
    if (!request.headers.host.startsWith("127.0.0.1:")) return response.writeHead(403).end();
    const transport =
      sessions.get(request.headers["mcp-session-id"]) ??
      (await serve(
        new (sdk("server/streamableHttp").StreamableHTTPServerTransport)({
          sessionIdGenerator: randomUUID,
          onsessioninitialized: (id) => sessions.set(id, transport),
          eventStore: eventStore(),
          retryInterval: 200,
        }),
      ));
    await transport.handleRequest(request, response);
  });
  http.listen(0, "127.0.0.1", () => console.log(`http://127.0.0.1:${http.address().port}/mcp`));
}
