"""Which of the dispatcher's variables `claude`, and so its shell, may have."""

from collections.abc import Iterable, Mapping

from daemon_runtime.base import environment
from daemon_runtime.mcp.config import Server
from daemon_runtime.mcp.environment import is_shared, model_prefixes, server_secrets


def without_identity(environ: Mapping[str, str]) -> dict[str, str]:
    """Less all that an outer run, or the orchestrator's own identity, has left in it."""
    marks = (*environment.IDENTITY, environment.DISPATCHED, environment.TICKET)
    return {name: value for name, value in environ.items() if name not in marks}


def for_agent(environ: Mapping[str, str], servers: Iterable[Server]) -> dict[str, str]:
    """Less the store's credentials and what servers' entries use, under their own names or copied to others."""
    environ = environment.without_store_credentials(without_identity(environ))
    names, secrets = server_secrets(servers, environ)
    prefixes = model_prefixes(environ)
    # What `claude` or any shell needs stays, even if a server's entry names it too.
    needed = {name: value for name, value in environ.items() if is_shared(name) or name.startswith(prefixes)}
    return environment.without(environ, names, secrets) | needed
