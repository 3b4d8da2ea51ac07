"""Checks a home and its store."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from math import inf

from daemon_runtime.admin.changed_meanings import changed_meanings
from daemon_runtime.admin.freeze import local_freezes
from daemon_runtime.admin.grants.registry import local_grants
from daemon_runtime.admin.home.damage import examine_files
from daemon_runtime.admin.keys.findings import examine_keys
from daemon_runtime.admin.pins import examine_pins
from daemon_runtime.audit.progress import Progress
from daemon_runtime.audit.shipper import backlog
from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.base.findings import Finding
from daemon_runtime.base.settings import consent_timeout, policy_max_age
from daemon_runtime.base.timestamps import format_duration
from daemon_runtime.gate.agents import default_ended
from daemon_runtime.identity.claim import Claim
from daemon_runtime.store.backends import open_location
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.location import StoreLocation, locate
from daemon_runtime.store.schemas import check_schemas
from daemon_runtime.sync.keep_alive import WORKER_LOCK
from daemon_runtime.sync.refresh import refresh

_LOW_SPACE = 100 << 20


def examine(environ: Mapping[str, str] = os.environ) -> Iterator[Finding]:
    try:
        location = locate(environ)
    except GrantgateError as error:
        yield Finding("store", "fail", str(error))
        return
    for check in (_home, _settings, _store, _copy, _grants, examine_keys, examine_pins, _records):
        try:
            yield from check(location)
        except (GrantgateError, OSError) as error:
            yield Finding(check.__name__.rpartition("_")[2], "fail", str(error))


def _home(location: StoreLocation) -> Iterator[Finding]:
    path, finding = location.home.path, partial(Finding, "home")
    if path.exists() and not os.access(path, os.W_OK):
        yield finding("fail", f"{path} is read-only, so every call is denied; make it writable")
        return
    yield from examine_files(location.home)
    if not path.exists():
        yield finding("warn", f"{path} does not exist; the first grant or call makes it")
    elif path.stat().st_mode & 0o022:
        yield finding("fail", f"other users can write to {path}; run `chmod 700 {path}`")
    elif shutil.disk_usage(path).free < _LOW_SPACE:
        yield finding("warn", f"{path} is nearly full, and calls are denied once it is; run `grantgate audit prune`")
    else:
        yield finding("ok", str(path))


def _settings(location: StoreLocation) -> Iterator[Finding]:
    consent_timeout(location.environ)
    if conflict := Claim.from_environment(location.environ).conflict:
        yield Finding("settings", "fail", conflict)


def _store(location: StoreLocation) -> Iterator[Finding]:
    if not location.has_credentials:
        yield Finding("store", "warn", f"{location.url} was not checked, for lack of credentials; set them to check it")
        return
    with closing(open_location(location)) as store:
        refresh(store)
        yield Finding("store", "ok", location.url)
        for gap in check_schemas(store):
            yield Finding("schema", "warn", f"{gap.entity_type}: {gap}; run `grantgate schema register`")
        yield from store.diagnose()


def _copy(location: StoreLocation) -> Iterator[Finding]:
    max_age = policy_max_age(location.environ)
    with closing(EntityTable(location)) as table:
        refreshed_at = table.state().get("refreshed_at")
    if not location.is_remote:
        return
    age = inf if refreshed_at is None else time.time() - refreshed_at
    state = "the policy was never read" if age == inf else f"the policy is {format_duration(age)} old"
    if age >= max_age:
        yield Finding("copy", "fail", f"{state}, so every call is denied; run `grantgate sync`")
    else:
        yield Finding("copy", "ok", state)


def _grants(location: StoreLocation) -> Iterator[Finding]:
    grants, finding = local_grants(location), partial(Finding, "grants")
    counts = Counter({stored.agent.subject: stored.mode for stored in grants}.values())
    if grants:
        yield finding("ok", ", ".join(f"{count} {mode}" for mode, count in sorted(counts.items())))
    else:
        with closing(EntityTable(location)) as table:
            fate = "denied" if default_ended(table) else "permissive"
        yield finding("warn", f"there are none, so every agent is {fate}; run `grantgate grant apply FILE`")
    for it in local_freezes(location):
        yield Finding("freeze", "warn", f"{it.agents} is frozen ({it.reason}); lift it with `grantgate unfreeze`")
    yield from changed_meanings({stored.agent.subject: stored.agent for stored in grants}.values())
    for stored in grants:
        own = {stored.grant.problem, *(f"{it.op}: {it.problem}" for it in stored.grant.capabilities)}
        yield from (finding("fail", f"{stored.agent.subject}: {it}") for it in stored.problems if it not in own)
    for grant in (stored.grant for stored in grants):
        if grant.problem:
            yield finding("fail", f"{grant.holder} ({grant.grant_id}) is unreadable: {grant.problem}")
        elif not (grant.match_sub or grant.match_thumbprint):
            yield finding("fail", f"{grant.grant_id} names nobody, and so binds nobody; give it a `match_sub`")
        for entry in grant.capabilities:
            if entry.problem:
                yield finding("fail", f"{grant.holder} is denied {entry.op}: {entry.problem}")
            elif entry.ignored:
                keys = ", ".join(entry.ignored)
                yield finding(
                    "warn", f"{grant.holder}, {entry.op}: {keys} is unknown and ignored; remove it, or upgrade"
                )


def _records(location: StoreLocation) -> Iterator[Finding]:
    home = location.home
    waiting = backlog(home)
    if waiting and location.is_remote and not home.is_locked(WORKER_LOCK):
        yield Finding("backlog", "warn", f"{waiting} records wait, and no worker runs; run `grantgate sync`")
    else:
        yield Finding("backlog", "ok", f"{waiting} records wait to be shipped")
    with closing(Progress(home)) as progress:
        aside = progress.set_aside()
    if aside:
        place = f"line {aside[0].line + 1} of journal {aside[0].chain_id}"
        detail = f"{len(aside)} records were set aside, the first at {place} ({aside[0].reason})"
        yield Finding("backlog", "fail", f"{detail}; mend the cause, then run `grantgate sync --retry`")
