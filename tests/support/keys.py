"""Operators with real GnuPG keys, and agents with keys that they vouch for.

with Operator() as operator:
    thumbprint = operator.mint(host)    # trusts the operator in that host first
    token = run_token(host)
    operator.revoke(host)
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from daemon_runtime.admin.keys import minting, registry, trust
from daemon_runtime.identity.tokens import issue_run_token
from tests.support.host import AGENT
from tests.support.peers import need


class Operator:
    """`made_at`, such as "20200101T000000", sets gpg's clock for all that the operator does."""

    def __init__(self, name="ops", expires="never", made_at=None):
        self._gpg = need("gpg")
        # gpg-agent's sockets do not fit under pytest's long paths.
        self.folder = Path(tempfile.mkdtemp(prefix="gg-", dir="/tmp"))
        self.env = {"GNUPGHOME": str(self.folder)}
        """For `host.run("key", ..., **operator.env)`."""
        self.set_clock(made_at)
        self.gpg("--quick-generate-key", f"{name}@example.org", "ed25519", "sign", expires)
        self.fingerprint = self.fingerprints()[0]

    def set_clock(self, moment):
        (self.folder / "gpg.conf").write_text(f"faked-system-time {moment}!\n" if moment else "")

    def gpg(self, *arguments, input=None):
        command = [self._gpg, "--homedir", self.folder, "--batch", "--pinentry-mode", "loopback", "--passphrase", ""]
        done = subprocess.run([*command, *arguments], input=input, capture_output=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def fingerprints(self):
        """The primary key's, then its subkeys'."""
        lines = self.gpg("--with-colons", "--list-keys").decode().splitlines()
        return [line.split(":")[9] for line in lines if line.startswith("fpr:")]

    def export(self):
        """The path of the public key as it is now."""
        path = self.folder / "public.asc"
        path.write_bytes(self.gpg("--armor", "--export"))
        return path

    def certificate(self):
        """The path of a certificate that revokes the operator's own key."""
        path = self.folder / "revoke.asc"
        guarded = (self.folder / "openpgp-revocs.d" / f"{self.fingerprint}.rev").read_text()
        path.write_text(guarded.replace(":-----BEGIN", "-----BEGIN"))
        return path

    def sign(self, text, *options):
        return self.gpg("--armor", "--detach-sign", *options, input=text.encode()).decode()

    def trust(self, host):
        trust.trust(host.location, self.export())

    def mint(self, host, sub=AGENT, issuer=None):
        """Returns the new key's thumbprint."""
        if self.fingerprint not in [signer.fingerprint for signer in trust.trusted(host.location)]:
            self.trust(host)
        with host.store() as store, mock.patch.dict(os.environ, self.env):
            return minting.bind(store, minting.new_key(sub), self.fingerprint, issuer)[0].thumbprint

    def sign_revocations(self, host, name=AGENT):
        with host.store() as store, mock.patch.dict(os.environ, self.env):
            return registry.sign_revocations(host.home, registry.list_keys(store), name, self.fingerprint)

    def revoke(self, host, name=AGENT):
        """`name` is a subject or a thumbprint."""
        revocations = self.sign_revocations(host, name)
        with host.store() as store:
            registry.publish(store, revocations)

    def close(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run([need("gpgconf"), "--homedir", self.folder, "--kill", "all"], timeout=30)
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def run_token(host, sub=AGENT, *, grant_id=None, run_id="run-test", lifetime=600, operator=None):
    return issue_run_token(host.home, sub, grant_id=grant_id, run_id=run_id, lifetime=lifetime, operator=operator)
