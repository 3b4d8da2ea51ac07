"""What a summary costs, and that masking is linear in its input, also for text that is made to be slow."""

import argparse
import inspect
import time
from itertools import islice

from daemon_runtime.base.exact_json import canonical
from daemon_runtime.base.redaction import redact_text, summarize
from tests.benchmarks._calling import memos, prose
from tests.benchmarks._measure import report

SOURCE = inspect.getsource(argparse)
CALLS = {
    "the small call": {"to": "bc1qalice", "amount_sats": 1000, "memo": "rent"},
    "a path": {"path": "/srv/app/src/components/Button.tsx"},
    "a command": {"command": "git log --oneline -n 5 && ls -la"},
    "a command with a secret": {"command": "curl -H 'Authorization: Bearer Hx7-plover' https://example.org"},
    "2 kB of prose": {"memo": prose(2000)},
    "2 kB of source code": {"content": SOURCE[30_000:32_000]},
    "60 kB of prose": {"memo": prose(60_000)},
    "60 kB of source code": {"content": SOURCE[:60_000]},
    "1 MB of prose": {"memo": prose(1_000_000)},
}
# Each is repeated, and aims at one finder.
PIECES = [
    prose(59), "a", "aB3", "aB3/", "1 ", "4111 ", " ", "password", "password=", "password=x ", 'password="', "token ",
    "password:\\", "cookie=a", "Cookie: a=b; ", "mysql -p", " -u a:b", "htpasswd -b ", "echo a|passwd -",
    "://a:", "://a:b@", "eyJaaaaaaaaaa-", "eyJaaaaaaaaaa.", "$6$aaaaaaaaaa", "PRIVATE KEY-----",
    "PRIVATE KEY----- aA1aaaaaaaaaa ", "zoo able ", "sk-aaaaaaaaaa1/", "auth('a','b')",
    "login('a', ", "x add-user a1 -p B2;", "a1 -p ", 'a1 "b', "a1 a:b@a:",
    "password is ", "a,password\n", "a,password,", "(a,password) values ", "kind: Secret\ndata:\n a: b\n", "login: a ",
    "secret set a=b ", "net user ", "<<<a ", "connect(", "/hook/", "a:b@", "password:\n", "| password ", "acl setuser ",
]  # fmt: skip


def cpu(action, times):
    action()
    started = time.thread_time()
    for _ in range(times):
        action()
    return (time.thread_time() - started) / times


def for_each_character(piece, size):
    text = piece * (size // len(piece))
    return cpu(lambda: redact_text(text), 1) / len(text)


def run(folder):
    varied = [(it := CALLS["the small call"] | {"memo": memo}, canonical(it)) for memo in islice(memos(0), 100)]
    report("summary of small calls that vary", cpu(lambda: [summarize(*it) for it in varied], 20) * 1e4, "µs")
    for name, arguments in CALLS.items():
        encoded = canonical(arguments)
        report(f"summary of {name}", cpu(lambda a=arguments, e=encoded: summarize(a, e), 200) * 1e6, "µs")
    costs = {piece: (for_each_character(piece, 20_000), for_each_character(piece, 200_000)) for piece in PIECES}
    report("masking prose, a character", costs[PIECES[0]][1] * 1e9, "ns")
    slowest = max(costs, key=lambda piece: costs[piece][1])
    report(f"masking the slowest text ({slowest!r}), a character", costs[slowest][1] * 1e9, "ns")
    steepest = max(costs, key=lambda piece: costs[piece][1] / costs[piece][0])
    growth = costs[steepest][1] / costs[steepest][0]
    report(f"worst growth of that in ten times the text ({steepest!r})", growth, "times", "about 1")
