"""Puts every server of a config behind a proxy, for any MCP client."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from daemon_runtime.base import environment
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.terminal import printable
from daemon_runtime.dispatch.admission import admit, identity_variables
from daemon_runtime.dispatch.run_servers import PROXY_COMMAND
from daemon_runtime.home import Home
from daemon_runtime.identity.claim import Claim, operator_name
from daemon_runtime.mcp.config import Config, ConfigSource
from daemon_runtime.mcp.config.syntax import KeyPath, parse
from daemon_runtime.mcp.config.wrapping import wrapped
from daemon_runtime.policy.subject import checked_subject

log = logging.getLogger(__name__)


def wrap_config(
    path: ConfigSource, subject: str, *, grant_id: str | None = None, environ: Mapping[str, str] = os.environ
) -> dict[str, Any]:
    """The config at `path`, gated for `subject`. `${VAR}` stays as written, and no value of one is copied in."""
    return dict(parse(wrap_text(path, subject, grant_id=grant_id, environ=environ), "the wrapped config").document)


def wrap_text(
    path: ConfigSource, subject: str, *, grant_id: str | None = None, environ: Mapping[str, str] = os.environ
) -> str:
    """The same in the file's own format, with all else in it as it was."""
    subject, config = checked_subject(subject), Config(path)
    policy = admit(subject, grant_id, [*config.servers, *config.ungated], environ)
    literals = identity_variables(Claim(subject=subject, operator=operator_name(environ), grant_id=policy.grant_id))
    literals[environment.HOME] = str(Home.from_environment(environ).path)
    if environ.get(environment.STORE, "").strip().lower() == environment.EMBEDDED:
        literals[environment.STORE] = environment.EMBEDDED
    for name in policy.servers:
        if name in config.ungated:
            raise config.ungated[name]
    edits: dict[KeyPath, Mapping[str, Any] | None] = {}
    # Those that are switched off too, so that switching one on opens no way around the gate.
    for listed, server, _ in config.entries:
        if isinstance(server, InputError):
            log.warning("grantgate: left out of the wrapped config: %s", printable(str(server)))
            edits[listed.path] = None
        elif server.client_options.get("sandbox", False) is not False:
            remedy = "use `grantgate run`, or leave the key out"
            raise InputError(
                f"server `{server.name}` asks for a `sandbox`, which a wrapped config cannot give; {remedy}"
            )
        else:
            edits[listed.path] = wrapped(server, listed.entry, PROXY_COMMAND, literals)
    return config.text.edited(edits)
