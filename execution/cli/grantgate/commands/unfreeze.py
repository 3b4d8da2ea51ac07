from daemon_runtime.admin.freeze import unfreeze
from grantgate.commands.freeze import Glob, note_freezes
from grantgate.shell import JsonFlag, Reason, emit, new_app, say, writing_store

app = new_app()


@app.command()
def main(glob: Glob = "*", reason: Reason = "", as_json: JsonFlag = False) -> None:
    """Lift the freeze of that glob. Suspensions, ACL rows and other freezes stay as they were."""
    with writing_store() as store:
        lifted = unfreeze(store, glob, reason)
    emit([lifted])
    say(f"Lifted the freeze of {lifted.agents} ({lifted.reason}).")
    note_freezes(store.location)
