"""Credentials for a model that expire, and so are looked up as requests come. None of them enters the sandbox."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from daemon_runtime.base.errors import GrantgateError, InputError

Authorize = Callable[[str, str, bytes], Mapping[str, str]]
"""The headers for a request with this method, URL and body. Raises SignInError."""

_PROGRAM_SECONDS = 60
# `claude` renews a login in its last five minutes.
_LOGIN_MARGIN_SECONDS = 240
# The clouds' libraries hand out nothing that expires sooner.
_KEPT_SECONDS = 180
_RETRY_SECONDS = 5
_LIBRARIES = {"aws": "botocore", "google": "google.auth", "azure": "azure.identity"}


class SignInError(GrantgateError):
    """There are no credentials for the model now."""


class _LoginTokens(Struct, rename="camel"):
    access_token: str
    expires_at: float | None = None
    subscription_type: str | None = None

    def lasts(self, seconds: float) -> bool:
        return self.expires_at is None or self.expires_at / 1000 > time.time() + seconds


class _LoginFile(Struct, rename="camel"):
    claude_ai_oauth: _LoginTokens


class ClaudeLogin:
    """`claude` itself renews it, outside the sandbox, so that it takes turns with the user's other sessions."""

    def __init__(self, path: str, claude: str, environ: Mapping[str, str]) -> None:
        self._path, self._claude, self._environ = path, claude, environ
        self._renewing, self._retry_at = threading.Lock(), 0.0

    def tokens(self) -> _LoginTokens | None:
        try:
            return msgspec.json.decode(Path(self._path).read_bytes(), type=_LoginFile).claude_ai_oauth
        except (OSError, msgspec.DecodeError):
            return None

    def __call__(self, method: str, url: str, body: bytes) -> Mapping[str, str]:
        with self._renewing:
            tokens = self.tokens()
            if not (tokens and tokens.lasts(_LOGIN_MARGIN_SECONDS)) and time.monotonic() >= self._retry_at:
                with suppress(SignInError):
                    _output([self._claude, "auth", "status"], self._environ)
                tokens, self._retry_at = self.tokens(), time.monotonic() + _RETRY_SECONDS
        if not (tokens and tokens.lasts(0)):
            raise SignInError("the Claude login has ended and cannot be renewed; run `claude auth login` on this host")
        return {"authorization": f"Bearer {tokens.access_token}"}


class CloudSignIn:
    """`service` and `region` are for an AWS signature."""

    def __init__(self, cloud: str, service: str, region: str, environ: Mapping[str, str]) -> None:
        library = _LIBRARIES[cloud]
        if not (find_spec(library.partition(".")[0]) and find_spec(library)):
            remedy = f"run `pip install 'grantgate[{cloud}]'`"
            raise InputError(f"keeping the model's credentials outside the sandbox needs `{library}`; {remedy}")
        self._cloud, self._service, self._region, self._environ = cloud, service, region, environ
        self._asking, self._until = threading.Lock(), 0.0

    def _credentials(self) -> Any:
        with self._asking:
            if time.time() >= self._until:
                command = [sys.executable, "-E", "-P", os.path.join(os.path.dirname(__file__), "cloud_sign_in.py")]
                try:
                    self._found = json.loads(_output([*command, self._cloud], self._environ))
                except (SignInError, ValueError) as error:
                    problem = f"there are no {self._cloud} credentials for the model ({error})"
                    raise SignInError(f"{problem}; sign in to that cloud on this host") from None
                self._until = time.time() + _KEPT_SECONDS
            return self._found

    def __call__(self, method: str, url: str, body: bytes) -> Mapping[str, str]:
        if self._cloud != "aws":
            return dict(self._credentials())
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        request = AWSRequest(method, url, data=body)
        SigV4Auth(Credentials(*self._credentials()), self._service, self._region).add_auth(request)
        return dict(request.headers.items())


def _output(command: Sequence[str], environ: Mapping[str, str]) -> str:
    try:
        done = subprocess.run(
            command, env=environ, cwd="/", stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
            timeout=_PROGRAM_SECONDS,
        )  # fmt: skip
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SignInError(type(error).__name__) from None
    text = done.stdout.decode(errors="replace").strip()
    if done.returncode:
        raise SignInError(text.rpartition("\n")[2][:80])
    return text
