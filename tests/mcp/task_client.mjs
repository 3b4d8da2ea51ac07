// The TypeScript SDK's client, calling tools as tasks: task_client.mjs CALLS_JSON COMMAND...
import { createRequire } from "node:module";

const require = createRequire(new URL("../peers/", import.meta.url));
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StdioClientTransport } = require("@modelcontextprotocol/sdk/client/stdio.js");

const [calls, command, ...args] = process.argv.slice(2);
const client = new Client({ name: "tasks", version: "1" }, { capabilities: { tasks: {} } });
await client.connect(new StdioClientTransport({ command, args, env: process.env }));
for (const call of JSON.parse(calls)) {
  let last;
  for await (last of client.experimental.tasks.callToolStream(call, undefined, { task: { ttl: 600000 } }));
  const { code, message, data } = last.error ?? {};
  console.log(JSON.stringify(last.result ?? { code, message, data }));
}
await client.close();
