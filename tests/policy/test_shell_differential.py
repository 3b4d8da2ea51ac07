"""Real shells run generated lines among stub programs, and do nothing that the parser did not report.

`SHELL_LINES=20000` with `--timeout=0` makes a longer run. No line names a real program or an absolute path.
"""

import os
import random
import re
import shutil
import subprocess

import pytest

from daemon_runtime.policy.shell.parser import parse_command_line
from tests.support.peers import need

LINES = int(os.environ.get("SHELL_LINES", "400"))
STUBS = ("p", "q", "r", "pq")
# One write for each run, so that those of a pipeline do not mix.
STUB = """#!/bin/sh
line="${0#"$STUBS"/}"; for word do line="$line\x1f$word"; done
printf '%s\x1e' "$line" >>"$LOG"
"""
WORDS = [
    *("a", "-b", "c=d", "1", "'e f'", '"g h"', "i\\ j", "''", '"k\'"', "'\"'", "l#m", "é", "{}", "n{1}", "!", "]", "%"),
    *("$v", '"$v"', "${v:-a}", "${v%a}", "${#v}", "$?", "*", "[ab]", "{a,b}", "{1..2}", "$'a\\tb'", "$((1+2))", "a$"),
    *("'$(r)'", "'`r`'", '"\\$(r)"', "\\;", '"a\nb"', '"a\\\nb"', '"a\\b"', "done", "\\\n", "a\\", "'a[$(r)]'", "-v"),
]
TRAPS = [
    "$((v))",
    "${v:v}",
    "${!v}",
    "${w[v]}",
    "${v@P}",
    "${v:-$(r)}",
    "$[v]",
    "$w[v]",
    '$"a"',
    "${PATH:=s}",
    "*(e:r:)",
]
BUILTINS = [
    *(
        "cd s",
        "cd t",
        "cd ..",
        "cd nowhere",
        "cd link",
        "cd $v",
        "cd",
        "true",
        "false",
        "echo",
        "v='a[$(r)]'",
        "v=s",
        "v=-v",
    ),
    *(
        "printf",
        "printf %d",
        "printf %s",
        "test",
        "read v",
        "export",
        "unset",
        "declare",
        "exit",
        "set -e",
        "wait",
        ":",
    ),
    *(
        "OPTIND=$v",
        "RANDOM=$v",
        "export PIPESTATUS='($(r))'",
        "command export A=$v",
        "v='a PATH=s'",
        "v='path[$(r)]'",
        "PATH=s",
        "path=s",
        "printf -v PATH s",
        "pushd s",
        "command cd s",
        "exec",
        "eval",
        "$v",
    ),
]
REDIRECTIONS = [
    ">f",
    ">> g",
    "2>h",
    "&>i",
    "2>&1",
    ">&2",
    "<in",
    ">../j",
    ">'k l'",
    ">$v",
    "<<<a",
    ">|m",
    ">&n",
    ">~/o",
]
NOISE = [*" \t\n\r;&|()<>'\"`\\$#{}[]!=*~", "\\\n", "$(", "<<E", "\nE\n", " r ", "&&", "<<"]
# Noise can make an absolute path, or a loop without an end.
UNSAFE = re.compile(r"(?<![~s])(?<!\.\.)/|while(?! read v; do )")


class Lines:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice

    def line(self):
        text = self.sequence(2)
        for _ in range(self.pick([0, 0, 1, 1, 2])):
            at = self.random.randrange(len(text) + 1)
            text = text[:at] + self.pick([*NOISE, "", ""]) + text[at + self.pick([0, 0, 1]) :]
        return text

    def sequence(self, depth):
        text = self.command(depth)
        for _ in range(self.pick([0, 0, 1, 2] if depth == 2 else [0, 0, 1])):
            joiner = self.pick(["; ", "\n", " && ", " && ", " || ", " | ", " & ", " # a\n", " &&\n"])
            text += ("" if text.endswith("\n") else joiner) + self.command(depth)
        return text

    def command(self, depth):
        if not depth or self.random.random() < 0.7:
            return self.simple(depth)
        form = self.pick(
            [
                *(
                    "(@)",
                    "{ @\n}",
                    "! @",
                    "if @\nthen @\nelse @\nfi",
                    "for v in a s; do @\ndone",
                    "time @",
                    "{ @\n} >f",
                ),
                *("case a in b) @;; a|c) @;; esac", "while read v; do @\ndone <in", "[[ % == % ]]", "[ % % ]"),
                *("[[ % -eq 1 ]]", "p <<E\n?\n?\nE\n", "p <<'E' && q %\n?\n?\nE\n", "p <<-E >f | q\n\t?\n\tE\n"),
                *("p \"$(cat <<'E'\n?\n?\nE\n)\"", "p | q | r\n@", "p <<E <<F\n?\nE\n?\nF\n"),
            ]
        )
        texts = ["a", " E", "E)", "E ", "$(r)", "  $(r a)", "`r`", "'", '"', "a\\", "\\$(r)", "$v", "r", ")", "E\\", ""]
        fill = {"@": lambda: self.sequence(depth - 1), "%": lambda: self.word(0), "?": lambda: self.pick(texts)}
        return re.sub("[@%?]", lambda found: fill[found[0]](), form)

    def simple(self, depth):
        if self.random.random() < 0.3:
            words = [self.pick(BUILTINS), *(self.word(depth) for _ in range(self.pick([0, 0, 0, 1, 2])))]
        else:
            prefix = self.pick(["", "", "", "", "A=1 ", "command ", "timeout 9 ", "env A=1 ", "nice -n 1 "])
            words = [
                prefix + self.pick([*STUBS, "'p'", "p\\q"]),
                *(self.word(depth) for _ in range(self.pick([0, 1, 2]))),
            ]
        if self.random.random() < 0.3:
            words.insert(self.pick([0, 1, 9, 9, 9]), self.pick(REDIRECTIONS))
        return " ".join(words)

    def word(self, depth):
        chance = self.random.random()
        if depth and chance < 0.15:
            return self.pick(["$(@)", '"a $(@)"', "`@`", "<(@)"]).replace("@", self.sequence(depth - 1))
        if chance > 0.97:
            return self.pick(TRAPS)
        return self.pick(WORDS) + (self.pick(WORDS) if chance > 0.8 else "")


class Scratch:
    """The shell starts many folders down, so that no line can climb out."""

    def __init__(self, folder):
        self.root, self.stubs, self.log = folder / "root", folder / "stubs", folder / "log"
        self.start = self.root.joinpath(*"dddddddddddd")
        self.home = self.start / "home"
        for path in (self.stubs, self.home, self.start / "s" / "t", self.start / "t"):
            path.mkdir(parents=True)
        (self.start / "link").symlink_to("s/t")
        # A stub that runs from `s` shows that PATH was changed.
        for path in (*(self.stubs / it for it in STUBS), *(self.start / "s" / it for it in STUBS)):
            path.write_text(STUB)
            path.chmod(0o700)
        for wrapper in ("timeout", "env", "nice", "cat"):
            (self.stubs / wrapper).symlink_to(shutil.which(wrapper))
        (self.start / "in").write_text("a\ns\n")
        self.fixtures = self.files()

    def files(self):
        return {os.path.join(folder, name) for folder, _, names in os.walk(self.root) for name in names}

    def run(self, shell, text):
        """The commands that ran, and the files that were made."""
        self.log.write_bytes(b"")
        env = {"PATH": self.stubs, "STUBS": self.stubs, "LOG": self.log, "HOME": self.home, "LC_ALL": "C.UTF-8"}
        # Whatever the line leaves in the background holds this pipe open until it ends.
        read_end, write_end = os.pipe()
        quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        with open(read_end, "rb") as ended:
            subprocess.run([*shell, text], cwd=self.start, env=env, pass_fds=[write_end], timeout=60, **quiet)
            os.close(write_end)
            ended.read()
        made = self.files() - self.fixtures
        for path in made:
            os.remove(path)
        runs = self.log.read_bytes().decode(errors="replace").split("\x1e")[:-1]
        return [it.replace(str(self.home), "~") for it in runs], made

    def resolve(self, path):
        return os.path.realpath(self.home / path[2:].lstrip("/") if path.startswith("~/") else self.start / path)


def explains(command, run):
    """A computed word stands for any number of words."""
    pattern = "".join("(\x1f.*)?" if it is None else re.escape(f"\x1f{it}") for it in command.words)
    # A wrapper that is not seen through is itself the program, which a rule must name.
    is_launched = command.words[:1] == ("nice",) and run.partition("\x1f")[0] in command.words
    return is_launched or re.fullmatch(pattern, f"\x1f{run}", re.DOTALL)


@pytest.mark.parametrize("shell", [("bash", "--norc", "-c"), ("zsh", "-f", "-c")], ids=lambda it: it[0])
def test_a_shell_does_only_what_was_reported(shell, tmp_path):
    program = need(shell[0])
    scratch, lines = Scratch(tmp_path.resolve()), Lines(os.environ.get("SHELL_SEED", shell[0]))
    faults, runs_seen, files_seen = [], 0, 0
    for text in (lines.line() for _ in range(LINES)):
        line = parse_command_line(text)
        # Only a rule that names such a variable permits setting it, and then anything may run.
        sets_path = any(re.match(r"(?i)path\+?=", it.unquoted) for command in line.commands for it in command.details)
        if line.unknown or sets_path or UNSAFE.search(text):
            continue
        runs, made = scratch.run([program, *shell[1:]], text)
        reported = {scratch.resolve(it.path) for it in line.files if it.writes}
        unreported = [run for run in runs if not any(explains(it, run) for it in line.commands)]
        if unreported or made - reported:
            faults.append((text, unreported, [os.path.relpath(it, scratch.start) for it in made - reported]))
        runs_seen, files_seen = runs_seen + len(runs), files_seen + len(made)
    assert not faults, "\n".join(map(repr, sorted(faults, key=lambda it: len(it[0]))[:25]))
    assert runs_seen > LINES / 4
    assert files_seen > LINES / 30
