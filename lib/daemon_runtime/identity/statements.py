"""What operators sign, and how an entity carries it. Only the signed text counts; the other fields are for reading."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from daemon_runtime.base.exact_json import canonical
from daemon_runtime.identity.jwk import Bytes32, PublicKey
from daemon_runtime.store.protocol import KEY, REVOCATION
from daemon_runtime.store.schemas import name_digest

MOST_CHARACTERS = 16_384
UNTRUSTED = "its signer is not trusted on this host"


class BadStatement(Exception):
    """A statement is not accepted. The message is a clause that says why."""


class _StatementFields(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="statement"):
    """The tag is signed too, so that one kind cannot pass for the other."""

    agent_sub: str
    thumbprint: Bytes32
    created_at: str


class Binding(_StatementFields, frozen=True, kw_only=True, tag=f"grantgate/{KEY}/1"):
    public_key: PublicKey
    issuer: str | None = None


class Revocation(_StatementFields, frozen=True, kw_only=True, tag=f"grantgate/{REVOCATION}/1"):
    reason: str | None = None


Statement = Binding | Revocation
_decoder: msgspec.json.Decoder[Statement] = msgspec.json.Decoder(Statement)


def text_of(statement: Statement) -> str:
    return canonical(statement).decode()


class Signed(Struct, frozen=True):
    """A well-formed statement, with a signature that may or may not be good."""

    statement: Statement
    text: str
    signature: str

    @classmethod
    def parse(cls, text: str, signature: str) -> "Signed":
        try:
            statement = _decoder.decode(text)
        except (ValueError, RecursionError):
            raise BadStatement("its statement is malformed") from None
        if isinstance(statement, Binding) and statement.public_key.thumbprint != statement.thumbprint:
            raise BadStatement("its thumbprint is not that of its key")
        return cls(statement, text, signature)

    @classmethod
    def from_fields(cls, entity_type: str, fields: Mapping[str, Any]) -> "Signed":
        text, signature = fields.get("statement"), fields.get("signature")
        if not (text and isinstance(text, str) and signature and isinstance(signature, str)):
            raise BadStatement("it is not signed")
        if max(len(text), len(signature)) > MOST_CHARACTERS:
            raise BadStatement(f"its statement or signature is longer than {MOST_CHARACTERS} characters")
        signed = cls.parse(text, signature)
        if signed.entity_type != entity_type:
            raise BadStatement(f"its statement was signed for the type {signed.entity_type}")
        return signed

    @property
    def entity_type(self) -> str:
        return KEY if isinstance(self.statement, Binding) else REVOCATION

    @property
    def digest(self) -> str:
        return name_digest(self.text, self.signature)

    def _readable_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self.statement)
        del fields["statement"]
        return fields

    def fields(self) -> dict[str, Any]:
        signed = {"statement_id": self.digest, "statement": self.text, "signature": self.signature}
        return self._readable_fields() | signed

    def altered_field(self, fields: Mapping[str, Any]) -> str | None:
        """The first field in which an entity says something else than its signed text."""
        return next((name for name, value in self._readable_fields().items() if fields.get(name) != value), None)
