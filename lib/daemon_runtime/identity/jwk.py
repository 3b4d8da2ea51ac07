"""P-256 keys as JSON Web Keys. The libraries load only when a key is used, since most gates have none."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from hashlib import sha256
from typing import Annotated, Literal

from msgspec import Meta, Struct, to_builtins

from daemon_runtime.base.exact_json import canonical

# 32 bytes in base64url. The last character has two spare bits: were they free, one key had many thumbprints.
Bytes32 = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{42}[AEIMQUYcgkosw048]\Z")]


def decode_base64url(text: str) -> bytes:
    """Raises ValueError for all but the one way to write those bytes."""
    data = urlsafe_b64decode(text + "==")
    if _encode_base64url(data) != text:
        raise ValueError("not base64url")
    return data


def _encode_base64url(data: bytes) -> str:
    return urlsafe_b64encode(data).rstrip(b"=").decode()


def _integer(text: str) -> int:
    return int.from_bytes(decode_base64url(text))


class PublicKey(Struct, frozen=True):
    kty: Literal["EC"]
    crv: Literal["P-256"]
    x: Bytes32
    y: Bytes32

    @property
    def thumbprint(self) -> str:
        """RFC 7638, with SHA-256."""
        return _encode_base64url(sha256(canonical(self)).digest())

    def belongs_to(self, secret: str) -> bool:
        """Whether `secret` is this key's `d`."""
        from cryptography.hazmat.primitives.asymmetric import ec  # loads in an eighth of joserfc's time

        try:
            point = ec.derive_private_key(_integer(secret), ec.SECP256R1()).public_key().public_numbers()
        except ValueError:
            return False
        return (point.x, point.y) == (_integer(self.x), _integer(self.y))

    def signed(self, token: str) -> bool:
        """Whether the JWT has this key's ES256 signature."""
        from joserfc import errors, jwk, jws

        try:
            jws.deserialize_compact(token, jwk.ECKey.import_key(to_builtins(self)), algorithms=["ES256"])
        except (errors.JoseError, ValueError):
            return False
        return True
