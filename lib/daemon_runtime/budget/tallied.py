"""One budget for many homes, on a store that has no transactions.

Each home keeps its own ledger. Before it spends, it writes a tally that includes the new spending, and only then reads
the other homes' tallies. Of two homes that do so at once, at least one sees the other, so no limit is passed.

A busy home also puts in its tally some spending that is still to come, and needs no request until that is used.
"""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from daemon_runtime.base.errors import StoreError
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.budget.accounts import SHARED_LOCK, Spender, postings, used
from daemon_runtime.budget.ledger import Account, Elsewhere, Ledger, Reservation
from daemon_runtime.database import Database
from daemon_runtime.home import write_atomically
from daemon_runtime.policy.limits import Bill, Limit
from daemon_runtime.store.location import StoreLocation
from daemon_runtime.store.neotoma.tallies import StoredTally, Tallies
from daemon_runtime.store.schemas import name_digest

_FOLDER, _HOLDER = "tallies", "holder"
# Spending is told to other homes in so many slices of each window, each dated by its end.
_SLICES = 32
# Spending that is still to come is at most one such part of a limit, and lapses after so long.
_AHEAD_PARTS = 20
_AHEAD_SECONDS = 60
# Neotoma reads an entity's whole history at each write.
_WRITES_PER_ENTITY = 100

# By account: a time, and units that were spent no later.
_Spending = dict[str, list[tuple[float, int]]]
# Each with its holder.
_OtherTallies = list[tuple[str, _Spending]]


class _TallyState(Struct):
    """What the processes of one home know of one of its tallies."""

    entity_id: str = ""
    writes: int = _WRITES_PER_ENTITY
    windows: set[float] = set()
    ceilings: dict[str, int] = {}
    """By account: the total that the tally allows for."""
    good_until: float = 0.0
    calls_ahead: int = 0
    others: _OtherTallies = []
    """As read after the last write."""


def _used_by(others: _OtherTallies, spender: Spender, limit: Limit, now: float) -> int:
    """Where a home has several tallies, each tells all that it had spent by then."""

    def spent(spending: _Spending, account: str, limit: Limit) -> int:
        return sum(units for at, units in spending.get(account, ()) if limit.window and at > now - limit.window)

    by_holder: dict[str, int] = defaultdict(int)
    for holder, spending in others:
        by_holder[holder] = max(by_holder[holder], used(spender, limit, partial(spent, spending)))
    return sum(by_holder.values())


class TalliedLedger(Ledger):
    def __init__(self, database: Database, location: StoreLocation) -> None:
        super().__init__(database)
        self._location = location

    def reserve(self, spender: Spender, bill: Bill, now: float, *, approved: bool = False) -> Reservation:
        timed = replace(bill, charges=tuple(charge for charge in bill.charges if charge.limit.window))
        if spender.shadow or not timed.charges:
            return self._reserve(spender, bill, now, approved)
        # The first limit on an amount says which of its aliases is charged.
        bill = replace(bill, charges=tuple(sorted(bill.charges, key=lambda charge: not charge.limit.window)))
        with self._state(spender) as state:
            last_read = partial(_used_by, state.others, spender)
            if self._allows_for(state, spender, timed, now):
                reservation = self._reserve(spender, bill, now, approved, last_read)
                if reservation.refusal is None:
                    return reservation
            if self._refusal(spender, bill, now, approved, last_read):
                # Other tallies may have shrunk since, which cannot help if this home alone has used the limit up.
                short = self._refusal(spender, bill, now, approved)
                if short := short or self._refusal(spender, bill, now, approved, self._elsewhere(spender, now)):
                    return Reservation(refusal=short)
            self._announce(state, spender, timed, now)
            reservation = self._reserve(spender, bill, now, approved, partial(_used_by, state.others, spender))
            if reservation.refusal:
                self._take_back(state, spender, now)
            return reservation

    def release(self, spender: Spender, reservation: Reservation) -> None:
        with self._state(spender) as state:
            super().release(spender, reservation)
            if state.windows and not spender.shadow:
                self._take_back(state, spender, time.time())

    def other_homes(self, now: float) -> int:
        return len({tally.holder for tally in self._tallies.read(None, format_time(now))} - {self._holder()})

    def _elsewhere(self, spender: Spender, now: float) -> Elsewhere:
        return partial(_used_by, [] if spender.shadow else self._others(self._read(spender, now)), spender)

    def _allows_for(self, state: _TallyState, spender: Spender, bill: Bill, now: float) -> bool:
        return (
            state.good_until - _AHEAD_SECONDS <= now < state.good_until
            and all(charge.limit.window in state.windows for charge in bill.charges)
            and all(
                self._account(name).total + units <= state.ceilings.get(name, -1)
                for name, units in _totals_due(spender, bill).items()
            )
        )

    def _announce(self, state: _TallyState, spender: Spender, bill: Bill, now: float) -> None:
        """Writes a tally that includes this call, and then reads the others."""
        most_ahead = min(charge.limit.most // _AHEAD_PARTS // max(charge.units, 1) for charge in bill.charges)
        # It doubles while calls come quickly, so a home that falls silent holds back little.
        state.calls_ahead = min(2 * state.calls_ahead or 1, most_ahead) if now < state.good_until else 0
        state.windows |= {charge.limit.window for charge in bill.charges if charge.limit.window}
        due, good_until = postings(spender, bill), now + _AHEAD_SECONDS
        ahead = {name: units * state.calls_ahead for name, units in _totals_due(spender, bill).items()}
        spending = self._spending(state, {*state.ceilings, *due}, now)
        for name, units in due.items():
            spending.setdefault(name, []).extend([(now, units), (good_until, ahead.get(name, 0))])
        state.ceilings = {name: self._account(name).total + due.get(name, 0) + ahead.get(name, 0) for name in spending}
        written = self._write(state, spender, spending, now)
        tallies = self._read(spender, now)
        if written not in tallies:
            raise StoreError(f"{self._location.url} does not keep this home's spending; run `grantgate doctor`")
        state.others, state.good_until = self._others(tallies), good_until
        self._save(spender, state)

    def _take_back(self, state: _TallyState, spender: Spender, now: float) -> None:
        """If this fails, other homes count too much until the next tally."""
        with suppress(StoreError):
            self._write(state, spender, self._spending(state, set(state.ceilings), now), now)

    def _spending(self, state: _TallyState, names: set[str], now: float) -> _Spending:
        edges = sorted({now - window * at / _SLICES for window in state.windows for at in range(1, _SLICES + 1)})
        spending: _Spending = {}
        for account in map(self._account, names):
            after = [(edge, account.spent_after(edge)) for edge in edges] + [(account.last_at, 0)]
            if slices := [
                (min(end, account.last_at), earlier - later)
                for (_, earlier), (end, later) in pairwise(after)
                if earlier > later
            ]:
                spending[account.name] = slices
        return spending

    def _write(self, state: _TallyState, spender: Spender, spending: _Spending, now: float) -> StoredTally:
        text, until = msgspec.json.encode(spending).decode(), format_time(now + _AHEAD_SECONDS + max(state.windows))
        writes = state.writes
        # A request that fails may still arrive, after a later one. So the next tally then goes to a new entity.
        state.good_until, state.writes = 0.0, _WRITES_PER_ENTITY
        self._save(spender, state)
        holder, former = self._holder() or self._new_holder(), state.entity_id
        if writes < _WRITES_PER_ENTITY:
            self._tallies.amend(former, text, until)
        else:
            state.entity_id, writes = self._tallies.create(holder, name_digest(spender.lock), text, until), 0
        state.writes = writes + 1
        self._save(spender, state)
        if former not in ("", state.entity_id):
            with suppress(StoreError):  # It then lapses by itself.
                self._tallies.retire(former)
        return StoredTally(state.entity_id, holder, text)

    def _read(self, spender: Spender, now: float) -> list[StoredTally]:
        """Under both names, since an agent may have joined or left a role that shares a budget."""
        return self._tallies.read([name_digest(spender.subject), name_digest(SHARED_LOCK)], format_time(now))

    def _others(self, tallies: list[StoredTally]) -> _OtherTallies:
        holder = self._holder()
        return [(tally.holder, _parsed(tally)) for tally in tallies if tally.holder != holder]

    def _account(self, name: str) -> Account:
        return Account(self._database.query, name)

    def _path(self, spender: Spender) -> Path:
        return self._location.home.folder(_FOLDER) / name_digest(self._location.url, spender.lock)

    @contextmanager
    def _state(self, spender: Spender) -> Iterator[_TallyState]:
        """Held by one process at a time. A state that is lost costs one more request."""
        path = self._path(spender)
        try:
            with self._location.home.locked(f"{_FOLDER}/{path.name}"):
                try:
                    state = msgspec.json.decode(path.read_bytes(), type=_TallyState)
                except (FileNotFoundError, msgspec.DecodeError):
                    state = _TallyState()
                yield state
        except OSError as error:
            raise StoreError(f"cannot write to {path.parent} ({error.strerror}); make room for it") from error

    def _save(self, spender: Spender, state: _TallyState) -> None:
        write_atomically(self._path(spender), msgspec.json.encode(state))

    def _holder(self) -> str:
        """Empty until this home first spends. Not the home's id, which changes with a container's host name."""
        path = self._location.home.path / _FOLDER / _HOLDER
        return path.read_text() if path.exists() else ""

    def _new_holder(self) -> str:
        with self._location.home.locked(f"{_FOLDER}/{_HOLDER}"):
            if not self._holder():
                write_atomically(self._location.home.folder(_FOLDER) / _HOLDER, os.urandom(16).hex().encode())
            return self._holder()

    @cached_property
    def _tallies(self) -> Tallies:
        return Tallies(self._location)

    def close(self) -> None:
        if tallies := vars(self).get("_tallies"):
            tallies.close()
        super().close()


def _totals_due(spender: Spender, bill: Bill) -> dict[str, int]:
    """Without the accounts that are subtracted from a limit's use, which a tally must never overstate."""
    limits = (*(charge.limit for charge in bill.charges), *bill.others)
    outside = {spender.outside_account(limit) for limit in limits}
    return {name: units for name, units in postings(spender, bill).items() if name not in outside}


def _parsed(tally: StoredTally) -> _Spending:
    try:
        return msgspec.json.decode(tally.spending, type=_Spending)
    except msgspec.DecodeError:
        raise StoreError(f"the budget_tally {tally.entity_id} is unreadable; delete it in Neotoma") from None
