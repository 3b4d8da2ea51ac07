// oidc-provider on loopback, as an MCP server's authorization server. Prints its issuer.
// Its argument is the public key of the client `signer`, as a JWK. GET /issued lists the grant of each token so far.
import { createServer } from "node:http";
import { createRequire } from "node:module";

const peers = createRequire(new URL("../peers/", import.meta.url));
const { default: Provider } = await import(peers.resolve("oidc-provider"));

const server = createServer();
await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
const issuer = `http://127.0.0.1:${server.address().port}`;
const headless = { grant_types: ["client_credentials"], redirect_uris: [], response_types: [] };
const issued = [];
let seconds = 3600;

console.info = console.warn; // Its notices would come before the issuer.
const provider = new Provider(issuer, {
  clients: [
    { client_id: "probe", client_secret: "probe", ...headless },
    { client_id: "robot", client_secret: "the-robots-own-secret", ...headless },
    {
      client_id: "signer",
      token_endpoint_auth_method: "private_key_jwt",
      jwks: { keys: [JSON.parse(process.argv[2])] },
      ...headless,
    },
    {
      client_id: "desk",
      application_type: "native",
      token_endpoint_auth_method: "none",
      grant_types: ["authorization_code", "refresh_token"],
      redirect_uris: ["http://127.0.0.1/callback"],
    },
  ],
  scopes: ["offline_access", "bank", "admin"],
  // A refresh token that is used twice ends the whole sign-in.
  rotateRefreshToken: true,
  issueRefreshToken: (ctx, client) => client.grantTypeAllowed("refresh_token"),
  ttl: { AccessToken: () => seconds, ClientCredentials: () => seconds },
  features: {
    clientCredentials: { enabled: true },
    introspection: { enabled: true, allowedPolicy: () => true },
    registration: { enabled: true },
    revocation: { enabled: true },
    resourceIndicators: {
      enabled: true,
      getResourceServerInfo: (ctx, audience) => ({ scope: "bank admin", audience, accessTokenFormat: "opaque" }),
    },
  },
});
provider.on("grant.success", (ctx) => issued.push(ctx.oidc.params.grant_type));

async function control(url) {
  const value = url.searchParams.get("value");
  if (url.pathname === "/lifetime") seconds = Number(value);
  const token = value && ((await provider.AccessToken.find(value)) ?? (await provider.ClientCredentials.find(value)));
  if (url.pathname === "/revoke-token") await token.destroy();
  if (url.pathname === "/revoke-sign-in") {
    await provider.AccessToken.revokeByGrantId(token.grantId);
    await provider.RefreshToken.revokeByGrantId(token.grantId);
  }
  return JSON.stringify(issued);
}

const handle = provider.callback();
server.on("request", async (request, response) => {
  const url = new URL(request.url, issuer);
  const isOurs = ["/issued", "/lifetime", "/revoke-token", "/revoke-sign-in"].includes(url.pathname);
  isOurs ? response.end(await control(url)) : handle(request, response);
});
console.log(issuer);
