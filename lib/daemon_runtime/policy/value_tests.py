"""What each kind of constraint asks of one value.

Each test has two sides. `require` is strict, and is what permits. `excludes` says whether a value lies clearly
outside, which is what it takes to get past a deny or a request for consent. A value may do neither.
A reason never repeats a value, which may be a secret.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Protocol

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.exact_json import encode
from daemon_runtime.base.redaction import is_sensitive, shorten
from daemon_runtime.base.spelling import visible_form
from daemon_runtime.policy.calls import ResolvePath
from daemon_runtime.policy.fields import Number, Unmet, as_number
from daemon_runtime.policy.files import LONGEST_PATH, normalize

_SHOWN_VALUES = 5
# What parts the names in "a@x.org, Bob <b@x.org>" or "refs/heads/main".
_SEPARATORS = r"[\s,;:<>()\[\]{}\"'`/\\|=?&#]+"


class ValueTest(Protocol):
    wanted: str
    """What to send, as in "a number"."""

    def require(self, name: str, value: Any, resolve: ResolvePath) -> None:
        """Raises Unmet. `name` is the field that held the value."""

    def excludes(self, value: Any, resolve: ResolvePath) -> bool: ...


class Within:
    wanted = "a number"

    def __init__(self, low: Number, high: Number | None) -> None:
        self._low, self._high = low, high

    def require(self, name: str, value: Any, resolve: ResolvePath) -> None:
        number = value if type(value) is int else as_number(value)
        if number is None:
            raise Unmet(f"send `{name}` as a number")
        if self._high is not None and number > self._high:
            raise Unmet(f"`{name}` exceeds the maximum of {self._high}; send at most {self._high}")
        if number < self._low:
            raise Unmet(f"`{name}` is below the minimum of {self._low}; send at least {self._low}")

    def excludes(self, value: Any, resolve: ResolvePath) -> bool:
        if (number := as_number(value)) is None:
            return False
        if self._high is not None:
            return number > self._high
        # To some servers a negative amount is a large one, or a payment the other way.
        return number < self._low and not number < 0 < self._low


class OneOf:
    def __init__(self, key: str, listed: object) -> None:
        if not isinstance(listed, list) or any(_typed(item) is None for item in listed):
            raise InputError(f'`{key}` must be a list of strings, numbers or booleans, as in ["a", "b"]')
        self._key, self.listed, self._allowed = key, listed, frozenset(map(_typed, listed))
        if not listed:
            self.wanted = "a listed value, once the operator has listed one"
        elif is_sensitive(key):
            self.wanted = "a listed value"
        else:
            shown = ", ".join(shorten(encode(item).decode(), 70) for item in listed[:_SHOWN_VALUES])
            more = len(listed) - _SHOWN_VALUES
            self.wanted = f"one of {shown}" + (f" and {more} more" if more > 0 else "")

    def require(self, name: str, value: Any, resolve: ResolvePath) -> None:
        if type(value) is str and value in self._allowed:
            return
        if any(_typed(element) not in self._allowed for element in _elements(name, value)):
            raise Unmet(f"`{name}` is not in the grant's `{self._key}`; send {self.wanted}")

    def excludes(self, value: Any, resolve: ResolvePath) -> bool:
        return all(map(self._as_listed.clearly_lacks, _as_list(value)))

    @cached_property
    def _as_listed(self) -> "Listed":
        return Listed(self.listed)


class Listed:
    """Values, indexed so that a long list takes no longer to search than a short one."""

    def __init__(self, values: list[Any]) -> None:
        self._types = set(map(_json_type, values))
        self._exact = set(map(_typed, values))
        self._phrases = {_words(str(value)) for value in values}
        self._lengths = {len(phrase) for phrase in self._phrases if phrase}

    def clearly_lacks(self, value: object) -> bool:
        """It has the type of something listed, and neither is nor holds any of it in another spelling."""
        key = _typed(value)
        if key is None or key in self._exact or (self._types and _json_type(value) not in self._types):
            return False
        if not isinstance(value, str):
            return True
        words = _words(value)
        phrases = (words[at : at + length] for length in self._lengths for at in range(len(words)))
        return bool(words) and self._phrases.isdisjoint(phrases)


class Matching:
    wanted = "a string"

    def __init__(self, key: str, source: object) -> None:
        import re2  # linear in the input, unlike `re`; few grants need it

        if not isinstance(source, str):
            raise InputError(f"`{key}` must be a regular expression in a string")
        strict, generous = re2.Options(), re2.Options()
        strict.log_errors = generous.log_errors = generous.case_sensitive = False
        generous.dot_nl = True
        try:
            self._pattern, self._generous = re2.compile(source, strict), re2.compile(source, generous)
        except re2.error:
            raise InputError(
                f"`{key}` is not a valid pattern; use RE2 syntax, without backreferences or lookaround"
            ) from None
        self._shown = shorten(source, 200)

    def require(self, name: str, value: Any, resolve: ResolvePath) -> None:
        for element in _elements(name, value):
            if not isinstance(element, str):
                raise Unmet(f"send `{name}` as a string")
            if not self._pattern.fullmatch(element):
                raise Unmet(f"`{name}` does not match the pattern {self._shown}; send a value that does")

    def excludes(self, value: Any, resolve: ResolvePath) -> bool:
        return all(isinstance(it, str) and it.strip() and not self._may_match(it) for it in _as_list(value))

    def _may_match(self, text: str) -> bool:
        respaced = " ".join(unicodedata.normalize("NFKC", text).split())
        return any(map(self._generous.fullmatch, {text, respaced, *re.split(r"\s*[,;<>]\s*", respaced)}))


class Inside:
    wanted = "an absolute path"

    def __init__(self, key: str, folders: object) -> None:
        if not isinstance(folders, list) or not all(_is_absolute(folder) for folder in folders):
            raise InputError(f'`{key}` must be a list of absolute folders, as in ["/srv/data"]')
        self.folders: list[str] = folders
        self._shown = ", ".join(folders[:_SHOWN_VALUES]) or "a listed folder"

    def require(self, name: str, value: Any, resolve: ResolvePath) -> None:
        roots = tuple(_as_folder(root) for root in map(resolve, self.folders) if root)
        for path in _elements(name, value):
            if not _is_absolute(path):
                raise Unmet(f"send `{name}` as an absolute path, without `~`, inside {self._shown}")
            if not all((resolve(reading) + "/").startswith(roots) for reading in _readings(path)):
                raise Unmet(f"`{name}` leads outside the granted folders; send a path inside {self._shown}")

    def excludes(self, value: Any, resolve: ResolvePath) -> bool:
        """A folder above is not outside: a recursive tool reaches through it."""
        roots = {_as_folder(it).casefold() for root in self.folders for it in (root, resolve(root)) if it}
        for path in _as_list(value):
            if not _is_absolute(path) or any(character in path for character in "*?[{"):
                return False
            for reading in _readings(path):
                for spelling in (_as_folder(it).casefold() for it in (reading, resolve(reading))):
                    if any(spelling.startswith(root) or root.startswith(spelling) for root in roots):
                        return False
        return True


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) and value else [value]


def _elements(name: str, value: Any) -> Iterator[Any]:
    if not isinstance(value, list):
        yield value
    elif value:
        yield from value
    else:
        # Many tools read an empty list as "all of them".
        raise Unmet(f"`{name}` is an empty list; send at least one value")


def _typed(value: object) -> object:
    """A key under which `1`, `"1"` and `true` differ, and `1` and `1.0` do not. None for what cannot be listed."""
    if isinstance(value, str):
        return value
    return ("boolean", value) if isinstance(value, bool) else as_number(value)


def _json_type(value: object) -> type:
    return type(value) if isinstance(value, str | bool) else int


def _words(text: str) -> tuple[str, ...]:
    """Its parts, without case or what cannot be seen."""
    if text.isascii() and text.isalnum():
        return (text.lower(),)
    return tuple(
        filter(None, (visible_form(it).strip(".") for it in re.split(_SEPARATORS, unicodedata.normalize("NFKC", text))))
    )


def _as_folder(path: str) -> str:
    return path.rstrip("/") + "/"


def _is_absolute(path: object) -> bool:
    return isinstance(path, str) and path.startswith("/") and "\0" not in path and len(path) <= LONGEST_PATH


def _readings(path: str) -> set[str]:
    """The kernel takes `link/..` from the link's target. Node drops both names first, and may trim the path."""
    return {path, normalize(path), normalize(path.strip())}
