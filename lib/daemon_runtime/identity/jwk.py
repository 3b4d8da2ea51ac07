"""P-256 keys as JSON Web Keys.

A keyed hook checks a proof on every call, so this uses `cryptography` alone: joserfc takes ten times as long to load.
"""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from hashlib import sha256
from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta, Struct

from daemon_runtime.base.exact_json import canonical

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicNumbers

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

    def _numbers(self) -> "EllipticCurvePublicNumbers":
        from cryptography.hazmat.primitives.asymmetric import ec

        return ec.EllipticCurvePublicNumbers(_integer(self.x), _integer(self.y), ec.SECP256R1())

    def belongs_to(self, secret: str) -> bool:
        """Whether `secret` is this key's `d`."""
        from cryptography.hazmat.primitives.asymmetric import ec

        try:
            return (
                ec.derive_private_key(_integer(secret), ec.SECP256R1()).public_key().public_numbers() == self._numbers()
            )
        except ValueError:
            return False

    def signed(self, message: bytes, signature: bytes) -> bool:
        """ES256: the signature is `r` and `s`, 32 bytes each."""
        from cryptography.exceptions import InvalidSignature
        from cryptography.hazmat.primitives.asymmetric import ec, utils
        from cryptography.hazmat.primitives.hashes import SHA256

        encoded = utils.encode_dss_signature(int.from_bytes(signature[:32]), int.from_bytes(signature[32:64]))
        try:
            self._numbers().public_key().verify(encoded, message, ec.ECDSA(SHA256()))
        except (InvalidSignature, ValueError):
            return False
        return len(signature) == 64
