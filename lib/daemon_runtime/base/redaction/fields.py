"""What the keys of a call's arguments say of a value: its own key, and those beside it."""

from typing import Any

from daemon_runtime.base.redaction.names import (
    FACT,
    KEY,
    LIKELY,
    PASSWORD,
    PIN,
    POSSIBLE,
    SECRET,
    SENSITIVE,
    STORED,
    holds_a_secret,
    kind_of,
    pattern,
    words_in,
    words_of,
)  # fmt: skip
from daemon_runtime.base.redaction.values import is_secret

_VALUE_KEYS = ("value", "values", "val", "text", "content", "data", "input", "keys")
_NAME_KEYS = (
    "name", "key", "id", "field", "header", "label", "element", "selector", "variable", "var", "type", "placeholder",
    "locator", "xpath", "target", "setting", "parameter", "param", "property", "option", "path", "mount", "kind",
    "purpose",
)  # fmt: skip
# A key that holds a secret only beside a key with one of these words.
_BESIDE = {
    "key": (words_of("ssid"), PASSWORD),
    "community": (words_of("oid oids snmp version"), PASSWORD),
    "code": (words_of("phone mfa factor challenge totp otp verification"), PIN),
}
_SECRET_TYPES = words_of("securestring encrypted sensitive secret secret_text concealed")
_SECRET_FLAGS = words_of("secret sensitive masked secure secured encrypted concealed")
_PAYEES = words_of("to to_address toAddress payee recipient recipients destination")
_FILES = words_of("path file_path filePath filename")
# The words of a label that say what kind of thing it labels.
_CONTROLS = words_of("field input box textbox entry txt")
_MOST_NEIGHBOURS, _MOST_COLUMNS = 12, 40


def needs_neighbours(key: str) -> bool:
    return key.lower().endswith((*_VALUE_KEYS, *_BESIDE))


def kind_in(holder: dict[str, Any], key: str, outer: str) -> str:
    """What a key says of its value. All that lies inside a secret is one too, but for facts such as `username`."""
    kind, lower = kind_of(key), key[-64:].lower()
    if len(holder) <= _MOST_NEIGHBOURS:
        if lower.endswith(_VALUE_KEYS) and (labelled := _labelled_kind(holder, key, lower)):
            return labelled
        if lower in _BESIDE and any(not _BESIDE[lower][0].isdisjoint(words_in(other[:64])) for other in holder):
            return _BESIDE[lower][1]
        if lower == "key" and ("Bucket" in holder or "bucket" in holder):
            return FACT
        # {"settingKey": "theme", "settingValue": "dark"}
        if lower.endswith("key") and kind != SECRET and any(it.lower() == f"{lower[:-3]}value" for it in holder):
            return POSSIBLE
    return outer if outer in SENSITIVE and kind in ("", POSSIBLE) else kind


def _labelled_kind(holder: dict[str, Any], key: str, lower: str) -> str:
    """{"name": "Authorization", "value": ...}, as lists of headers, variables and form fields are written."""
    # The agent writes the neighbours too, and must not hide what it pays, sends or saves behind a label.
    if not _PAYEES.isdisjoint(holder):
        return ""
    is_saved = lower == "content" and not _FILES.isdisjoint(holder)
    for other, label in holder.items():
        name = other[-64:].lower()
        if is_saved and other not in _FILES:
            continue
        if label is True and lower.endswith("value") and name.removeprefix("is").lstrip("_") in _SECRET_FLAGS:
            return SECRET
        if other == key or type(label) is not str or len(label) > 128 or not name.endswith(_NAME_KEYS):
            continue
        is_whole_file = lower.endswith(("content", "text")) and name.endswith(("path", "filename", "file_name"))
        is_typed = lower != "text" and name.endswith(("type", "kind")) and label.lower() in _SECRET_TYPES
        is_stored = is_typed or name.startswith("secret")
        if is_stored or (
            name.endswith(("path", "mount")) and label.startswith(("secret/", "kv/")) and not is_whole_file
        ):
            return SECRET
        if is_whole_file and holds_a_secret(label) and type(holder[key]) is str and len(holder[key][:512].split()) == 1:
            return SECRET
        # A page may have the title `Password rules`, and its content is no secret for that.
        if is_whole_file or (lower.endswith(("content", "data")) and " " in label):
            continue
        if (kind := kind_of(_subject(label))) in SENSITIVE:
            is_text = lower in ("text", "content") and kind in (LIKELY, STORED)
            return KEY if is_text else SECRET if kind == STORED else kind
    return ""


def _subject(label: str) -> str:
    """The `Password` of `Password field on the login form`."""
    words = words_in(pattern(r" (?:on|in|for|of) ").split(label)[0])
    while words and words[-1] in _CONTROLS:
        words.pop()
    words = words[words[:1] == ["input"] and label[5:6] in "#.[" :]
    return "_".join(words).upper() if label.isupper() else "_".join(words)


def second_kind(first: object, outer: str) -> str:
    """Of a list of two: ["Authorization", ...], or {"auth": ["ada", ...]}."""
    if type(first) is not str or len(first) > 64:
        return ""
    if outer == LIKELY and first.islower() and not is_secret(LIKELY, first):
        return PASSWORD
    # It may as well be a list of two names.
    return LIKELY if not outer and "=" not in first and " " not in first and kind_of(first) in SENSITIVE else ""


def secret_columns(header: list[Any]) -> dict[int, str]:
    """The kinds of a sheet's columns. A first row that begins with such a name is a pair, and no header."""
    if len(header) > _MOST_COLUMNS or not all(type(it) is str and it[:1].isalpha() for it in header):
        return {}
    kinds = {index: kind for index, name in enumerate(header) if (kind := kind_of(name)) in SENSITIVE}
    return {} if 0 in kinds and len(header) == 2 else kinds


def is_secret_value(kind: str, value: object) -> bool:
    if kind in ("", FACT) or value is None or type(value) is bool:
        return False
    # A chip's pin is a small number, and never a string.
    return (kind == PIN and type(value) is str and value.isdigit()) or is_secret(kind, str(value)[:512])
