"""Reading a command line, and matching its commands against rules. Nothing is cached."""

import statistics

from daemon_runtime.policy.shell.parser import MAX_LENGTH, MAX_PUNCTUATION, parse_command_line
from daemon_runtime.policy.shell.rules import parse_rule
from tests.benchmarks._measure import report, timed

LINES = {
    "one command": "git status --short",
    "a list with a pipe": "cd sub && NODE_ENV=test timeout 60 python3 -m pytest -q tests/ 2>&1 | tail -5",
    "a commit message in a here-document": "git commit -m \"$(cat <<'EOF'\nMend a parser\n\nIt lost words\nEOF\n)\"",
    "a loop": 'for file in src/*.py; do python3 -m py_compile "$file" || exit 1; done',
}
LONGEST = {
    "a here-document": "cat > notes.txt <<EOF\n" + "some words, and $HOME\n" * (MAX_LENGTH // 23) + "EOF",
    "pipes": "a | " * (MAX_PUNCTUATION - 1) + "a",
    "brackets that never close": "$[" * MAX_PUNCTUATION,
}


def median(action, *arguments, runs=1000):
    return statistics.median(timed(lambda: action(*arguments)) for _ in range(runs))


def run(folder):
    permitting, denying = parse_rule("git:*"), parse_rule("git push --force:*")

    def judge(text):
        return [(permitting.permits(it), denying.catches(it)) for it in parse_command_line(text).commands]

    for name, text in LINES.items():
        report(f"{name}: parse", median(parse_command_line, text) * 1e6, "µs")
        report(f"{name}: parse, with a rule and a deny", median(judge, text) * 1e6, "µs", "200")
    for name, text in LONGEST.items():
        report(f"the longest line, of {name}", median(judge, text, runs=3) * 1e3, "ms")
