"""What a command line would do, as far as that can be known before it runs."""

from typing import Literal

from msgspec import Struct

from daemon_runtime.policy.calls import FileUse


class Unknowable(Exception):
    """Ends the reading of a line. The message is one sentence, with the remedy."""


class Word(Struct, frozen=True):
    value: str | None
    """None where it is computed."""
    source: str
    """As written, with its quotes."""
    unquoted: str
    """Without its quotes, and with what is computed still as written."""
    start: str = ""
    end: str = ""
    """What a computed word is sure to start and end with."""
    expands_to: Literal["one", "several", "anything"] = "one"
    """A glob gives several words with that start and end. An unquoted variable gives any words at all."""

    @classmethod
    def of(cls, value: str | None) -> "Word":
        return ANYTHING if value is None else cls(value, value, value)


ANYTHING = Word(None, "", "", expands_to="anything")


class Command(Struct, frozen=True):
    """One simple command."""

    words: tuple[str | None, ...]
    """Without wrappers and harmless variables. None for a word that cannot be known before it runs."""
    text: str
    is_free: bool
    """It needs no rule."""
    details: tuple[Word, ...] = ()
    """All that is known of each of `words`."""
    removed: tuple[Word, ...] = ()
    """The wrappers and harmless variables."""
    launches: tuple[tuple[Word, ...], ...] = ()
    """The commands that its program may start, as `sudo` and `bash -c` do."""
    follows_assignment: bool = False
    """The line may have set the variables that it uses."""


class CommandLine(Struct, frozen=True):
    commands: tuple[Command, ...]
    files: tuple[FileUse, ...]
    """The redirections, once for each folder that the shell could be in."""
    unknown: str
    """What cannot be known, with the remedy. If there is any, `commands` and `files` hold only what came before it."""

    def judged(self) -> tuple[Command, ...]:
        """Its commands, and for what is unknown one that could be any."""
        return (*self.commands, Command((None,), "", is_free=False)) if self.unknown else self.commands
