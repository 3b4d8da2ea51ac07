import shlex
from collections.abc import Sequence

import click

from daemon_runtime.admin.freeze import Freeze, freeze, local_freezes, stops_a_known_agent
from daemon_runtime.identity.claim import operator_name
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.sync.refresh import refresh
from grantgate.shell import json_option, note, print_listing, reading_store, writing_store

glob_argument = click.argument("glob", metavar="[GLOB]", default="*", help="A subject or a glob, in quotes.")


def print_freezes(freezes: Sequence[Freeze]) -> None:
    print_listing(
        freezes,
        ["agents", "since (UTC)", "by", "reason"],
        lambda it: [it.agents, (it.frozen_at or "")[:19], it.frozen_by, it.reason],
        if_none="Nobody is frozen.",
    )


def note_freezes(location: StoreLocation) -> None:
    for it in local_freezes(location):
        note(
            f"warning: {it.agents} is frozen ({it.reason}); lift it with `grantgate unfreeze {shlex.quote(it.agents)}`"
        )


@click.command()
@glob_argument
@click.option("--reason", default="", help="Why. It is required, and the agents are told.")
@click.option("--list", "only_list", is_flag=True, help="Show the freezes, and change nothing.")
@json_option
def app(glob: str, reason: str, only_list: bool, as_json: bool) -> None:
    """Deny every call of the matching agents, on every host and in every mode, until `grantgate unfreeze`."""
    if only_list:
        with reading_store() as store:
            refresh(store)
        print_freezes(local_freezes(store.location))
        return
    with writing_store() as store:
        frozen = freeze(store, glob, reason, operator_name())
    print_freezes([frozen])
    if frozen.agents != "*" and not stops_a_known_agent(store.location, frozen):
        note(f"warning: no agent with a grant matches `{frozen.agents}`; check its spelling, and put a glob in quotes")
