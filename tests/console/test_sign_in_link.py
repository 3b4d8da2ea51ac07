"""Where `serve` shows the link that makes its reader an admin."""

import os
import pty
import shlex
import subprocess

import httpx

from tests.support.peers import GRANTGATE

SERVE = [GRANTGATE, "serve", "--port", "0"]


def signs_in(link):
    url, _, code = link.strip().partition("/#sign-in=")
    return httpx.post(f"{url}/session", headers={"Authorization": f"Bearer {code}"}, trust_env=False).is_success


def test_a_log_gets_the_command_that_makes_a_link(host):
    wire = host.wire(SERVE)
    printed = (wire.read_line() + wire.read_line()).decode()
    assert "sign-in=" not in printed + wire.stderr
    command = shlex.split(printed.partition("run: grantgate ")[2])
    assert signs_in(host.run(*command).stdout)


def test_a_terminal_gets_the_link(host):
    ours, theirs = pty.openpty()
    with open(ours) as terminal, subprocess.Popen(SERVE, env=host.env, stdout=theirs) as process:
        os.close(theirs)
        try:
            terminal.readline()
            assert signs_in(terminal.readline().split()[-1])
        finally:
            process.terminate()
