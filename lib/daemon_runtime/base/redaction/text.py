"""Masks the secrets in a text, and nothing around them."""

from collections.abc import Callable, Iterable, Sequence

from ahocorasick_rs import BytesAhoCorasick, Implementation

from daemon_runtime.base.redaction import calls, commands, labels, prose, seed_phrases, shapes, urls
from daemon_runtime.base.redaction.names import ALPHANUMERIC, DIGITS, LOWER, STEMS
from daemon_runtime.base.redaction.values import Span

MASK = "[redacted]"
CUT = "…"
# Text is read this far past a cut, since a secret that straddles it may show its name or its shape only there.
CONTEXT = 256
# A shorter word of letters and digits is no secret by itself.
SHORTEST_SHAPE = 14

# It takes the text, and the places in it to look at, roughly in order.
Finder = Callable[[str, Sequence[int]], Iterable[Span]]
# A finder looks only where one of its cues begins. In a cue, case does not count, and a digit stands for any digit.
CUES: dict[Finder, Iterable[str]] = {
    labels.labelled: STEMS,
    labels.in_manifests: ["kind: Secret"],
    prose.after_users: prose.PAIR_CUES,
    calls.in_calls: calls.CUES,
    commands.in_commands: commands.CUES,
    urls.in_user_parts: ["@"],
    urls.in_paths: urls.PATH_CUES,
    shapes.vendor_tokens: shapes.PREFIXES,
    shapes.marked_shapes: shapes.MARKS,
    shapes.card_numbers: shapes.CARD_CUES,
}
_FOLDED = bytes.maketrans((LOWER.upper() + DIGITS).encode(), (LOWER + "0" * 10).encode())
_FINDERS, _LITERALS = zip(
    *((finder, cue) for finder, cues in CUES.items() for cue in {it.encode().translate(_FOLDED) for it in cues}),
    strict=True,
)
_find_cues = BytesAhoCorasick(_LITERALS, implementation=Implementation.DFA).find_matches_as_indexes
_ALPHANUMERIC = bytes.maketrans(ALPHANUMERIC.encode(), b"x" * 62)
_RUN = b"x" * shapes.SHORTEST_RUN


def find_secrets(text: str, is_fact: bool = False) -> list[Span]:
    """Their spans, in order; they may overlap. With `is_fact`, nothing is taken for a secret by its looks alone."""
    if (length := len(text)) < SHORTEST_SHAPE and text.isalnum():
        return []
    raw = text.encode("ascii", "replace")  # Of the same length in either case, which other alphabets are not.
    spans: list[Span] = []
    if found := _find_cues(raw.translate(_FOLDED), True):
        places: dict[Finder, list[int]] = {}
        for cue, start, _ in found:
            places.setdefault(_FINDERS[cue], []).append(start)
        if is_fact:
            places.pop(shapes.card_numbers, None)
        text = raw.decode()
        for finder, starts in places.items():
            spans += finder(text, starts)
    if length >= shapes.SHORTEST_RANDOM:
        runs = raw.translate(_ALPHANUMERIC)
        if (at := runs.find(_RUN)) >= 0:
            starts = [at]
            while (at := runs.find(_RUN, at + len(_RUN))) >= 0:
                starts.append(at)
            spans += shapes.random_words(raw.decode(), starts, is_fact)
        if length >= seed_phrases.SHORTEST:
            spans += seed_phrases.find(raw)
    spans.sort()
    return spans


def masked_part(text: str, start: int, end: int, is_fact: bool = False) -> tuple[str, bool]:
    """`text[start:end]` with its secrets masked, and whether it had any."""
    offset = max(start - CONTEXT, 0)
    spans = [(first + offset, last + offset) for first, last in find_secrets(text[offset : end + CONTEXT], is_fact)]
    inside = [(first, last) for first, last in spans if last > start and first < end]
    return with_masks(text, inside, start, end), bool(inside)


def with_masks(text: str, spans: list[Span], start: int = 0, end: int | None = None) -> str:
    kept: list[str] = []
    for first, last in spans:
        if last > start:
            if first > start or not kept:
                kept += [text[start:first], MASK]
            start = last
    return "".join([*kept, text[start:end]])


def redact_text(text: str) -> str:
    return with_masks(text, find_secrets(text))


def shorten(text: str, limit: int) -> str:
    """`text` masked, and cut to `limit` characters."""
    masked = masked_part(text, 0, limit)[0]
    return masked if max(len(text), len(masked)) <= limit else masked[:limit] + CUT
