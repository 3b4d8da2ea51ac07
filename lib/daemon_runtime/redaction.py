"""Masks secrets in what we record or show: by the key that holds a value, and by the value's shape."""

import re
from functools import cache, lru_cache
from itertools import islice
from typing import Any

from daemon_runtime.exact_json import canonical

MASK = "[redacted]"
CUT = "…"
SUMMARY_BYTES = 512

_SENSITIVE_PARTS = (
    "password", "passwd", "passphrase", "passcode", "secret", "token", "credential", "authorization", "cookie",
    "mnemonic", "seedphrase", "recoveryphrase", "apikey", "accesskey", "privatekey", "privkey", "signingkey",
    "encryptionkey", "masterkey", "sshkey", "licensekey", "sessionkey", "sessionid", "cardnumber", "creditcard",
    "connectionstring",
)  # fmt: skip
# Too short to look for inside other words: `pin` is in `shipping`, `auth` in `author`.
_SENSITIVE_WORDS = frozenset(
    [
        "auth",
        "bearer",
        "cvc",
        "cvv",
        "dsn",
        "jwt",
        "otp",
        "pass",
        "pin",
        "pwd",
        "seed",
        "sig",
        "ssn",
        "totp",
        "wif",
        "xprv",
    ]
)
_TOKEN_COUNTS = r"(max|min|num|total|input|output)\w*tokens|token(count|limit)"

# Each shape below holds one of these, so most text is cleared by this one quick search.
_could_hold_secret = re.compile(r"[:=]|--|[\w+/.-]{14}|(?i:bearer|basic) ").search

# (characters of a string, items of a container, depth), tried in turn until the summary fits.
_BUDGETS = ((SUMMARY_BYTES, 32, 4), (96, 16, 3), (40, 8, 2), (20, 8, 1), (8, 3, 1), (0, 0, 1))
# A secret that straddles a cut must still be seen whole enough to match its shape.
_LOOKAHEAD = 256
_MOST_VALUES = 256


@lru_cache(maxsize=2048)
def is_sensitive(key: str) -> bool:
    """Whether a key names a secret, in any case style."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key)]
    joined = "".join(words)
    if re.fullmatch(_TOKEN_COUNTS, joined):
        return False
    return any(part in joined for part in _SENSITIVE_PARTS) or not _SENSITIVE_WORDS.isdisjoint([*words, joined])


@cache
def _shapes() -> tuple[re.Pattern[str], re.Pattern[str], re.Pattern[str]]:
    known = re.compile(
        r"-----BEGIN [A-Z ]*PRIVATE KEY[\s\S]*"
        r"|(?<=://)[^\s/@:]*:[^\s/]+(?=@)"
        r"|\b(?i:bearer) +[\w.~+/=-]{6,}|\b(?i:basic) +(?=[a-z]*[A-Z0-9+/=])[A-Za-z0-9+/=]{12,}"
        r"|\beyJ[\w-]{6,}\.[\w.-]{6,}"
        r"|(?<![A-Za-z0-9])(?:[sr]k[-_]|gh[opsur]_|github_pat_|glpat-|xox[a-z]-|npm_|hf_|whsec_|AIza|ya29\.)[\w.-]{11,}"
        r"|\bA[KS]IA[A-Z0-9]{12,}"
    )
    label = re.compile(r"""(?<![\w-])(?:(--[\w-]{1,40}) +|([\w-]{1,60})\\?["']? *[:=] *)""")
    value = re.compile(r"""\\?"[^"]*"?|'[^']*'?|(?:(?i:bearer|basic|token) +)?[^\s&]+""")
    return known, label, value


def _mask_if_random(match: re.Match[str]) -> str:
    run = match[0]
    # Payees and commit ids look random, and are what an auditor came for.
    if re.fullmatch(r"[13][A-HJ-NP-Za-km-z1-9]{25,34}|0x[0-9a-fA-F]{40}|[0-9a-f]{40}", run):
        return run
    for piece in re.findall(r"[A-Za-z0-9]{16,}", run):
        mixed = not (piece.islower() or piece.isupper() or piece.isalpha() or piece.isdigit())
        if mixed or re.fullmatch(r"(0x)?[0-9a-fA-F]{32,}", piece):
            return MASK
    return run


def redact_text(text: str) -> str:
    """`text` with secret-shaped runs masked, and the values of `password=...`, `--token ...` and their like."""
    if not _could_hold_secret(text):
        return text
    known, label, value = _shapes()
    text = known.sub(MASK, text)
    kept, position = [], 0
    for found in label.finditer(text):
        if (
            found.start() >= position
            and is_sensitive(found[1] or found[2])
            and (secret := value.match(text, found.end()))
        ):
            kept += [text[position : found.end()], MASK]
            position = secret.end()
    return re.sub(r"[A-Za-z0-9+/_-]{24,}", _mask_if_random, "".join(kept) + text[position:])


def shorten(text: str, limit: int) -> str:
    """`text` redacted, and cut to `limit` characters."""
    if len(text) <= limit:
        return redact_text(text)
    return redact_text(text[: limit + _LOOKAHEAD])[:limit] + CUT


def _names_secret(label: object) -> bool:
    return type(label) is str and len(label) < 64 and is_sensitive(label)


def _hides(holder: dict[str, Any], key: str) -> bool:
    # Also {"name": "Authorization", "value": ...}, as lists of headers and variables are written.
    return is_sensitive(key[:128]) or (key == "value" and _names_secret(holder.get("name", holder.get("key"))))


def mask_keys(value: Any) -> Any:
    """A whole copy with only the values of sensitive keys masked, for a person who must judge the call."""
    if isinstance(value, dict):
        return {key: MASK if _hides(value, key) else mask_keys(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [mask_keys(item) for item in value]
    return value


def _reduce(value: Any, characters: int, items: int, depth: int, allowance: list[int]) -> Any:
    if isinstance(value, str):
        return shorten(value, characters)
    if not isinstance(value, dict | list | tuple):
        return value
    allowance[0] -= min(len(value), items)
    if value and (depth == 0 or allowance[0] < 0):
        return CUT
    if isinstance(value, dict):
        fields = {
            shorten(key, max(characters, 40)): (
                MASK if _hides(value, key) else _reduce(item, characters, items, depth - 1, allowance)
            )
            for key, item in islice(value.items(), items)
        }
        return fields if len(value) <= items else {**fields, CUT: CUT}
    elements = [
        # Also ["--password", "..."] and ["Authorization", "..."].
        MASK if index and _names_secret(value[index - 1]) else _reduce(item, characters, items, depth - 1, allowance)
        for index, item in enumerate(value[:items])
    ]
    return elements if len(value) <= items else [*elements, CUT]


def summarize(arguments: dict[str, Any], encoded: bytes) -> str:
    """Redacted JSON of at most SUMMARY_BYTES, with CUT wherever something is left out.

    `encoded` is `canonical(arguments)`. The work is bounded, however large the arguments are.
    """
    if len(encoded) <= SUMMARY_BYTES:
        for key, value in arguments.items():
            kind = type(value)
            if not _is_plain(key) or (_could_hold_secret(value) if kind is str else kind is not int):
                break
        else:
            return encoded.decode()
    for characters, items, depth in _BUDGETS:
        summary = canonical(_reduce(arguments, characters, items, depth, [_MOST_VALUES]))
        if len(summary) <= SUMMARY_BYTES:
            break
    return summary.decode()


@lru_cache(maxsize=2048)
def _is_plain(key: str) -> bool:
    return key != "value" and not is_sensitive(key) and redact_text(key) == key
