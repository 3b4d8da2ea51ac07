"""What `claude` needs of the host's files inside a sandbox. The user's own configuration folder stays outside."""

import os
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import TYPE_CHECKING

from daemon_runtime.dispatch.egress.model import CONFIG_FOLDER, config_folder
from daemon_runtime.dispatch.sandbox.sandbox import Additions
from daemon_runtime.dispatch.variables import client_settings

if TYPE_CHECKING:
    from daemon_runtime.dispatch.gated_run import GatedRun

_FILE_FLAGS = ("--system-prompt-file", "--append-system-prompt-file")
_MANAGED_SETTINGS = "/etc/claude-code"


def add_claude_files(
    run: "GatedRun", additions: Additions, command: Sequence[str], environ: Mapping[str, str]
) -> dict[str, str]:
    """Returns the variables that go with them."""
    workspace = run.workspace
    config = config_folder(environ, workspace.home)
    if config != config_folder(run.environ, workspace.home):
        # An SDK has made this one, to resume a session from its own store.
        additions.kept[config] = config
    else:
        # Transcripts outlive the run, so that it can be resumed, and only this agent in this folder sees them.
        key = sha256(os.fsencode(f"{run.backend.claim.subject}\0{workspace.folder}")).hexdigest()[:32]
        additions.kept[f"{config}/projects"] = os.path.realpath(run.home.folder("transcripts", key))
        additions.empty.add(config)
    named = filter(os.path.isabs, (environ[name] for name in client_settings(environ)))
    flagged = (word.partition("=")[2] for word in command if word.partition("=")[0] in _FILE_FLAGS)
    additions.shown.update(filter(os.path.isfile, [*named, *(os.path.join(workspace.folder, it) for it in flagged)]))
    additions.shown.add(_MANAGED_SETTINGS)
    return {CONFIG_FOLDER: config}
