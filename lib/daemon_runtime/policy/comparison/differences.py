"""What a comparison finds."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from daemon_runtime.policy.acl import AclRow

Impact = Literal["widens", "may widen", "narrows", "none"]
IMPACTS: tuple[Impact, ...] = ("widens", "may widen", "narrows", "none")  # gravest first


class Difference(Struct, frozen=True):
    effect: Impact
    text: str

    def about(self, what: str) -> "Difference":
        return Difference(self.effect, f"{what}: {self.text}")

    def doubted(self) -> "Difference":
        return Difference("may widen", self.text)


def widens(text: str) -> Difference:
    return Difference("widens", text)


def may_widen(text: str) -> Difference:
    return Difference("may widen", text)


def effect_of(differences: Iterable[Difference]) -> Impact:
    return min((it.effect for it in differences), key=IMPACTS.index, default="none")


def compare_rows(before: AclRow | None, after: AclRow | None) -> list[Difference]:
    """For an ACL row that is added or removed. A row that says `allow` changes no decision."""
    found = []
    for row, loosening in ((before, "deny"), (after, "pre_approve")):
        if row and row.effect != "allow":
            verb = {"deny": "denies", "pre_approve": "pre-approves"}[row.effect]
            text = f"the ACL {'no longer' if row is before else 'now'} {verb} {row.tool} for {row.agent}"
            found.append(Difference("widens" if row.effect == loosening else "narrows", text))
    return found
