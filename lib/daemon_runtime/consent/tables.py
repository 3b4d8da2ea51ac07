"""Reads prompts and their state from the tables, and removes what has ended.

`prompts` and `prompt_arguments` hold a prompt while it is open, and the other tables for a while after. A gate only
adds rows. Votes, answers and allowances are in tables of their own, so that a database role can be let ask and not
answer.
"""

import os
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace

from daemon_runtime.consent.prompt import SESSION_SECONDS, Allowance, Prompt, PromptStatus, State, Terms, Vote, allows
from daemon_runtime.consent.request import LATEST
from daemon_runtime.consent.rights import Rights
from daemon_runtime.database import Execute
from daemon_runtime.policy.allowance import Coverage

SCOPE = "operator, agent_sub, run_id, kind, mcp_server, tool_name"
_PROMPT = ", ".join(f"it.{name}" for name in f"consent_id, {SCOPE}, asked_by, created_at, expires_at".split(", "))
# How long after its expiry a prompt's state can be looked up, as by a run that is resumed late.
_KEPT_SECONDS = 7 * 86400
_MOST_FORGOTTEN = 200


def this_host() -> str:
    """Within one of these, a process id names one process."""
    namespace = "/proc/self/ns/pid"
    return f"{os.uname().nodename}:{os.stat(namespace).st_ino if os.path.exists(namespace) else ''}"


def _is_gone(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


@lru_cache(maxsize=256)
def _terms(text: str | None) -> Terms | None:
    try:
        return None if text is None else msgspec.json.decode(text, type=Terms)
    except msgspec.DecodeError:
        return None  # No vote is kept for a prompt without terms, so it approves nothing that needs one.


def _prompt(row: Sequence[Any]) -> Prompt | None:
    """None for times that no gate writes."""
    prompt = replace(Prompt(*row[:-1]), terms=_terms(row[-1]))
    return prompt if 0 < prompt.created_at <= prompt.expires_at <= LATEST else None


def _votes(execute: Execute, rights: Rights, where: str, parameters: Sequence[Any]) -> dict[str, list[Vote]]:
    """By prompt. A denial stands whatever becomes of its operator."""
    votes = defaultdict(list)
    sql = f"SELECT consent_id, voter, choice, authenticated, voted_at, seen FROM prompt_votes WHERE {where}"
    for consent_id, by, choice, authenticated, at, seen in execute(f"{sql} ORDER BY voted_at", parameters):
        has_lapsed = allows(choice) and not rights.hold(by, bool(authenticated), at)
        votes[consent_id].append(Vote(by, "struck" if has_lapsed else choice, bool(authenticated), at, seen))
    return votes


def _with_approvers(prompt: Prompt, votes: Sequence[Vote]) -> Prompt:
    return replace(prompt, approvers=tuple(it.by for it in votes if it.authenticated and it.approves))


def open_prompts(execute: Execute, rights: Rights, host: str) -> tuple[list[Prompt], list[str]]:
    """The live prompts, oldest first; and the ids of those that timed out, were ended, or whose gate is gone."""
    rows = execute(
        f"SELECT {_PROMPT}, terms, host, pid, alive_until, ending FROM prompts it"
        " LEFT JOIN prompt_terms USING (consent_id) LEFT JOIN prompt_endings USING (consent_id) ORDER BY it.created_at",
        (),
    )
    now = time.time()
    live: list[Prompt] = []
    over: list[str] = []
    for *fields, raised_on, pid, alive_until, ending in rows:
        prompt = _prompt(fields)
        if not prompt or ending or now >= min(prompt.expires_at, alive_until) or (raised_on == host and _is_gone(pid)):
            over.append(fields[0])
        else:
            live.append(prompt)
    if any(prompt.panels for prompt in live):
        votes = _votes(execute, rights, "consent_id IN (SELECT consent_id FROM prompts)", ())
        live = [_with_approvers(prompt, votes[prompt.consent_id]) for prompt in live]
    return live, over


def statuses(execute: Execute, rights: Rights, where: str, *parameters: Any) -> list[PromptStatus]:
    """Of the prompts whose row in `prompt_terms` meets `where`, oldest first."""
    chosen = f"consent_id IN (SELECT consent_id FROM prompt_terms WHERE {where})"
    rows = execute(
        f"SELECT {_PROMPT}, terms, alive_until, choice, answered_by, ending, call_id, decision, outcome"
        f" FROM (SELECT * FROM prompt_terms WHERE {where}) it LEFT JOIN prompts USING (consent_id)"
        " LEFT JOIN answers USING (consent_id) LEFT JOIN prompt_endings USING (consent_id) ORDER BY it.created_at",
        parameters,
    )
    if not rows:
        return []
    votes, found = _votes(execute, rights, chosen, parameters), []
    runs: dict[str, dict[str, bool]] = defaultdict(dict)
    sql = f"SELECT consent_id, run_id, has_left FROM prompt_runs WHERE {chosen} ORDER BY has_left, run_id"
    for consent_id, run_id, has_left in execute(sql, parameters):
        runs[consent_id][run_id] = bool(has_left)
    for *fields, alive_until, choice, answered_by, ending, call_id, decision, outcome in rows:
        if (prompt := _prompt(fields)) is None:
            continue
        cast, sent_in = votes[prompt.consent_id], runs[prompt.consent_id]
        # The first release's console deletes answers after two hours, and must not lift a denial by that.
        if denial := next((it for it in cast if it.choice.startswith("deny")), None):
            choice, answered_by = denial.choice, denial.by
        by = tuple(it.by for it in cast if it.approves) if choice is None or allows(choice) else ()
        if allows(choice) and cast and cast[-1].approves:
            choice = cast[-1].choice
        found.append(
            PromptStatus(
                _with_approvers(prompt, cast), _state(prompt, alive_until, choice, ending), choice,
                by or ((answered_by,) if choice else ()), tuple(cast), tuple(sent_in),
                tuple(it for it in sent_in if sent_in[it]), call_id, decision, outcome,
            )
        )  # fmt: skip
    return found


def _state(prompt: Prompt, alive_until: float | None, choice: str | None, ending: str | None) -> State:
    now = time.time()
    if ending:
        return "used" if ending == "used" else "withdrawn"
    if choice and not allows(choice):
        return "denied"
    # The gate that holds a call takes an answer that came in time, also an instant after its timeout.
    if choice and (now < prompt.expires_at or not prompt.lasts):
        return "approved"
    if now >= prompt.expires_at:
        return "expired"
    # A lasting prompt that has no row was lost in a crash, and the home that raised it puts it back.
    return "pending" if prompt.lasts or (alive_until and now < alive_until) else "withdrawn"


def allowances(execute: Execute, rights: Rights, where: str = "1 = 1", *parameters: Any) -> list[Allowance]:
    """Those in force, oldest first."""
    now = time.time()
    rows = execute(
        f"SELECT * FROM prompt_allowances WHERE given_at > ? AND given_at < ? AND {where} ORDER BY given_at",
        (now - SESSION_SECONDS, now + 5, *parameters),
    )
    found = (replace(Allowance(*row), coverage=msgspec.json.decode(row[-1], type=Coverage)) for row in rows)
    return [
        it for it in found if rights.hold(it.by, it.authenticated, it.given_at) and not rights.is_revoked(it.operator)
    ]


def erase(execute: Execute, consent_id: str) -> None:
    """Closes the prompt."""
    execute("DELETE FROM prompt_arguments WHERE consent_id = ?", (consent_id,))
    execute("DELETE FROM prompts WHERE consent_id = ?", (consent_id,))


def end(execute: Execute, consent_id: str, ending: str, call_id: str | None = None) -> bool:
    """False if it had ended already. The table's key is what lets an approval work only once."""
    sql = "INSERT INTO prompt_endings (consent_id, ending, call_id) VALUES (?, ?, ?) ON CONFLICT DO NOTHING RETURNING 1"
    is_first = bool(execute(sql, (consent_id, ending, call_id)))
    erase(execute, consent_id)
    return is_first


def forget_old(execute: Execute) -> None:
    """Takes an operator's rights. A prompt's votes go with its ending, so that neither outlives the other."""
    now = time.time()
    old = f"SELECT consent_id FROM prompt_terms WHERE expires_at < ? ORDER BY expires_at, 1 LIMIT {_MOST_FORGOTTEN}"
    for table in ("answers", "prompt_votes", "prompt_runs", "prompt_endings", "prompt_terms"):
        execute(f"DELETE FROM {table} WHERE consent_id IN ({old})", (now - _KEPT_SECONDS,))
    execute("DELETE FROM prompt_allowances WHERE given_at < ?", (now - SESSION_SECONDS,))
    execute(
        "DELETE FROM answers WHERE answered_at < ?"
        " AND NOT EXISTS (SELECT 1 FROM prompt_terms WHERE prompt_terms.consent_id = answers.consent_id)",
        (now - 2 * SESSION_SECONDS,),
    )
