"""Stands in for `docker run -i` and `ssh`: it copies the stream, and passes on only the variables that are named.

Usage: docker run [--env NAME]... COMMAND..., or ssh [-o SendEnv=NAME]... COMMAND...
"""

import os
import subprocess
import sys

words, env = sys.argv[1:], {}
while words[0] in ("run", "--env", "-o"):
    if words.pop(0) != "run" and (name := words.pop(0).removeprefix("SendEnv=")) in os.environ:
        env[name] = os.environ[name]
with subprocess.Popen(words, env=env, stdin=subprocess.PIPE, bufsize=0) as server:
    for line in sys.stdin.buffer:
        server.stdin.write(line)
