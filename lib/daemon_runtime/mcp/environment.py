"""What a server inherits from whoever starts it. Light, since the proxy needs it before its server starts."""

import re
from collections.abc import Iterable, Mapping

from daemon_runtime.base import environment
from daemon_runtime.mcp.model_providers import CLOUD_PREFIXES, chosen_providers

TYPE_CHECKING = False  # spares the import of `typing`
if TYPE_CHECKING:
    from daemon_runtime.mcp.config import Server

BASIC = ("HOME", "LOGNAME", "USER", "SHELL", "PATH", "TERM", "TMPDIR", "TZ", "LANG", "LC_ALL", "LC_CTYPE")
"""What any program needs."""
PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "all_proxy", "no_proxy")
CERTIFICATES = ("NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
# These stay even if an entry names them too.
_SHARED = frozenset([*BASIC, *PROXIES, *CERTIFICATES, "PWD"])

_CREDENTIAL = re.compile(
    r"(_KEY|_KEY_ID|TOKEN|SECRET|PASSWORD|PASSPHRASE|CREDENTIALS|CUSTOM_HEADERS)(_FILE|_BEDROCK)?$"
)
# With these a server could speak into the client's session, or pass for the run or for its own proxy.
_CHANNELS = ("CLAUDE_CODE_MESSAGING_SOCKET", "CLAUDE_CODE_MESSAGING_TOKEN", environment.TICKET, environment.RUN_TOKEN)


def server_environment(
    own: Mapping[str, str], environ: Mapping[str, str], config: "Iterable[Server] | None", *, minimal: bool = False
) -> dict[str, str]:
    """The entry's `own` variables, over what is left of `environ` without anyone else's secrets.

    `config` is all of the config's servers, unexpanded. It is None for a proxy that a client started by itself,
    which cannot tell what its entry set, and so leaves the model's credentials. `minimal` inherits only `BASIC`.
    """
    if minimal:
        return {name: environ[name] for name in BASIC if name in environ} | dict(own)
    names, secrets = server_secrets(config or (), environ)
    if config is not None:
        credentials = model_credentials(environ)
        names, secrets = names | credentials.keys(), secrets | set(credentials.values())
    inherited = environment.without(environment.without_store_credentials(environ), {*names, *_CHANNELS}, secrets)
    return {name: environ[name] for name in _SHARED & environ.keys()} | inherited | dict(own)


def server_secrets(config: "Iterable[Server]", environ: Mapping[str, str]) -> tuple[set[str], set[str]]:
    """The variables that the entries name, and the values that they are given."""
    names: set[str] = set()
    values: set[str] = set()
    for server in config:
        names |= server.variables() - _SHARED
        given = [*getattr(server, "env", {}).values(), *getattr(server, "headers", {}).values()]
        # Of `Bearer TOKEN`, the token alone opens the door too.
        values.update(given, (re.sub(r"(?i)^(bearer|basic|token) +", "", value) for value in given))
    values.update(environ[name] for name in names if name in environ)
    return names, values


def is_shared(name: str) -> bool:
    return name in _SHARED or name.startswith(("LC_", "XDG_"))


def model_prefixes(environ: Mapping[str, str]) -> tuple[str, ...]:
    """How the variables start that configure `claude` and the provider that it is set to use."""
    return ("ANTHROPIC_", "CLAUDE_", *(start for it in chosen_providers(environ) for start in CLOUD_PREFIXES[it.cloud]))


def model_credentials(environ: Mapping[str, str]) -> dict[str, str]:
    prefixes = (*model_prefixes(environ), "AWS_BEARER_TOKEN_BEDROCK")
    return {name: value for name, value in environ.items() if name.startswith(prefixes) and _CREDENTIAL.search(name)}
