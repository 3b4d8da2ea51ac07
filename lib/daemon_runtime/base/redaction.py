"""Masks secrets in what we record or show: by the key that holds a value, and by the value's shape."""

import re
from functools import cache, lru_cache
from itertools import islice
from typing import Any

from daemon_runtime.base.exact_json import canonical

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

# Each shape below holds one of these, so most short text is cleared by this one search.
_could_hold_secret = re.compile(r"[:=]|--|[\w+/.-]{14}|(?i:bearer|basic) ").search

# (characters of a string, items of a container, depth), tried in turn until the summary fits.
_BUDGETS = ((SUMMARY_BYTES, 32, 4), (96, 16, 3), (40, 8, 2), (20, 8, 1), (8, 3, 1), (0, 0, 1))
# A word that straddles a cut is read to its end, up to this far, since its shape may show only there.
_LOOKAHEAD = 256
_MOST_VALUES = 256
_LONGEST_KEY = 40


@lru_cache(maxsize=2048)
def is_sensitive(key: str) -> bool:
    """Whether a key names a secret, in any case style."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key)]
    joined = "".join(words)
    if re.fullmatch(_TOKEN_COUNTS, joined):
        return False
    return any(part in joined for part in _SENSITIVE_PARTS) or not _SENSITIVE_WORDS.isdisjoint([*words, joined])


class _Shapes:
    """Python tries a pattern at every character, so each is kept behind a quicker test, or starts with a literal."""

    def __init__(self) -> None:
        self.private_key = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY[\s\S]*")
        self.url_user = re.compile(r"(?<=://)[^\s/@:]*:[^\s/]+(?=@)")
        self.scheme = re.compile(
            r"\b(?i:bearer) +[\w.~+/=-]{6,}|\b(?i:basic) +(?=[a-z]*[A-Z0-9+/=])[A-Za-z0-9+/=]{12,}"
        )
        self.flag = re.compile(r"--([\w-]{1,40}) +")
        self.separator = re.compile(r"[:=] *")
        self.label_backwards = re.compile(r""" *["']?\\?([\w-]+)""")
        self.value = re.compile(r"""\\?"[^"]*"?|'[^']*'?|(?:(?i:bearer|basic|token) +)?[^\s&]+""")
        self.long_word = re.compile(r"[A-Za-z0-9_+/.-]{14,}")
        self.prefixed = re.compile(
            r"(?<![A-Za-z0-9])(?:(?:[sr]k[-_]|gh[opsur]_|github_pat_|glpat-|xox[a-z]-|npm_|hf_|whsec_|AIza|ya29\.).{11,}"
            r"|A[KS]IA[A-Z0-9]{12,}|eyJ[\w-]{6,}\..{6,})"
        )
        self.unbroken = re.compile(r"[A-Za-z0-9]{16,}")
        # Payees and commit ids look random, and are what an auditor came for.
        self.public = re.compile(r"[13][A-HJ-NP-Za-km-z1-9]{25,34}|0x[0-9a-fA-F]{40}|[0-9a-f]{40}")
        self.hexadecimal = re.compile(r"(0x)?[0-9a-fA-F]{32,}")

    def mask_labelled(self, text: str) -> str:
        """The values of `password=...`, `"token": ...`, `--secret ...` and their like."""
        starts = [flag.end() for flag in self.flag.finditer(text) if is_sensitive(flag[1])] if "--" in text else []
        for separator in self.separator.finditer(text):
            before = text[max(separator.start() - 64, 0) : separator.start()]
            if (label := self.label_backwards.match(before[::-1])) and is_sensitive(label[1][::-1]):
                starts.append(separator.end())
        kept, position = [], 0
        for start in sorted(starts):
            if start >= position and (secret := self.value.match(text, start)):
                kept += [text[position:start], MASK]
                position = secret.end()
        return "".join(kept) + text[position:]

    def mask_word(self, match: re.Match[str]) -> str:
        word = match[0]
        if len(word) >= 24:
            for piece in self.unbroken.findall(word):
                mixed = not (piece.islower() or piece.isupper() or piece.isalpha() or piece.isdigit())
                if (mixed or self.hexadecimal.fullmatch(piece)) and not self.public.fullmatch(piece):
                    return MASK
        return self.prefixed.sub(MASK, word)


_shapes = cache(_Shapes)


def redact_text(text: str) -> str:
    """`text` with all that is shaped or labelled like a secret masked."""
    if not _could_hold_secret(text):
        return text
    shapes, lower = _shapes(), text.lower()
    if "-----begin" in lower:
        text = shapes.private_key.sub(MASK, text)
    if "@" in text:
        text = shapes.url_user.sub(MASK, text)
    if "bearer " in lower or "basic " in lower:
        text = shapes.scheme.sub(MASK, text)
    return shapes.long_word.sub(shapes.mask_word, shapes.mask_labelled(text))


def shorten(text: str, limit: int) -> str:
    """`text` redacted, and cut to `limit` characters."""
    if len(text) <= limit:
        return redact_text(text)
    word_end = text.find(" ", limit, limit + _LOOKAHEAD)
    return redact_text(text[: word_end if word_end > 0 else limit + _LOOKAHEAD])[:limit] + CUT


def _names_secret(label: object) -> bool:
    return type(label) is str and len(label) < 64 and is_sensitive(label)


def _hides(holder: dict[str, Any], key: str) -> bool:
    # Also {"name": "Authorization", "value": ...}, as lists of headers and variables are written.
    return is_sensitive(key[:128]) or (key == "value" and _names_secret(holder.get("name", holder.get("key"))))


def mask_keys(value: Any) -> Any:
    """A whole copy with only the values of sensitive keys masked, for a person who must judge the call."""
    if isinstance(value, dict):
        return {key: MASK if _hides(value, key) else mask_keys(item) for key, item in value.items()}
    if isinstance(value, list):
        return [mask_keys(item) for item in value]
    return value


def _reduce(value: Any, characters: int, items: int, depth: int, allowance: list[int]) -> Any:
    kind = type(value)
    if kind is str:
        return shorten(value, characters)
    if kind is not dict and kind is not list:
        return value
    allowance[0] -= min(len(value), items)
    if value and (depth == 0 or allowance[0] < 0):
        return CUT
    if kind is dict:
        fields = {}
        for key, item in islice(value.items(), items):
            plain = len(key) <= _LONGEST_KEY and _is_plain(key)
            kept = _reduce(item, characters, items, depth - 1, allowance) if plain or not _hides(value, key) else MASK
            fields[key if plain else shorten(key, max(characters, _LONGEST_KEY))] = kept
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
    fits = len(encoded) <= SUMMARY_BYTES
    if fits:
        for key, value in arguments.items():
            kind = type(value)
            if not _is_plain(key) or (_could_hold_secret(value) if kind is str else kind is not int):
                break
        else:
            return encoded.decode()
    for characters, items, depth in _BUDGETS if fits else _BUDGETS[1:]:
        summary = canonical(_reduce(arguments, characters, items, depth, [_MOST_VALUES]))
        if len(summary) <= SUMMARY_BYTES:
            break
    return summary.decode()


@lru_cache(maxsize=2048)
def _is_plain(key: str) -> bool:
    return key != "value" and not is_sensitive(key) and redact_text(key) == key
