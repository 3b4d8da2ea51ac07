import os
import select
import sys
import termios
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import click

from daemon_runtime.admin.operators import Operators
from daemon_runtime.admin.prompts import display
from daemon_runtime.admin.prompts.answering import (
    Answerer,
    answer_prompt,
    await_outcome,
    choices_for,
    end_allowance,
    end_answer,
    may_see,
    parse_choice,
)
from daemon_runtime.admin.prompts.upkeep import withdraw_stopped
from daemon_runtime.base import environment, exact_json
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.timestamps import format_duration
from daemon_runtime.consent.broker import Broker
from daemon_runtime.consent.prompt import (
    SESSION_SECONDS,
    AlreadyAnswered,
    Choice,
    MayNotAnswer,
    NoSuchPrompt,
    Prompt,
)
from daemon_runtime.home import Home
from daemon_runtime.identity.claim import operator_name
from daemon_runtime.store.location import locate
from grantgate.shell import Commands, emit, json_option, note, print_listing, refuse_inside_agent, say

app = Commands(help="See and answer the prompts of calls that wait for a person.")

_consent_id_argument = click.argument("consent_id", help="As `consent list` shows it.")
_operator_filter_option = click.option("--operator", help="Only this operator's prompts.")

_POLL_SECONDS = 0.025
# What is typed this soon after a prompt appears was meant for the one before.
_READING_SECONDS = 0.4
_LISTED_CHARACTERS = 160
_UPKEEP_SECONDS = 1.0
_KEYS: dict[str, Choice] = {"a": "allow", "s": "allow_for_session", "d": "deny", "f": "deny_forever"}
_DONE: dict[Choice, str] = {
    "allow": "allowed this call of {}",
    "allow_for_session": "allowed this call of {}, and like ones for up to an hour; see `grantgate consent allowances`",
    "deny": "denied this call of {}",
    "deny_forever": "denied {} for good",
}
_ENDED = {"pending": "withdrew the prompt", "approved": "withdrew the approval", "denied": "lifted the denial"}


@contextmanager
def _broker() -> Iterator[Broker]:
    location = locate(os.environ)
    with closing(Broker.open(location)) as broker:
        withdraw_stopped(broker, location)
        yield broker


def _answerer() -> Answerer:
    """Looked up for each answer, since a token may be revoked at any time."""
    if not (token := os.environ.get(environment.OPERATOR_TOKEN, "").strip()):
        return operator_name()
    with closing(Operators(Home.from_environment())) as operators:
        if operator := operators.authenticate(token):
            return operator
    raise MayNotAnswer(
        f"{environment.OPERATOR_TOKEN} is not the token of an operator of this home; see `grantgate operator list`"
    )


def _with_arguments(broker: Broker, prompts: list[Prompt]) -> Iterator[tuple[Prompt, dict[str, Any]]]:
    return ((prompt, found) for prompt in prompts if (found := display.arguments_of(broker, prompt)) is not None)


def _pending(broker: Broker, operator: str | None) -> list[Prompt]:
    return [prompt for prompt in broker.pending() if operator in (None, prompt.operator)]


def _left(prompt: Prompt) -> str:
    seconds = max(prompt.expires_at - time.time(), 0)
    return f"{seconds:.0f}s" if seconds < 600 else format_duration(seconds)


def _quoted(name: str) -> str:
    """A name with spaces or punctuation could pass for several columns, or for a name and its value."""
    plain = name and all(character.isalnum() or character in "_-.:/@" for character in name)
    return name if plain else exact_json.encode(name).decode()


def _fields(prompt: Prompt, arguments: dict[str, Any]) -> dict[str, Any]:
    detail = display.detail_fields(prompt, arguments, locate(os.environ))
    return display.prompt_fields(prompt) | detail | {"arguments": arguments}


def _show(prompt: Prompt, arguments: dict[str, Any]) -> None:
    emit([fields := _fields(prompt, arguments)])
    say(f"prompt {prompt.consent_id}")
    # On a terminal it is the top that scrolls away.
    for name, value in reversed(display.shortest_first(dict(reversed(arguments.items())))):
        for line in f"{_quoted(name)} = {value}".split("\n"):
            say(f"    {line}")
    say(f"  tool:     {_quoted(prompt.label)}{'  (its server asks)' if prompt.asked_by == 'server' else ''}")
    say(f"  agent:    {prompt.agent_sub or '-'}")
    say(f"  operator: {prompt.operator}")
    say(f"  left:     {_left(prompt)}")
    for heading, lines in {
        "folder:": [fields["folder"]],
        "why:": fields["why"],
        "budget:": fields["budgets"],
        "needs:": display.progress(prompt),
        "session:": [fields["session_covers"] and f"would also allow {fields['session_covers']}"],
    }.items():
        for line in filter(None, lines):
            say(f"  {heading:10}{line}")


def _cells(prompt: Prompt) -> list[object]:
    return [prompt.consent_id, _left(prompt), prompt.operator, prompt.agent_sub, _quoted(prompt.label)]


def _row(prompt: Prompt, arguments: dict[str, Any]) -> list[object]:
    text = exact_json.encode(arguments).decode()
    if len(text) > _LISTED_CHARACTERS:
        text = f"({len(text):,} characters; see `grantgate consent show {prompt.consent_id}`)"
    return [*_cells(prompt), text]


def _answer(broker: Broker, prompt: Prompt, choice: Choice) -> None:
    row = answer_prompt(broker, locate(os.environ), prompt, choice, _answerer())
    undo = f"; to undo that, run `grantgate acl remove {row}`" if row else ""
    status = await_outcome(broker, prompt.consent_id)
    done = "approved this call of {}" if prompt.panels and choice == "allow" else _DONE[choice]
    say(done.format(_quoted(prompt.label)) + undo)
    emit([(display.status_fields(status) if status else {"consent_id": prompt.consent_id}) | {"acl_row": row}])
    if status and status.state != "denied":
        say(display.summary(status))


@app.command("list")
@_operator_filter_option
@click.option(
    "--answered", is_flag=True, help="The lasting approvals that are not used yet, and the denials that stand."
)
@json_option
def list_(operator: str | None, answered: bool, as_json: bool) -> None:
    """List the pending prompts, oldest first."""
    headings = ["consent id", "left", "operator", "agent", "tool"]
    with _broker() as broker:
        if answered:
            found = (it for it in broker.lasting() if operator in (None, it.prompt.operator))
            print_listing(
                [it for it in found if it.state in ("approved", "denied")],
                [*headings, "state", "by"],
                lambda it: [*_cells(it.prompt), it.state, ", ".join(it.by)],
                display.status_fields,
                "No answer stands.",
            )
            return
        prompts = _with_arguments(broker, _pending(broker, operator))
        print_listing(
            prompts, [*headings, "arguments"], lambda it: _row(*it), lambda it: _fields(*it), "No prompt is pending."
        )


@app.command()
@_consent_id_argument
@json_option
def show(consent_id: str, as_json: bool) -> None:
    """Show one prompt with its whole arguments, or what came of it."""
    consent_id = consent_id.strip().lower()
    with _broker() as broker:
        for prompt, arguments in _with_arguments(
            broker, [it for it in broker.pending() if it.consent_id == consent_id]
        ):
            _show(prompt, arguments)
            return
        if (status := broker.status(consent_id)) is None:
            raise NoSuchPrompt
        emit([display.status_fields(status)])
        say(f"{_quoted(status.prompt.label)}: {display.summary(status)}")


@app.command()
@_consent_id_argument
@click.argument("answer", help="allow, allow-session, deny or deny-forever.")
@json_option
def decide(consent_id: str, answer: str, as_json: bool) -> None:
    """Answer one prompt, and hear what came of its call. GRANTGATE_OPERATOR_TOKEN proves who you are."""
    refuse_inside_agent()
    choice = parse_choice(answer)
    with _broker() as broker:
        _answer(broker, broker.find(consent_id.strip().lower()), choice)


@app.command()
@_operator_filter_option
@json_option
def allowances(operator: str | None, as_json: bool) -> None:
    """List what is allowed for a session."""
    with _broker() as broker:
        print_listing(
            [it for it in broker.allowances() if operator in (None, it.operator)],
            ["consent id", "left", "by", "agent", "run", "tool", "covers"],
            lambda it: [
                it.consent_id, format_duration(it.given_at + SESSION_SECONDS - time.time()), it.by, it.agent_sub,
                _quoted(it.run_id), _quoted(it.label), it.coverage.text,
            ],
            display.allowance_fields,
            "Nothing is allowed for a session.",
        )  # fmt: skip


@app.command()
@_consent_id_argument
def end(consent_id: str) -> None:
    """End an allowance, a prompt, an approval that is not used yet, or a denial that stands."""
    refuse_inside_agent()
    consent_id, who = consent_id.strip().lower(), _answerer()
    with _broker() as broker:
        if had_allowance := end_allowance(broker, consent_id, who):
            say("ended the allowance")
        try:
            say(_ENDED[end_answer(broker, consent_id, who).state])
        except NoSuchPrompt:
            if not had_allowance:
                raise InputError(
                    "nothing stands under that id; see `grantgate consent allowances` and `consent list --answered`"
                ) from None


@app.command()
@_operator_filter_option
@json_option
def watch(operator: str | None, as_json: bool) -> None:
    """Show each prompt as it comes. On a terminal, ask for its answer."""
    refuse_inside_agent()
    asks = sys.stdin.isatty() and sys.stdout.isatty() and not as_json
    shown: set[str] = set()
    who, kept_up = _answerer(), time.monotonic()
    with _broker() as broker:
        note("Waiting for prompts. Ctrl-C stops.")
        while True:
            if time.monotonic() - kept_up > _UPKEEP_SECONDS:
                withdraw_stopped(broker, locate(os.environ), refreshes=False)
                kept_up = time.monotonic()
            pending = [it for it in _pending(broker, operator) if may_see(who, it)]
            for prompt, arguments in _with_arguments(broker, [it for it in pending if it.consent_id not in shown]):
                _show(prompt, arguments)
                if asks and not _ask(broker, prompt):
                    return
                say()
                sys.stdout.flush()
            shown = {prompt.consent_id for prompt in pending}
            time.sleep(_POLL_SECONDS)


def _ask(broker: Broker, prompt: Prompt) -> bool:
    """False at the end of the input."""
    if not (choices := choices_for(prompt, _answerer())):
        say(f"only an operator can answer this; set {environment.OPERATOR_TOKEN} to your token")
        return True
    menu = ", ".join(f"[{key}] {it.replace('_', ' ')}" for key, it in _KEYS.items() if it in choices)
    sys.stdout.flush()
    time.sleep(_READING_SECONDS)
    while True:
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        print(f"{menu}, [n] next: ", end="", flush=True)
        try:
            while not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
                broker.find(prompt.consent_id)
            if not (line := os.read(sys.stdin.fileno(), 1024)):
                return False
            typed = line.decode(errors="replace").strip().lower()
            if typed not in ("n", "next"):
                _answer(broker, prompt, _KEYS.get(typed) or parse_choice(typed))
        except (InputError, MayNotAnswer) as error:
            say(str(error))
            continue
        except (AlreadyAnswered, NoSuchPrompt) as error:
            say()
            say(str(error) if isinstance(error, AlreadyAnswered) else "it timed out or was withdrawn")
        return True
