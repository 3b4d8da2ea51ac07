import os
import select
import sys
import termios
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Annotated, Any

import typer

from daemon_runtime.admin.prompts.answering import answer_prompt, choices_for, parse_choice
from daemon_runtime.admin.prompts.display import arguments_of, prompt_fields, shortest_first
from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import InputError
from daemon_runtime.consent.broker import AlreadyAnswered, Broker, Choice, NoSuchPrompt, Prompt
from daemon_runtime.identity.claim import operator_name
from daemon_runtime.store.location import locate
from grantgate.shell import JsonFlag, emit, new_app, note, print_listing, refuse_inside_agent, say

app = new_app("See and answer the prompts of calls that wait for a person.", group=True)

ConsentId = Annotated[str, typer.Argument(metavar="CONSENT_ID", help="As `consent list` shows it.")]
OperatorFilter = Annotated[str | None, typer.Option("--operator", help="Only this operator's prompts.")]

_POLL_SECONDS = 0.025
# What is typed this soon after a prompt appears was meant for the one before.
_READING_SECONDS = 0.4
_LISTED_CHARACTERS = 160
_KEYS: dict[str, Choice] = {"a": "allow", "s": "allow_for_session", "d": "deny", "f": "deny_forever"}
_DONE: dict[Choice, str] = {
    "allow": "allowed this call of {}",
    "allow_for_session": "allowed {} for the rest of this run, up to an hour",
    "deny": "denied this call of {}",
    "deny_forever": "denied {} for good",
}


def _broker() -> closing[Broker]:
    return closing(Broker.open(locate(os.environ)))


def _with_arguments(broker: Broker, prompts: list[Prompt]) -> Iterator[tuple[Prompt, dict[str, Any]]]:
    return ((prompt, found) for prompt in prompts if (found := arguments_of(broker, prompt)) is not None)


def _pending(broker: Broker, operator: str | None) -> list[Prompt]:
    return [prompt for prompt in broker.pending() if operator in (None, prompt.operator)]


def _left(prompt: Prompt) -> str:
    return f"{max(prompt.expires_at - time.time(), 0):.0f}s"


def _quoted(name: str) -> str:
    """A name with spaces or punctuation could pass for several columns, or for a name and its value."""
    plain = name and all(character.isalnum() or character in "_-.:/@" for character in name)
    return name if plain else exact_json.encode(name).decode()


def _fields(prompt: Prompt, arguments: dict[str, Any]) -> dict[str, Any]:
    return prompt_fields(prompt) | {"arguments": arguments}


def _show(prompt: Prompt, arguments: dict[str, Any]) -> None:
    emit([_fields(prompt, arguments)])
    say(f"prompt {prompt.consent_id}")
    # On a terminal it is the top that scrolls away.
    for name, value in reversed(shortest_first(dict(reversed(arguments.items())))):
        for line in f"{_quoted(name)} = {value}".split("\n"):
            say(f"    {line}")
    say(f"  tool:     {_quoted(prompt.label)}{'  (its server asks)' if prompt.asked_by == 'server' else ''}")
    say(f"  agent:    {prompt.agent_sub or '-'}")
    say(f"  operator: {prompt.operator}")
    say(f"  left:     {_left(prompt)}")


def _row(prompt: Prompt, arguments: dict[str, Any]) -> list[object]:
    text = exact_json.encode(arguments).decode()
    if len(text) > _LISTED_CHARACTERS:
        text = f"({len(text):,} characters; see `grantgate consent show {prompt.consent_id}`)"
    return [prompt.consent_id, _left(prompt), prompt.operator, prompt.agent_sub, _quoted(prompt.label), text]


def _answer(broker: Broker, prompt: Prompt, choice: Choice) -> None:
    row = answer_prompt(broker, locate(os.environ), prompt, choice, operator_name())
    undo = f"; to undo that, run `grantgate acl remove {row}`" if row else ""
    say(_DONE[choice].format(_quoted(prompt.label)) + undo)


@app.command("list")
def list_(operator: OperatorFilter = None, as_json: JsonFlag = False) -> None:
    """List the pending prompts, oldest first."""
    with _broker() as broker:
        prompts = _with_arguments(broker, _pending(broker, operator))
        headings = ["consent id", "left", "operator", "agent", "tool", "arguments"]
        print_listing(prompts, headings, lambda it: _row(*it), lambda it: _fields(*it), "No prompt is pending.")


@app.command()
def show(consent_id: ConsentId, as_json: JsonFlag = False) -> None:
    """Show one prompt, with its whole arguments."""
    with _broker() as broker:
        for prompt, arguments in _with_arguments(broker, [broker.find(consent_id.strip().lower())]):
            _show(prompt, arguments)


@app.command()
def decide(
    consent_id: ConsentId,
    answer: Annotated[str, typer.Argument(metavar="ANSWER", help="allow, allow-session, deny or deny-forever.")],
) -> None:
    """Answer one prompt. The first answer stands."""
    refuse_inside_agent()
    choice = parse_choice(answer)
    with _broker() as broker:
        _answer(broker, broker.find(consent_id.strip().lower()), choice)


@app.command()
def watch(operator: OperatorFilter = None, as_json: JsonFlag = False) -> None:
    """Show each prompt as it comes. On a terminal, ask for its answer."""
    refuse_inside_agent()
    asks = sys.stdin.isatty() and sys.stdout.isatty() and not as_json
    shown: set[Prompt] = set()
    with _broker() as broker:
        note("Waiting for prompts. Ctrl-C stops.")
        while True:
            pending = _pending(broker, operator)
            for prompt, arguments in _with_arguments(broker, [it for it in pending if it not in shown]):
                _show(prompt, arguments)
                if asks and not _ask(broker, prompt):
                    return
                say()
                sys.stdout.flush()
            shown = set(pending)
            time.sleep(_POLL_SECONDS)


def _ask(broker: Broker, prompt: Prompt) -> bool:
    """False at the end of the input."""
    menu = ", ".join(f"[{key}] {it.replace('_', ' ')}" for key, it in _KEYS.items() if it in choices_for(prompt))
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
        except InputError as error:
            say(str(error))
            continue
        except (AlreadyAnswered, NoSuchPrompt) as error:
            say()
            say(str(error) if isinstance(error, AlreadyAnswered) else "it timed out or was withdrawn")
        return True
