import os
import sys
from collections import Counter
from pathlib import Path

import click

from daemon_runtime.admin.home import damage
from daemon_runtime.admin.home.backup import back_up
from daemon_runtime.admin.home.restore import restore
from daemon_runtime.audit.shipper import ship
from daemon_runtime.home import Home
from daemon_runtime.store.location import FOLLOWS, followed, locate
from grantgate.progress_bar import showing_progress
from grantgate.shell import PATH, Commands, emit, hint, json_option, refuse_inside_agent, say, writing_store

app = Commands(help="Back up this home, restore it, or start afresh what it has lost.")

_FORGOTTEN = {
    "store.db": "there are no grants, so every agent is permissive",
    FOLLOWS: "the home follows the store that the variables name now, or else the embedded one",
    "budgets.db": "every agent has its whole budget again",
    "keys.db": "no operator's key is trusted, and only the revocations that the store still holds count",
    "operators.db": "every operator's token ends",
    "consent.db": "waiting prompts and earlier answers are dropped",
}


@app.command()
@click.argument("file", type=PATH, help="The file to write.")
@json_option
@showing_progress()
def backup(file: Path, as_json: bool) -> None:
    """Write the whole home to one file, while agents go on running. The file holds private keys."""
    refuse_inside_agent()
    home = Home.from_environment()
    names = back_up(home, file)
    emit([{"home": str(home.path), "backup": str(file), "files": names}])
    say(f"Backed up {len(names)} files of {home.path} to {file}.")


@app.command("restore")
@click.argument("file", type=PATH, help="A backup.")
@json_option
@showing_progress()
def restore_(file: Path, as_json: bool) -> None:
    """Bring back a backup's policy, and whatever the home has lost. Exits with 1 if something is still lost."""
    refuse_inside_agent()
    restored = restore(Home.from_environment(), file)
    emit([restored])
    moment = f"{restored.made_at[:19]}Z"
    counts = Counter(name.partition("/")[0] for name in restored.files)
    taken = ", ".join(name if name in restored.files else f"{name}/ ({count})" for name, count in counts.items())
    if restored.policy:
        say(f"The policy is that of {moment}; repeat any change that was made since.")
    say(f"Taken from the backup: {taken}." if taken else "No other file was taken from the backup.")
    if restored.still_ended:
        hint(f"These agents' grants have ended since, and stay so: {', '.join(restored.still_ended)}.")
    if "budgets.db" in restored.files:
        hint(f"What agents have spent since {moment} is no longer counted.")
    for name in restored.still_lost:
        hint(f"{name} is lost and is not in this backup; restore a later one, or run `grantgate home reset`.")
    sys.exit(bool(restored.still_lost))


@app.command()
@click.option("--yes", is_flag=True, help="Do it, and do not only say what would be forgotten.")
@json_option
def reset(yes: bool, as_json: bool) -> None:
    """Start afresh the databases that are lost or damaged. Sound ones are left alone."""
    refuse_inside_agent()
    location = locate(os.environ)
    home = location.home
    databases = damage.lost_databases(home)
    lost = [*databases, FOLLOWS] if followed(home) is None and home.manifest() else databases
    if yes and lost:
        damage.reset(location, databases)
    emit([{"lost": lost, "reset": yes and bool(lost)}])
    for name in lost:
        say(f"{name} is lost" + (f"; after a reset, {_FORGOTTEN[name]}." if name in _FORGOTTEN else "."))
    if not lost:
        say("Nothing is lost or damaged.")
    elif yes:
        say("The home is reset.")
    else:
        say("Nothing was changed; to go ahead, pass --yes.")
        sys.exit(1)


@app.command()
@json_option
@showing_progress()
def reship(as_json: bool) -> None:
    """Ship this home's journals again, after a remote store was restored from its own backup."""
    with writing_store() as store:
        shipped = ship(store, again=True)
    emit([{"store": store.location.url, "shipped": shipped}])
    say(f"Shipped {shipped} records to {store.location.url}.")
