"""Which of the dispatcher's variables `claude`, and so its shell, may have."""

import re
from collections.abc import Container, Iterable, Mapping

from daemon_runtime.base import environment
from daemon_runtime.dispatch.egress.model import KEY_VARIABLES
from daemon_runtime.mcp.config import Server
from daemon_runtime.mcp.environment import (
    BASIC,
    CERTIFICATES,
    PROXIES,
    is_shared,
    model_credentials,
    model_prefixes,
    server_secrets,
)

# What a shell or a login sets for itself.
_OF_THE_SESSION = re.compile(
    "(_|SHLVL|OLDPWD|HOSTNAME|MAIL|DISPLAY|PS1|LS_COLORS)$|XDG_|DBUS_|SSH_C|SSH_TTY|TERM_|LESS"
)
_TERMINAL = ("COLORTERM", "NO_COLOR", "LANGUAGE")
# The client's settings.
_CLIENT_PREFIXES = (
    "ANTHROPIC_", "CLAUDE_", "DISABLE_", "ENABLE_", "MCP_TIMEOUT", "MCP_TOOL_", "BASH_DEFAULT_", "BASH_MAX_",
    "API_TIMEOUT_",
)  # fmt: skip
# These say how to reach the model, which the network proxy does in the client's place.
_OF_THE_PROXY = ("CLAUDE_CODE_CLIENT_CERT", "ANTHROPIC_FOUNDRY_RESOURCE", "ANTHROPIC_SMALL_FAST_MODEL_AWS_REGION")
_CLIENT_NAMES = ("MAX_THINKING_TOKENS", "MAX_MCP_OUTPUT_TOKENS", "USE_BUILTIN_RIPGREP", "TRACEPARENT", "TRACESTATE")


def without_identity(environ: Mapping[str, str]) -> dict[str, str]:
    """Less all that an outer run, or the orchestrator's own identity, has left in it."""
    marks = (
        *environment.IDENTITY,
        environment.DISPATCHED,
        environment.TICKET,
        environment.SANDBOX,
        environment.MCP_CONFIG,
    )
    return {name: value for name, value in environ.items() if name not in marks}


def for_agent(environ: Mapping[str, str], servers: Iterable[Server]) -> dict[str, str]:
    """Less the store's credentials and what servers' entries use, under their own names or copied to others."""
    environ = environment.without_store_credentials(without_identity(environ))
    names, secrets = server_secrets(servers, environ)
    prefixes = model_prefixes(environ)
    # What `claude` or any shell needs stays, even if a server's entry names it too.
    needed = {name: value for name, value in environ.items() if is_shared(name) or name.startswith(prefixes)}
    return environment.without(environ, names, secrets) | needed


def for_sandbox(environ: Mapping[str, str], granted: Iterable[str]) -> dict[str, str]:
    """What any program needs, and the names that are granted."""
    names = {*BASIC, *CERTIFICATES, *_TERMINAL, *granted}
    return {name: value for name, value in environ.items() if name in names or name.startswith("LC_")}


def client_settings(environ: Mapping[str, str]) -> list[str]:
    """The names of the variables that configure `claude` in a sandbox."""
    outside = {*model_credentials(environ), *_OF_THE_PROXY}
    return [
        name for name in environ if (name in _CLIENT_NAMES or name.startswith(_CLIENT_PREFIXES)) and name not in outside
    ]


def withheld(environ: Mapping[str, str], given: Container[str]) -> list[str]:
    """The names that an agent might miss. The model's credentials and a company's proxy have ours in their place."""
    replaced = {*KEY_VARIABLES, *PROXIES, *_OF_THE_PROXY, *model_credentials(environ)}
    names = (name for name in environ if name not in given and name not in replaced)
    return sorted(name for name in names if name not in environment.SETTINGS and not _OF_THE_SESSION.match(name))
