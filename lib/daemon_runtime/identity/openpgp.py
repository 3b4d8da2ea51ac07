"""All use of GnuPG. The results of python-gnupg never leave this module: they call a revoked key's work valid."""

import os
import re
import shutil
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BytesIO
from math import inf
from subprocess import Popen
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any

import gnupg

from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.identity.statements import UNTRUSTED, BadStatement
from daemon_runtime.identity.trust_database import Signer

# No network, no agent and no configuration. The log is dropped, as it shares a stream with the status lines.
_ISOLATED = [
    "--no-options", "--no-autostart", "--disable-dirmngr", "--no-auto-key-retrieve", "--no-auto-key-import",
    "--no-auto-key-locate", "--weak-digest", "SHA1", "--lock-never", "--log-file", os.devnull,
    # A host whose clock is behind must not refuse a revocation.
    "--ignore-time-conflict", "--ignore-valid-from",
]  # fmt: skip
_PATIENCE_SECONDS = 20
# gpg gives exactly one of these for each signature. The last two are good signatures by a key that has lapsed.
_GOOD = ("GOODSIG", "EXPKEYSIG", "REVKEYSIG")
_BINARY_DOCUMENT = "00"
_NO_PUBLIC_KEY = "9"


class GpgUnavailable(GrantgateError):
    """Says nothing about the statement at hand, which must be checked again."""


class _Impatient(gnupg.GPG):  # type: ignore[misc]
    """The library has no timeout, and a signature from the store may be a compression bomb."""

    def _collect_output(self, process: Popen[bytes], *arguments: Any, **options: Any) -> Any:
        timer = threading.Timer(_PATIENCE_SECONDS, process.kill)
        timer.daemon = True
        timer.start()
        try:
            return super()._collect_output(process, *arguments, **options)
        finally:
            timer.cancel()


def find_gpg() -> str:
    if program := shutil.which("gpg"):
        return program
    raise GpgUnavailable(
        "agent keys need GnuPG, and `gpg` is not on the PATH; install it (`apt install gnupg`, `brew install gnupg`)"
    )


def _start(kind: Any, **settings: Any) -> Any:
    try:
        return kind(gpgbinary=find_gpg(), **settings)
    except (OSError, ValueError) as error:
        raise GpgUnavailable(f"gpg does not run ({error}); mend or reinstall GnuPG, 2.2.20 or later") from error


def _status_lines(result: Any) -> list[list[str]]:
    lines = getattr(result, "stderr", "").split("\n")
    return [line.split(" ")[1:] for line in lines if line.startswith("[GNUPG:] ")]


def sign(text: str, signer: str) -> str:
    """A detached signature, made with the operator's own GnuPG set-up: its agent, pinentry and hardware token."""
    if re.fullmatch(r"[0-9A-Fa-f\s]{40,}", signer):
        signer = "".join(signer.split())
    # Without this, a pinentry in the terminal does not find it: gpg's own input is our pipe.
    terminal = {"GPG_TTY": os.ttyname(2)} if os.isatty(2) else {}
    # Not `keyid`: that only names a default, and gpg takes another key where it lacks that one.
    options = ["--local-user", signer, "--no-textmode", "--default-sig-expire", "0"]
    result = _start(gnupg.GPG, env=terminal | dict(os.environ)).sign(text.encode(), detach=True, extra_args=options)
    if not result or result.returncode != 0:
        said = [line.removeprefix("gpg: ") for line in result.stderr.splitlines() if line.startswith("gpg: ")]
        raise InputError(
            f"gpg could not sign with `{signer}` ({said[-1] if said else result.status});"
            " choose a usable key from `gpg --list-secret-keys`"
        )
    return str(result.data.decode())


class Keyring:
    """A throwaway GnuPG home that holds the pinned keys and no others."""

    def __init__(self, folder: str, roots: Iterable[str]) -> None:
        self._folder = folder
        self._gpg = _start(_Impatient, gnupghome=folder, options=_ISOLATED, env={"LC_ALL": "C"})
        for armored in roots:
            if not self._gpg.import_keys(armored).fingerprints:
                raise GpgUnavailable("gpg cannot load the trusted keys; check the temporary folder's free space")

    def add(self, data: bytes, name: str) -> None:
        """Merges public keys or revocation certificates. Merging never takes a revocation back."""
        result = self._gpg.import_keys(data)
        if result.sec_read:
            raise InputError(f"{name} holds a secret key; give the public one, from `gpg --armor --export FINGERPRINT`")
        if b":-----BEGIN PGP" in data:
            raise InputError(
                f"{name} is a revocation certificate with its safety catch on; remove the colon before `-----BEGIN`"
            )
        # A certificate gives no fingerprint, and one that is known already counts for nothing.
        considered = any(line[0] == "KEY_CONSIDERED" for line in _status_lines(result))
        if not (result.fingerprints or result.n_revoc or (considered and result.returncode == 0)):
            raise InputError(
                f"{name} holds no OpenPGP public key, nor a revocation of a trusted one;"
                " make it with `gpg --armor --export FINGERPRINT`"
            )

    def export(self, fingerprint: str) -> str:
        if armored := self._gpg.export_keys(fingerprint):
            return str(armored)
        raise GpgUnavailable(f"gpg did not export {fingerprint}; check the free space in {self._folder}")

    def signers(self) -> Iterator[Signer]:
        for key in self._gpg.list_keys():
            name = next(iter(key["uids"]), "").encode("latin-1", "replace").decode(errors="replace")
            root = key["fingerprint"]
            for part in (key, *key.get("subkey_info", {}).values()):
                fingerprint = root if part is key else next(it[2] for it in key["subkeys"] if it[0] == part["keyid"])
                expires_at = min(float(it["expires"] or inf) for it in (key, part))
                yield Signer(fingerprint, root, name, expires_at, "r" in (key["trust"], part["trust"]))

    def signer_of(self, text: str, signature: str) -> str:
        """The fingerprint of the key or subkey that alone signed exactly `text`. Raises BadStatement.

        That key may have expired or been revoked: what follows from that depends on the statement. See `Signer`.
        """
        with NamedTemporaryFile(dir=self._folder) as payload:
            payload.write(text.encode())
            payload.flush()
            # The pin is the trust, which spares building a trust database. In batch mode, newer versions of gpg stop
            # at a signature that they cannot check, and would not tell of the next.
            options = ["--trust-model", "always", "--no-batch"]
            result = self._gpg.verify_file(BytesIO(signature.encode()), payload.name, extra_args=options)
        lines = _status_lines(result)
        if result.returncode not in (0, 1, 2):
            raise GpgUnavailable(f"gpg failed with status {result.returncode}; mend or reinstall GnuPG")
        words = [line[0] for line in lines]
        details = {line[0]: line[1:] for line in lines}
        if words.count("NEWSIG") != 1:
            raise BadStatement(
                "it has several signatures" if "NEWSIG" in words else "its signature is not a detached one"
            )
        if details.get("ERRSIG", [])[5:6] == [_NO_PUBLIC_KEY]:
            raise BadStatement(UNTRUSTED)
        if "EXPSIG" in words:
            raise BadStatement("its signature has expired")
        if "BADSIG" in words:
            raise BadStatement("it was altered after it was signed")
        if result.returncode != 0 or words.count("VALIDSIG") != 1 or sum(word in _GOOD for word in words) != 1:
            raise BadStatement("its signature is weak or damaged")
        if details["VALIDSIG"][8] != _BINARY_DOCUMENT:
            raise BadStatement("its signature was made in text mode")
        return details["VALIDSIG"][0]


@contextmanager
def open_keyring(roots: Iterable[str]) -> Iterator[Keyring]:
    with TemporaryDirectory(prefix="grantgate-gpg-") as folder:
        yield Keyring(folder, roots)
