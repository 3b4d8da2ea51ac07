"""A person's answer, wherever it is given."""

from contextlib import closing

from daemon_runtime.admin.acl import exactly, put_row
from daemon_runtime.base.errors import GrantgateError, InputError, StoreError
from daemon_runtime.base.spelling import snake_case
from daemon_runtime.consent.broker import CHOICES, Broker, Choice, Prompt
from daemon_runtime.store.backends import open_location
from daemon_runtime.store.location import StoreLocation


def parse_choice(text: str) -> Choice:
    """Takes the API's spelling and the command line's."""
    written = snake_case(text[:40]).replace("allow_session", "allow_for_session")
    if written in CHOICES:
        return written
    raise InputError(f"`{text[:40]}` is not an answer; use allow, allow_for_session, deny or deny_forever")


def choices_for(prompt: Prompt) -> tuple[Choice, ...]:
    """An ACL row names an agent and a tool, so nothing else can be denied for good."""
    nameable = prompt.agent_sub and prompt.kind in ("tool", "builtin")
    return CHOICES if nameable else tuple(choice for choice in CHOICES if choice != "deny_forever")


def answer_prompt(broker: Broker, location: StoreLocation, prompt: Prompt, choice: Choice, by: str) -> str | None:
    """Returns the id of the ACL row that `deny_forever` stores. The caller has checked that `by` may answer."""
    if choice not in choices_for(prompt):
        raise InputError(
            "only a named agent's tool can be denied forever; answer deny, and change the grant or the ACL"
        )
    if choice != "deny_forever":
        broker.answer(prompt.consent_id, choice, by)
        return None
    with closing(open_location(location)) as store:
        # The answer comes first: one that loses the race must leave no row.
        broker.answer(prompt.consent_id, choice, by)
        operator, agent, tool = map(exactly, (prompt.operator, prompt.agent_sub, prompt.label))
        try:
            return put_row(store, operator, agent, tool, "deny", by)[0].id
        except GrantgateError as error:
            raise StoreError(
                f"this call is denied, but later ones are not: no ACL row was stored ({error});"
                " add it with `grantgate acl add`"
            ) from error
