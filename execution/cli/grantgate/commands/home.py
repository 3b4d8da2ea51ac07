import os
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from daemon_runtime.admin.home import damage
from daemon_runtime.admin.home.backup import back_up
from daemon_runtime.admin.home.restore import restore
from daemon_runtime.audit.shipper import ship
from daemon_runtime.home import Home
from daemon_runtime.store.location import FOLLOWS, followed, locate
from grantgate.shell import JsonFlag, emit, hint, new_app, refuse_inside_agent, say, writing_store

app = new_app("Back up this home, restore it, or start afresh what it has lost.", group=True)

_FORGOTTEN = {
    "store.db": "there are no grants, so every agent is permissive",
    FOLLOWS: "the home follows the store that the variables name now, or else the embedded one",
    "budgets.db": "every agent has its whole budget again",
    "keys.db": "no operator's key is trusted, and only the revocations that the store still holds count",
    "operators.db": "every operator's token ends",
    "consent.db": "waiting prompts and earlier answers are dropped",
}


@app.command()
def backup(file: Annotated[Path, typer.Argument(help="The file to write.")], as_json: JsonFlag = False) -> None:
    """Write the whole home to one file, while agents go on running. The file holds private keys."""
    refuse_inside_agent()
    home = Home.from_environment()
    names = back_up(home, file)
    emit([{"home": str(home.path), "backup": str(file), "files": names}])
    say(f"Backed up {len(names)} files of {home.path} to {file}.")


@app.command("restore")
def restore_(file: Annotated[Path, typer.Argument(help="A backup.")], as_json: JsonFlag = False) -> None:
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
    raise typer.Exit(bool(restored.still_lost))


@app.command()
def reset(
    yes: Annotated[bool, typer.Option("--yes", help="Do it, and do not only say what would be forgotten.")] = False,
    as_json: JsonFlag = False,
) -> None:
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
        raise typer.Exit(1)


@app.command()
def reship(as_json: JsonFlag = False) -> None:
    """Ship this home's journals again, after a remote store was restored from its own backup."""
    with writing_store() as store:
        shipped = ship(store, again=True)
    emit([{"store": store.location.url, "shipped": shipped}])
    say(f"Shipped {shipped} records to {store.location.url}.")
