// Forwards requests unchanged but for $TOKEN, which the conformance suite has no option to send.
// Usage: add_token.mjs URL     It prints the URL to use in its place.
import { createServer, request } from "node:http";

const target = new URL(process.argv[2]);
const http = createServer((incoming, outgoing) => {
  const headers = { ...incoming.headers, authorization: `Bearer ${process.env.TOKEN}` };
  const forwarded = request(target, { method: incoming.method, headers, agent: false }, (response) => {
    outgoing.writeHead(response.statusCode, response.headers).flushHeaders();
    response.on("error", () => outgoing.destroy()).pipe(outgoing);
  });
  forwarded.on("error", () => outgoing.destroy());
  outgoing.on("close", () => forwarded.destroy());
  incoming.pipe(forwarded);
});
http.listen(0, "127.0.0.1", () => console.log(`http://127.0.0.1:${http.address().port}/mcp`));
