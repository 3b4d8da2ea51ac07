"""What `claude` needs of the host's files inside a sandbox. The user's own configuration folder stays outside."""

import os
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import TYPE_CHECKING

from daemon_runtime.dispatch.sandbox.sandbox import Additions
from daemon_runtime.mcp.environment import model_credentials, model_prefixes

if TYPE_CHECKING:
    from daemon_runtime.dispatch.gated_run import GatedRun

_CONFIG = "CLAUDE_CONFIG_DIR"
_FILE_FLAGS = ("--system-prompt-file", "--append-system-prompt-file")
_TOKENS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN")
# Where each provider's tools keep a login, by the start of its variables.
_LOGINS = {"AWS_": ".aws", "GOOGLE_": ".config/gcloud/application_default_credentials.json", "AZURE_": ".azure"}
_MANAGED_SETTINGS = "/etc/claude-code"


def config_folder(environ: Mapping[str, str], home: str) -> str:
    return os.path.realpath(environ.get(_CONFIG) or os.path.join(home, ".claude"))


def add_claude_files(
    run: "GatedRun", additions: Additions, command: Sequence[str], environ: Mapping[str, str]
) -> dict[str, str]:
    """Returns the variables that go with them."""
    workspace, prefixes = run.workspace, model_prefixes(environ)
    config = config_folder(environ, workspace.home)
    if config != config_folder(run.environ, workspace.home):
        # An SDK has made this one, to resume a session from its own store.
        additions.kept[config] = config
    else:
        # Transcripts outlive the run, so that it can be resumed, and only this agent in this folder sees them.
        key = sha256(os.fsencode(f"{run.backend.claim.subject}\0{workspace.folder}")).hexdigest()[:32]
        additions.kept[f"{config}/projects"] = os.path.realpath(run.home.folder("transcripts", key))
        additions.empty.add(config)
    logins = [os.path.join(workspace.home, path) for prefix, path in _LOGINS.items() if prefix in prefixes]
    if not logins and not any(map(environ.get, _TOKENS)) and os.path.isfile(login := f"{config}/.credentials.json"):
        # Writable, since a token that is renewed inside replaces the old one for good.
        additions.kept[login] = os.path.realpath(login)
    if not any(value for name, value in model_credentials(environ).items() if name not in _TOKENS):
        additions.shown.update(logins)
    named = (value for name, value in environ.items() if name.startswith(prefixes) and os.path.isabs(value))
    flagged = (word.partition("=")[2] for word in command if word.partition("=")[0] in _FILE_FLAGS)
    additions.shown.update(filter(os.path.isfile, [*named, *(os.path.join(workspace.folder, it) for it in flagged)]))
    additions.shown.add(_MANAGED_SETTINGS)
    return {_CONFIG: config}
