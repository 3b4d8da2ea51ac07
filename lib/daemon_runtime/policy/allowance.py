"""What "allow for session" covers: never another payee, a larger amount, or another reason to ask.

A payee may go by any name. So every argument of a server's tool binds, except those that are known to be free.
"""

import re
from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import Any

from msgspec import Struct

from daemon_runtime.base.exact_json import digest
from daemon_runtime.base.redaction import MASK, shorten
from daemon_runtime.base.redaction.names import words_of
from daemon_runtime.policy.fields import as_number

PAYEE_WORDS = words_of("to payee payees recipient recipients receiver beneficiary destination dest")
AMOUNT_WORDS = words_of("amount amounts amt sats msats satoshis cents wei lamports quantity qty total")
_MOVING_ARGUMENTS = words_of("account address iban wallet invoice merchant vendor cc bcc price fee currency value")
_MOVING_ARGUMENTS |= PAYEE_WORDS | AMOUNT_WORDS
_PAYING_TOOLS = words_of("pay payment payout transfer wire withdraw swap buy sell trade order refund charge sign")
# Not `memo` or `reference`: an exchange or a bank tells its customers apart by them.
_NOTES = words_of("note notes description comment reason subject title idempotency_key")
# Notes in a letter; but where money moves, they may be the transaction itself.
_LETTER = words_of("body text message")
# What a call that moves nothing writes, or looks for.
_CONTENT = words_of("content contents path file_path query pattern search limit offset page cursor")
# JSON or a form, which may hold a payee out of our sight.
_ENCODED = re.compile(r"""\s*+\[?\s*+\{\s*+"|\w{1,64}=\S*+$""")
# A smaller one of these is another account, or a worse deal.
_NO_AMOUNT_WORDS = words_of("min minimum id number account address out") | PAYEE_WORDS
_MOST_AMOUNTS = 64


def words_in(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name[-128:])}


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each value with the nearest name above it."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield key, None
            yield from _leaves(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, name)
    else:
        yield name, value


def _without_amounts(value: Any, name: str, amounts: list[tuple[str, Decimal]]) -> Any:
    if isinstance(value, dict):
        return {key: _without_amounts(value[key], key, amounts) for key in sorted(value)}
    number, words = as_number(value), words_in(name)
    if isinstance(value, list):
        return [_without_amounts(item, name, amounts) for item in value]
    if number is None or number < 0 or len(amounts) == _MOST_AMOUNTS:
        return value
    # Zero often means "all", or "no limit".
    if not number or words.isdisjoint(AMOUNT_WORDS) or not words.isdisjoint(_NO_AMOUNT_WORDS):
        return value
    amounts.append((name, Decimal(number)))
    return 1


class Coverage(Struct, frozen=True):
    why: tuple[str, ...]
    same: str
    """A digest of the arguments that bind, less their amounts."""
    most: tuple[Decimal, ...]
    text: str
    """For people."""

    @classmethod
    def of(
        cls, tool: str, shown: dict[str, Any], checked: Collection[str], why: tuple[str, ...], folder: str = "",
        *, is_builtin: bool = False,
    ) -> "Coverage | None":  # fmt: skip
        """`shown` are the arguments as a person sees them. None if one that would bind is masked."""
        leaves, tool_words = list(_leaves(shown, "")), words_in(tool)
        words = {word for name in {name for name, _ in leaves} for word in words_in(name)}
        pays = bool(tool_words & _PAYING_TOOLS or words & AMOUNT_WORDS)
        pays = pays or any(isinstance(value, str) and _ENCODED.match(value) for _, value in leaves)
        moving = pays or "send" in tool_words or bool(words & _MOVING_ARGUMENTS)
        notes = _NOTES if pays else _NOTES | _LETTER

        def is_free(name: str, value: Any) -> bool:
            if not moving and (is_builtin or (name in _CONTENT and isinstance(value, str | int))):
                return True
            return name in notes and isinstance(value, str)

        bound = {name: value for name, value in shown.items() if name in checked or not is_free(name, value)}
        if any(value == MASK for _, value in _leaves(bound, "")):
            return None
        amounts: list[tuple[str, Decimal]] = []
        same = digest([moving, pays, folder if bound else "", _without_amounts(bound, "", amounts)])
        capped = [f"`{name}` up to {most}" for name, most in amounts]
        parts = [f"the same `{name}`" for name in bound if name not in dict(amounts)] + capped
        free = [f"`{name}`" for name in shown if name not in bound]
        if is_builtin and not moving:
            rest = f"any {'other ' if parts else ''}arguments that name no payee or amount"
        else:
            rest = f"any {' and '.join(free)}" if free else "nothing else but notes"
        text = shorten(", ".join([*parts, f"and {rest}" if parts else rest]), 1000)
        return cls(why, same, tuple(most for _, most in amounts), f"later calls in this run with {text}")

    def covers(self, later: "Coverage") -> bool:
        alike = self.same == later.same and len(self.most) == len(later.most) and set(later.why) <= set(self.why)
        return alike and all(amount <= most for amount, most in zip(later.most, self.most, strict=True))
