import click

from daemon_runtime.admin.freeze import unfreeze
from grantgate.commands.freeze import glob_argument, note_freezes
from grantgate.shell import emit, json_option, reason_option, say, writing_store


@click.command()
@glob_argument
@reason_option
@json_option
def app(glob: str, reason: str, as_json: bool) -> None:
    """Lift the freeze of that glob. Suspensions, ACL rows and other freezes stay as they were."""
    with writing_store() as store:
        lifted = unfreeze(store, glob, reason)
    emit([lifted])
    say(f"Lifted the freeze of {lifted.agents} ({lifted.reason}).")
    note_freezes(store.location)
