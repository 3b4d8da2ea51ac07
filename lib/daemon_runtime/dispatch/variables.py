"""Which of the dispatcher's variables `claude`, and so its shell, may have."""

from collections.abc import Iterable, Mapping

from daemon_runtime.base import environment
from daemon_runtime.mcp.config import Server, StdioServer

# What `claude` or any shell needs stays, even if a server's entry names it too.
_NEEDED = frozenset([
    "PATH", "HOME", "USER", "LOGNAME", "SHELL", "PWD", "TMPDIR", "TERM", "LANG", "TZ", "NODE_EXTRA_CA_CERTS",
    "SSL_CERT_FILE", "SSL_CERT_DIR", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy",
])  # fmt: skip
_NEEDED_PREFIXES = ("ANTHROPIC_", "CLAUDE_", "LC_", "XDG_")
_PROVIDER_PREFIXES = {
    "CLAUDE_CODE_USE_BEDROCK": ("AWS_",),
    "CLAUDE_CODE_USE_VERTEX": ("GOOGLE_", "GCLOUD_", "CLOUD_ML_", "VERTEX_"),
    "CLAUDE_CODE_USE_FOUNDRY": ("AZURE_",),
}
# A shorter value may equal an unrelated setting by chance.
_SHORTEST_SECRET = 12


def without_identity(environ: Mapping[str, str]) -> dict[str, str]:
    """Less all that an outer run, or the orchestrator's own identity, has left in it."""
    marks = (*environment.IDENTITY, environment.DISPATCHED, environment.TICKET)
    return {name: value for name, value in environ.items() if name not in marks}


def for_agent(environ: Mapping[str, str], servers: Iterable[Server]) -> dict[str, str]:
    """Less the store's credentials and what servers' entries use, under their own names or copied to others."""
    named: set[str] = set()
    values: set[str] = set()
    for server in servers:
        named |= server.variables()
        values.update((server.env if isinstance(server, StdioServer) else server.headers).values())
    values.update(environ[name] for name in named if name in environ and name not in _NEEDED)
    secrets = {value for value in values if len(value) >= _SHORTEST_SECRET}
    providers = (prefix for switch, group in _PROVIDER_PREFIXES.items() if environ.get(switch) for prefix in group)
    prefixes = (*_NEEDED_PREFIXES, *providers)
    return {
        name: value
        for name, value in environment.without_store_credentials(without_identity(environ)).items()
        if name in _NEEDED or name.startswith(prefixes) or not (name in named or value in secrets)
    }
