"""Each way of signing in to the model, with the real `claude` in the sandbox and every provider played on loopback."""

import json
import ssl
import sys
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs

import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from daemon_runtime.base.errors import InputError
from daemon_runtime.dispatch.egress import model_access
from tests.dispatch.support import write_certificate
from tests.support.scripted_api import Loopback, use

SECRET = "planted-secret-0123456789"
HOSTS = ["*.claude.com", "*.anthropic.com", "*.eu-west-1.amazonaws.com", "*.googleapis.com", "*.services.ai.azure.com"]
# No library or client may ask a cloud's metadata address.
NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "METADATA_SERVER_DETECTION": "none"}
NO_METADATA |= {"AZURE_TOKEN_CREDENTIALS": "AzureCliCredential"}


class _Providers(BaseHTTPRequestHandler):
    """A company's proxy that answers for every host itself. Its model says `Hello.`, without streaming."""

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        with suppress(OSError), self.server.api.tls.wrap_socket(self.connection, server_side=True) as secured:
            _Providers(secured, self.client_address, self.server)

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.api.seen.append((f"https://{self.headers['Host']}{self.path}", self.headers, body))
        if self.path.endswith("/token"):
            reply = {"access_token": f"{SECRET}-renewed", "refresh_token": "next", "expires_in": 3600}
            reply["scope"] = "user:inference"
        else:
            reply = {"type": "message", "id": "msg", "role": "assistant", "model": "m", "stop_reason": "end_turn"}
            reply |= {"content": [{"type": "text", "text": "Hello."}], "usage": {"input_tokens": 1, "output_tokens": 1}}
        self.send_response(404 if "stream" in self.path.lower() else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text := json.dumps(reply).encode())))
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


@pytest.fixture
def providers(bench):
    certificate = write_certificate(bench.host.folder / "tls.pem", HOSTS)
    with Loopback(_Providers) as providers:
        providers.seen, providers.tls = [], ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        providers.tls.load_cert_chain(certificate)
        bench.env |= dict.fromkeys(["NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE"], certificate) | NO_METADATA
        bench.env |= dict.fromkeys(["HTTPS_PROXY", "HTTP_PROXY"], providers.url) | {"NO_PROXY": "127.0.0.1"}
        del bench.env["ANTHROPIC_API_KEY"]
        bench.host.grant("builtin:Bash", files={"read": [bench.env["HOME"]]})
        yield providers


def greeted(bench, providers, **env):
    """The last request to the model, once a shell inside has found no secret."""
    del bench.env["ANTHROPIC_BASE_URL"]
    bench.env |= env
    result = bench.run(claude_args=["--model=claude-haiku-4-5"])
    assert (result.text, result.denied) == ("Hello.", [])
    assert SECRET not in bench.shell("env; grep -rsh planted $HOME .; true").stdout
    return providers.seen[-1]


def test_a_login_stays_outside_and_is_renewed_there(bench, providers):
    login = {"accessToken": SECRET, "refreshToken": f"{SECRET}-refresh", "scopes": ["user:inference"]}
    path = bench.write("../claude-home/.claude/.credentials.json", {"claudeAiOauth": login | {"expiresAt": 10**13}})

    def lapse():
        path.write_text(json.dumps({"claudeAiOauth": login | {"expiresAt": 1}}))
        errand = json.dumps({"tools": [{"type": "web_fetch_20250910"}]})
        look = f"env; cat $CLAUDE_CONFIG_DIR/.cred*; curl -s -d '{errand}' $ANTHROPIC_BASE_URL/v1/messages"
        return use("Bash", command=look)

    result = bench.run(lapse)

    assert result.ok and bench.api.keys == {f"Bearer {SECRET}", f"Bearer {SECRET}-renewed"}
    assert SECRET not in (told := bench.api.results()[0].text) and "web fetch tool" in told
    assert json.loads(path.read_text())["claudeAiOauth"]["refreshToken"] == "next"


def test_bedrock_requests_are_signed_outside(bench, providers):
    bench.write("../claude-home/.aws/credentials", f"[work]\naws_access_key_id = ID\naws_secret_access_key = {SECRET}")

    url, headers, body = greeted(
        bench, providers, CLAUDE_CODE_USE_BEDROCK="1", AWS_REGION="eu-west-1", AWS_PROFILE="work"
    )

    assert url.startswith("https://bedrock-runtime.eu-west-1.amazonaws.com/model/")
    assert providers.seen[0][0].startswith("https://bedrock.eu-west-1.amazonaws.com/inference-profiles")
    arrived = AWSRequest("POST", url, {name: headers[name] for name in ("Host", "X-Amz-Date")}, body)
    arrived.context["timestamp"] = headers["X-Amz-Date"]
    signer = SigV4Auth(Credentials("ID", SECRET), "bedrock", "eu-west-1")
    expected = signer.signature(signer.string_to_sign(arrived, signer.canonical_request(arrived)), arrived)
    assert headers["Authorization"].endswith(f"Signature={expected}")


def test_vertex_gets_a_token_for_a_key_file_in_the_working_folder(bench, providers):
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    account = {"type": "service_account", "client_email": "agent@example.org", "private_key_id": SECRET}
    account |= {"private_key": rsa.generate_private_key(65537, 2048).private_bytes(*form).decode()}
    key = bench.write("key.json", account | {"token_uri": "https://oauth2.googleapis.com/token", "project_id": "shop"})

    url, headers, _ = greeted(
        bench, providers, CLAUDE_CODE_USE_VERTEX="1", ANTHROPIC_VERTEX_PROJECT_ID="shop", CLOUD_ML_REGION="global",
        VERTEX_REGION_CLAUDE_HAIKU_4_5="europe-west1", GOOGLE_APPLICATION_CREDENTIALS=str(key),
    )  # fmt: skip

    assert url.startswith("https://europe-west1-aiplatform.googleapis.com/v1/projects/shop/locations/europe-west1/")
    assert headers["Authorization"] == f"Bearer {SECRET}-renewed" and b"assertion" in parse_qs(providers.seen[0][2])


def test_foundry_gets_a_token_from_the_azure_command_outside(bench, providers):
    token = json.dumps({"accessToken": SECRET, "expires_on": 10**10})
    bench.write("../bin/az", f"#!/bin/sh\necho '{token}'").chmod(0o700)
    bench.write("az", "#!/bin/sh\nexit 1").chmod(0o700)
    path = f"{bench.work}:{bench.host.folder}/bin:{bench.env['PATH']}"

    url, headers, _ = greeted(
        bench, providers, CLAUDE_CODE_USE_FOUNDRY="1", ANTHROPIC_FOUNDRY_RESOURCE="shop", PATH=path,
        ANTHROPIC_CUSTOM_HEADERS=f"X-Team: {SECRET}",
    )  # fmt: skip

    assert url.startswith("https://shop.services.ai.azure.com/anthropic/v1/messages")
    assert (headers["Authorization"], headers["X-Team"]) == (f"Bearer {SECRET}", SECRET)


@pytest.mark.parametrize(
    ("environ", "address", "headers"),
    [
        ({"CLAUDE_CODE_OAUTH_TOKEN": "k"}, "api.anthropic.com", {"authorization": "Bearer k"}),
        (
            {"CLAUDE_CODE_USE_MANTLE": "1", "AWS_DEFAULT_REGION": "eu-west-1", "AWS_BEARER_TOKEN_BEDROCK": "k"},
            "bedrock-mantle.eu-west-1.api.aws/anthropic", {"authorization": "Bearer k"},
        ),
        (
            {"CLAUDE_CODE_USE_ANTHROPIC_AWS": "1", "ANTHROPIC_AWS_API_KEY": "k"},
            "aws-external-anthropic.us-east-1.api.aws", {"x-api-key": "k"},
        ),
        (
            {"CLAUDE_CODE_USE_BEDROCK": "1", "CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1", "ANTHROPIC_AUTH_TOKEN": "k",
             "ANTHROPIC_BEDROCK_BASE_URL": "https://llm.test/a"},
            "llm.test/a", {"authorization": "Bearer k"},
        ),
    ],
)  # fmt: skip
def test_a_key_is_added_outside_whichever_provider_takes_it(environ, address, headers):
    (api,) = model_access(environ, "claude").apis
    assert {(it.to.host + it.prefix, *it.headers.items()) for it in api.routes.values()} == {
        (address, *headers.items())
    }
    assert "k" not in api.inside.values() and api.authorize is None


def test_what_a_provider_lacks_is_named_before_the_start(monkeypatch):
    with pytest.raises(InputError, match=r"^ANTHROPIC_VERTEX_PROJECT_ID is needed"):
        model_access({"CLAUDE_CODE_USE_VERTEX": "1"})
    monkeypatch.setitem(sys.modules, "botocore", None)
    with pytest.raises(InputError, match=r"grantgate\[aws\]"):
        model_access({"CLAUDE_CODE_USE_BEDROCK": "1"})
