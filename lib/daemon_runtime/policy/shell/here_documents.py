"""Where a here-document ends, by bash's rules."""

import re

from msgspec import Struct

from daemon_runtime.policy.shell.commands import Unknowable
from daemon_runtime.policy.shell.words import WORD_END

_MOST_DOCUMENTS = 100

OPENING = re.compile(rf"""<<(-?)[ \t]*+(?:'([\w .-]++)'|"([\w .-]++)"|(\\?)(\w[\w.-]*+)){WORD_END}""")


class HereDocument(Struct, frozen=True):
    delimiter: str
    strips_tabs: bool
    expands: bool

    @classmethod
    def opened_by(cls, opening: re.Match[str]) -> "HereDocument":
        return cls(opening[2] or opening[3] or opening[5], bool(opening[1]), opening[4] == "")

    def _line_start(self) -> str:
        return ("^\t*" if self.strips_tabs else "^") + re.escape(self.delimiter)

    def last_line(self, text: str, start: int) -> re.Match[str] | None:
        return re.compile(self._line_start() + "$", re.MULTILINE).search(text, start)

    def read(self, text: str, start: int, *, in_substitution: bool) -> tuple[str, int]:
        """The body that begins at `start`, with continued lines joined, and where its last line ends."""
        if not (last := self.last_line(text, start)):
            raise Unknowable("a here-document never ends; close it with a line that holds only its delimiter")
        written = text[start : last.start()]
        body = re.sub(r"(\\\\)|\\\n", r"\1", written) if self.expands else written
        # Inside a substitution, bash also ends it at a line that starts with the delimiter and holds a parenthesis.
        early_end = self._line_start() + (r"(?:$|.*\))" if in_substitution else "$")
        if re.search(early_end, body, re.MULTILINE) or (self.expands and written.endswith("\\\n")):
            raise Unknowable("it is unclear where a here-document ends; quote its delimiter, and choose a rarer one")
        return body, last.end()


def without_here_documents(text: str) -> str:
    """Text of the same length, in which each is a plain redirection, since the grammar fails on many ordinary ones.

    This is a guess, blind to quotes. The parser reads the real text, so a wrong guess at worst makes a line unknown.
    """
    text = text.replace("<<<", "<  ")
    at = 0
    for _ in range(_MOST_DOCUMENTS):
        if not (opening := OPENING.search(text, at)):
            break
        at, start = opening.end(), text.find("\n", opening.end()) + 1
        if start and (last := HereDocument.opened_by(opening).last_line(text, start)):
            redirection, body = "<".ljust(len(opening[0]), "_"), " " * (last.end() - start)
            text = text[: opening.start()] + redirection + text[at:start] + body + text[last.end() :]
    return text
