"""What the terminal, the API and the console show of a prompt."""

from typing import Any

import msgspec
from msgspec.structs import asdict

from daemon_runtime.admin.prompts.answering import choices_for
from daemon_runtime.base import exact_json
from daemon_runtime.base.timestamps import format_time
from daemon_runtime.consent.broker import Broker, Prompt

_SHORT_VALUE = 120
# Indenting deeply nested values makes them up to 200 times as long.
_MOST_INDENTED_BYTES = 64 * 1024


def prompt_fields(prompt: Prompt) -> dict[str, Any]:
    times = {"created_at": format_time(prompt.created_at), "expires_at": format_time(prompt.expires_at)}
    return asdict(prompt) | times | {"decisions": choices_for(prompt)}


def arguments_of(broker: Broker, prompt: Prompt) -> dict[str, Any] | None:
    """None once the prompt has ended."""
    text = broker.arguments(prompt.consent_id)
    return None if text is None else dict(exact_json.decode(text))


def shortest_first(arguments: dict[str, Any]) -> list[tuple[str, str]]:
    """Each argument's name, and its value as indented JSON. A padded one cannot push the others out of sight."""
    encoded = {name: exact_json.encode(value) for name, value in arguments.items()}
    indent = 2 if sum(map(len, encoded.values())) <= _MOST_INDENTED_BYTES else 0
    texts = ((name, msgspec.json.format(value, indent=indent).decode()) for name, value in encoded.items())
    return sorted(texts, key=lambda pair: max(len(pair[0]) + len(pair[1]), _SHORT_VALUE))
