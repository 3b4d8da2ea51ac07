"""What an entry says of a remote server, beside its URL and its headers."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.spelling import loose, suggestion

CLIENT_CREDENTIALS = "client_credentials"
# How a server of the older SSE transport turns down a posted `initialize`.
NOT_STREAMABLE = (400, 404, 405)


class OAuthClient(Struct, frozen=True, rename="camel", omit_defaults=True):
    """All may be empty: the server then says where to sign in, and the client is registered there."""

    grant_type: str = ""
    issuer: str = ""
    client_id: str = ""
    client_secret: str = ""
    private_key_file: str = ""
    scopes: str = ""
    resource: str = ""
    redirect_uri: str = ""
    auth_server_metadata_url: str = ""
    authorization_url: str = ""
    token_url: str = ""

    def __repr__(self) -> str:
        return f"OAuthClient({self.client_id!r})"

    @property
    def is_headless(self) -> bool:
        return self.grant_type == CLIENT_CREDENTIALS


class Access(Struct, frozen=True):
    sse: bool = False
    """The older transport. Without this it is still tried, if the server turns the newer one down."""
    headers_helper: str = ""
    oauth: OAuthClient = OAuthClient()
    name: str = ""
    config: str = ""
    """The file to name in the command that signs in."""

    def __repr__(self) -> str:
        return f"Access({self.name!r})"

    @property
    def login_command(self) -> str:
        return shlex.join(["grantgate", "login", self.name or "SERVER", "--mcp-config", self.config or "FILE"])


# Clients spell these in camel case, snake case and capitals.
_FIELDS = {loose(it): it for it in OAuthClient.__struct_fields__} | {"scope": "scopes", "callbackurl": "redirect_uri"}
_UNSUPPORTED = ("audiences", "tokenparamname", "xaa", "registrationurl")


def read_oauth(settings: Mapping[str, Any]) -> OAuthClient:
    """Raises InputError."""
    fields: dict[str, str] = {}
    for key, value in settings.items():
        field = _FIELDS.get(plain := loose(key))
        if value in (None, "", False, []) or plain == "enabled":
            continue
        if plain == "callbackport":
            if not (port := re.fullmatch(r"([1-9][0-9]{0,4})(\.0)?", str(value))) or int(port[1]) > 65535:
                raise InputError(f"`oauth.{key}` is not a port; write a number such as 8080")
            fields.setdefault("redirect_uri", f"http://localhost:{port[1]}/callback")
        elif field is None:
            hint = "" if plain in _UNSUPPORTED else suggestion(key, OAuthClient.__struct_encode_fields__)
            raise InputError(f"`oauth.{key}` is not supported{hint}; remove it, or use `headersHelper`")
        elif field == "scopes" and isinstance(value, list) and all(isinstance(it, str) for it in value):
            fields[field] = " ".join(value)
        elif isinstance(value, str) and value.isprintable():
            fields[field] = value.strip()
        else:
            raise InputError(f"`oauth.{key}` is not a line of text; write it as a string")
    client = OAuthClient(**fields)
    if client.grant_type not in ("", "authorization_code", CLIENT_CREDENTIALS):
        raise InputError(f"`oauth.grantType` is unknown; write `authorization_code` or `{CLIENT_CREDENTIALS}`")
    has_proof = client.client_secret or client.private_key_file
    if client.is_headless and not (client.client_id and has_proof and (client.issuer or client.token_url)):
        raise InputError(
            "client credentials are incomplete; give `oauth` an `issuer`, a `clientId` and a `clientSecret`"
        )
    if client.authorization_url and not client.token_url:
        raise InputError("`oauth.authorizationUrl` has no `tokenUrl` beside it; add that, or leave both to the server")
    if has_proof and not client.client_id:
        raise InputError("`oauth` has a secret or a key but no `clientId`; add it")
    return client
