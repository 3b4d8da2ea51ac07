"""Reads a command line into its simple commands and redirections. Pure.

The grammar gives a line's structure: its lists, loops and substitutions. It differs from bash on where words,
lines and here-documents end, so a cursor follows the tree through the text and reads those by bash's own rules.
No character is passed over, and wherever the two readings part, the line is unknown.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import tree_sitter_bash
from msgspec import Struct
from tree_sitter import Language, Node, Parser

from daemon_runtime.policy.calls import FileUse
from daemon_runtime.policy.shell import folders, programs
from daemon_runtime.policy.shell.commands import ANYTHING, Command, CommandLine, Unknowable, Word
from daemon_runtime.policy.shell.folders import Folders
from daemon_runtime.policy.shell.here_documents import OPENING, HereDocument, without_here_documents
from daemon_runtime.policy.shell.launchers import Launched, Words, launched_by, launched_by_variables
from daemon_runtime.policy.shell.variables import is_harmless
from daemon_runtime.policy.shell.words import NAME, PLAIN_WORDS, WORD_END, read_here_document, read_word, unreadable
from daemon_runtime.policy.shell.wrappers import find_program

# Linux passes no longer argument to a shell.
MAX_LENGTH = 128 * 1024
MAX_DEPTH = 24
# The grammar's time grows with the square of these. Those in here-documents do not count.
MAX_PUNCTUATION = 2000
_PUNCTUATION = b"|&;()[{<>`\n"
# Past this many commands started by others in one line, the rest count as anything.
_MOST_LAUNCHES = 100

_BASH = Language(tree_sitter_bash.language())

_SEQUENCES = frozenset(
    ["program", "list", "pipeline", "negated_command", "redirected_statement", "do_group", "elif_clause", "else_clause"]
)
_LOOPS = frozenset(["for_statement", "while_statement"])
_COMPOUNDS = _LOOPS | {"subshell", "compound_statement", "if_statement", "case_statement"}
_SIMPLE = frozenset(
    ["command", "declaration_command", "unset_command", "variable_assignment", "variable_assignments", "test_command",
     "file_redirect"]
)  # fmt: skip
_KEYWORDS = frozenset(
    ["if", "then", "elif", "else", "fi", "for", "while", "until", "do", "done", "case", "in", "esac", "{", "}", "!"]
)
_OPERATORS = frozenset([";", "&", "&&", "||", "|", "|&", "(", ")", ";;", ";&", ";;&"])

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*+(?:#[^\n]*+)?")
_OPERATOR = re.compile(r";;&|;;|;&|;|&&|&(?!>)|\|\||\|&|\||\((?!\(|\\\n)|\)")
_KEYWORD = re.compile(rf"(?:[a-z]+|[{{}}!]){WORD_END}")
_COMMAND_END = re.compile(r"[\n;|)]|&(?!>)|\Z")
_REDIRECTION = re.compile(r"([0-9]*+)(<<<|<<-|<<|<&|<>|<(?!\()|>>|>&|>\||>(?!\())|()(&>>?)")
_CONDITION_OPERATOR = re.compile(r"(?:&&|\|\||[<>()])(?=[ \t])")
# Where the grammar does not look, a substitution is read only if its end is beyond doubt.
_SIMPLE_SUBSTITUTION = re.compile(r"`([^`\\]*+)`|\$\(((?:[^()`\\#<]|<(?!<))*+)\)")
# The grammar can take the line after a pipeline for more arguments, so it is shown a semicolon there.
_END_OF_PIPELINE = re.compile(r"""(?m)^([^#\n|]*+\|[^#\n]*+)(?<=[\w'"./*-])(?<!\b(?:do|in|if))(?<!\b(?:then|else))\n""")
_ONLY_CAT = re.compile(r"""\$\(\s*cat <<-? ?(['"]?)(\w+)\1\n""")


def parse_command_line(text: str) -> CommandLine:
    """Never raises."""
    line = _Findings()
    unknown = ""
    try:
        if len(text) > MAX_LENGTH:
            raise Unknowable(f"the command is longer than {MAX_LENGTH:,} characters; put its text in a file")
        if "\0" in text:
            raise Unknowable("the command holds a NUL character; remove it")
        _Reader(text, line, folders.START).read()
    except Unknowable as error:
        unknown = str(error)
    return CommandLine(tuple(line.commands), tuple(line.files), unknown)


def _tree(text: str) -> Node:
    # The grammar needs only the ASCII, and this way its offsets count characters.
    source = _END_OF_PIPELINE.sub(r"\1;", without_here_documents(text)).encode("ascii", "replace")
    if len(source) - len(source.translate(None, _PUNCTUATION)) > MAX_PUNCTUATION:
        raise Unknowable(
            f"the command has more than {MAX_PUNCTUATION:,} operators, brackets and lines;"
            " put its text in a here-document or a file"
        )
    return Parser(_BASH).parse(source).root_node


class _Findings(Struct):
    """Shared by the readers of a line and of the scripts inside it."""

    commands: list[Command] = []
    files: dict[FileUse, None] = {}
    relative_files: int = 0
    sets_variables: bool = False
    depth: int = 0
    launches: int = 0


class _Reader:
    def __init__(self, text: str, line: _Findings, start: Folders) -> None:
        self._text, self._line = text, line
        self._at = 0
        self._root = _tree(text)
        self._here = start
        """Where the next command could run."""
        self._visited = start
        """Everywhere that this shell could have been, and so could be once a command has failed."""
        self._arrived: Folders | None = None
        """Where the last command led, if it succeeded."""
        self._operator = ";"
        """What came after the last command; empty until something has."""
        self._pending: list[tuple[HereDocument, Folders]] = []
        self._last_document: tuple[int, str | None] = (0, None)
        """Where it ended, and its text if nothing in that is expanded."""
        self._substitutions = 0

    def read(self) -> None:
        if self._root.has_error:
            raise self._syntax_error()
        self._walk(self._root.children)
        self._skip_space()
        if self._at < len(self._text) or self._pending:
            raise self._unreadable()

    def _syntax_error(self) -> Unknowable:
        node = self._root
        while not node.is_error and (child := next((it for it in node.children if it.has_error), None)):
            node = child
        return Unknowable(f"{unreadable(self._text, node.start_byte)}, and check that its quotes and brackets close")

    def _unreadable(self) -> Unknowable:
        return unreadable(self._text, self._at)

    # The structure, from the tree.

    def _walk(self, nodes: list[Node]) -> None:
        stack = nodes[::-1]
        while stack:
            node = stack.pop()
            if node.end_byte > self._at:
                self._skip_space()
            if node.end_byte <= self._at:
                continue
            kind = node.type
            if kind in _SEQUENCES:
                stack += node.children[::-1]
            elif kind in _SIMPLE and node.start_byte < self._at and not _COMMAND_END.match(self._text, self._at):
                # The grammar sometimes takes the next line for more arguments.
                self._begin_command()
                self._simple_command()
                stack.append(node)
            elif node.start_byte != self._at:
                raise self._unreadable()
            elif kind in _SIMPLE:
                self._begin_command()
                self._condition() if self._text.startswith("[[", self._at) else self._simple_command()
            elif kind in _OPERATORS or kind in _KEYWORDS:
                self._token(kind)
            elif kind in _COMPOUNDS:
                self._compound(node)
            elif kind == "case_item":
                self._patterns()
                stack += node.children[::-1]
            elif kind == "function_definition":
                raise Unknowable("a function changes what a later command's name means; write its commands out")
            else:
                raise self._unreadable()

    def _token(self, token: str) -> None:
        found = (_OPERATOR if token in _OPERATORS else _KEYWORD).match(self._text, self._at)
        if not found or found[0] != token:
            raise self._unreadable()
        self._at = found.end()
        if token == "&&":
            self._here = self._arrived or self._here
        elif token == "!":
            self._begin_command()
        elif token not in ("|", "|&"):
            self._here = self._visited
        self._operator, self._arrived = token, None
        if token == "for":
            self._loop_header()
        elif token == "case":
            self._skip_blanks()
            self._word()

    def _begin_command(self) -> None:
        if not self._operator:  # a new line
            self._here, self._operator = self._visited, ";"
        self._arrived = None

    @contextmanager
    def _nested(self, *, is_subshell: bool) -> Iterator[None]:
        line, here, visited, operator = self._line, self._here, self._visited, self._operator
        line.depth += 1
        if line.depth > MAX_DEPTH:
            raise Unknowable(f"the command nests more than {MAX_DEPTH} deep; split it into several")
        self._visited, self._operator = here, ";"
        yield
        line.depth -= 1
        self._here = here if is_subshell else self._visited
        self._visited = folders.either(visited, self._here)
        self._operator, self._arrived = operator, None

    def _compound(self, node: Node) -> None:
        self._begin_command()
        line, before = self._line, self._here
        relative_files, is_loop = line.relative_files, node.type in _LOOPS
        line.sets_variables |= is_loop
        with self._nested(is_subshell=node.type == "subshell"):
            self._walk(node.children)
            if is_loop and (self._visited != before or None in before):
                # Each round starts where the last one ended.
                if line.relative_files > relative_files:
                    raise Unknowable("a loop changes folder and redirects to a relative path; give an absolute one")
                self._visited = folders.LOST
        self._trailing_redirections(before)

    def _trailing_redirections(self, opened_in: Folders) -> None:
        after, self._here = self._here, opened_in
        self._skip_blanks()
        while self._redirection():
            self._skip_blanks()
        self._here, self._operator = after, ""

    def _loop_header(self) -> None:
        words = self._words()
        if not words or not re.fullmatch(NAME, name := words[0].source) or (words[1:] and words[1].source != "in"):
            raise self._unreadable()
        if not is_harmless(name, None):
            raise Unknowable(f"`{name}` changes what commands run; give the loop's variable another name")

    def _patterns(self) -> None:
        self._at += self._text.startswith("(", self._at)
        while True:
            self._skip_blanks()
            if self._word().source == "esac":
                raise self._unreadable()
            self._skip_blanks()
            if not self._text.startswith("|", self._at):
                return self._token(")")
            self._at += 1

    def _condition(self) -> None:
        words: list[Word] = []
        while not words or words[-1].source != "]]":
            self._skip_blanks()
            # After `=~`, parentheses belong to the pattern, and hold spaces.
            found = _CONDITION_OPERATOR.match(self._text, self._at)
            if found and not (words and words[-1].value == "=~"):
                self._at = found.end()
                words.append(Word.of(found[0]))
            else:
                words.append(self._word())
        if words[0].source != "[[":
            raise self._unreadable()
        programs.check_condition(words[1:-1])
        self._trailing_redirections(self._here)

    def _substitution(self, text: str, start: int) -> tuple[int, str | None]:
        if text is not self._text or text[start] == "`":
            if not (found := _SIMPLE_SUBSTITUTION.match(text, start)):
                raise unreadable(text, start)
            with self._nested(is_subshell=True):
                _Reader(found[1] or found[2] or "", self._line, self._here).read()
            return found.end(), None
        opening = self._root.descendant_for_byte_range(start + 1, start + 2)
        node = opening and opening.parent
        if not node or node.type not in ("command_substitution", "process_substitution"):
            raise unreadable(text, start)
        waiting, self._pending, self._at = self._pending, [], start + 2
        self._substitutions += 1
        with self._nested(is_subshell=True):
            self._walk(node.children[1:-1])
            self._skip_space()
        self._substitutions -= 1
        end = self._at + 1
        if end != node.end_byte or text[self._at] != ")" or self._pending or (waiting and "\n" in text[start:end]):
            raise self._unreadable()
        self._pending = waiting
        return end, self._output_of_cat(start, end)

    def _output_of_cat(self, start: int, end: int) -> str | None:
        """`"$(cat <<'EOF' ...)"` is the usual way to write a commit message, and its text is known."""
        document_end, body = self._last_document
        if body is None or not _ONLY_CAT.match(self._text, start) or self._text[document_end : end - 1].strip():
            return None
        is_first = self._text.count("\n", start, document_end) == body.count("\n") + 2
        return body.rstrip("\n") if is_first else None

    # Words, lines and here-documents, from the text.

    def _skip_blanks(self) -> None:
        self._at = _BLANKS.match(self._text, self._at).end()  # type: ignore[union-attr]

    def _skip_space(self) -> None:
        self._skip_blanks()
        while self._text.startswith("\n", self._at):
            self._at += 1
            pending, self._pending = self._pending, []
            for document, opened_in in pending:
                self._here_document(document, opened_in)
            self._skip_blanks()

    def _word(self) -> Word:
        word, self._at = read_word(self._text, self._at, self._substitution)
        return word

    def _words(self) -> list[Word]:
        """Up to the end of the command, with the redirections among them."""
        words: list[Word] = []
        while True:
            if plain := PLAIN_WORDS.match(self._text, self._at):
                words += [Word(it, it, it) for it in plain[0].split()]
                self._at = plain.end()
            self._skip_blanks()
            if _COMMAND_END.match(self._text, self._at):
                return words
            if not self._redirection():
                words.append(self._word())
                # `{name}>file` sets a variable.
                if words[-1].source[-1] == "}" and self._text.startswith(("<", ">"), self._at):
                    raise self._unreadable()

    def _redirection(self) -> bool:
        start = self._at
        if not (found := _REDIRECTION.match(self._text, start)):
            return False
        descriptor, operator = found[1], found[2] or found[4]
        self._at = found.end()
        self._skip_blanks()
        reads = operator[0] == "<"
        # /dev/stdout and /dev/stdin open their file anew, so neither may stand for one that was opened the other way.
        if descriptor and (len(descriptor) > 1 or descriptor in ("12" if reads else "0")):
            raise unreadable(self._text, start)
        if operator in ("<<", "<<-"):
            if not (opening := OPENING.match(self._text, found.start(2))):
                raise unreadable(self._text, start)
            self._at = opening.end()
            self._pending.append((HereDocument.opened_by(opening), self._here))
            return True
        target = self._word()
        if operator == "<<<" or (operator in (">&", "<&") and target.source in ("-", *("0" if reads else "12"))):
            return True
        if operator in (">&", "<&") and (reads or descriptor or re.fullmatch(r"[0-9]+|-.*|.*-", target.unquoted)):
            raise unreadable(self._text, start)
        if not (target.source.startswith(("<(", ">(")) and target.unquoted == target.source and self._is_whole(target)):
            self._line.relative_files += folders.is_relative(target)
            for writes in (False, True) if operator == "<>" else (not reads,):
                self._line.files.update(dict.fromkeys(folders.files_opened(self._here, target, writes=writes)))
        return True

    def _is_whole(self, process_substitution: Word) -> bool:
        start = self._at - len(process_substitution.source)
        node = self._root.descendant_for_byte_range(start, self._at)
        return node is not None and node.type == "process_substitution"

    def _here_document(self, document: HereDocument, opened_in: Folders) -> None:
        body, end = document.read(self._text, self._at, in_substitution=self._substitutions > 0)
        if document.expands:
            here, arrived, self._here = self._here, self._arrived, opened_in
            read_here_document(body, self._substitution)
            self._here, self._arrived = here, arrived
        self._at = min(end + 1, len(self._text))
        is_literal = not document.strips_tabs and not (document.expands and re.search(r"[$`\\]", body))
        self._last_document = self._at, body if is_literal else None

    # What a simple command means.

    def _simple_command(self) -> None:
        start, line = self._at, self._line
        words = self._words()
        text = self._text[start : self._at].rstrip()
        index, assignments = find_program(words)
        changing = [words[it] for it in assignments if not _is_harmless(words[it])]
        body, operator, self._operator = words[index:], self._operator, ""
        kept = (*changing, *body)
        try:
            is_free = (not body or programs.is_free(body[0], body[1:], is_first=index == 0)) and not changing
        except Unknowable:
            line.commands.append(Command(tuple(it.value for it in kept), text, False, kept, launches=((ANYTHING,),)))
            raise
        if kept:
            dangerous = set(changing)
            removed = tuple(it for it in words[:index] if it not in dangerous)
            launches = self._launches(chain(launched_by_variables(tuple(changing)), launched_by(tuple(body))))
            values = tuple(it.value for it in kept)
            line.commands.append(Command(values, text, is_free, kept, removed, launches, line.sets_variables))
        elif words:
            line.commands.append(Command((), text, True, (), tuple(words)))
        program = body[0].unquoted if body else ""
        line.sets_variables |= not body or program in programs.SETS_VARIABLES
        if program in folders.CHANGES_FOLDER:
            reached = folders.LOST if changing else folders.after_cd(self._here, program, body[1:])
            # After `a || cd b`, `a | cd b` or `! cd b`, success does not mean that the shell has moved.
            self._arrived = reached if index == 0 and operator not in ("||", "|", "|&", "!") else None
            self._here, self._visited = folders.either(self._here, reached), folders.either(self._visited, reached)

    def _launches(self, launches: Iterator[Launched]) -> tuple[Words, ...]:
        found: list[Words] = []
        for launched in launches:
            self._line.launches += 1
            if self._line.launches > _MOST_LAUNCHES:
                return ((ANYTHING,),)
            if isinstance(launched, str):
                found += self._commands_of(launched)
            elif launched:
                found += [launched, *self._launches(launched_by(launched))]
        return tuple(found)

    def _commands_of(self, script: str) -> Sequence[Words]:
        inner = _Findings(depth=self._line.depth + 1, launches=self._line.launches)
        try:
            if inner.depth > MAX_DEPTH:
                return [(ANYTHING,)]
            _Reader(script, inner, folders.START).read()
        except Unknowable:
            return [(ANYTHING,)]
        finally:
            self._line.launches = inner.launches
        return [words for it in inner.commands for words in (it.details, it.removed, *it.launches) if words]


def _is_harmless(assignment: Word) -> bool:
    name, _, value = assignment.unquoted.partition("=")
    is_known = assignment.value is not None and not name.endswith("+")
    return is_harmless(name.removesuffix("+"), value if is_known else None)
