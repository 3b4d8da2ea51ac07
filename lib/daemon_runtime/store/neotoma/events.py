"""Neotoma's event stream. Events carry no values, so each only says that the policy should be read again."""

import threading
from collections.abc import Iterator

from daemon_runtime.base.errors import StoreUnavailable
from daemon_runtime.store.neotoma.client import Client
from daemon_runtime.store.neotoma.replies import Subscription, Subscriptions
from daemon_runtime.store.protocol import POLICY_TYPES

MOST_SUBSCRIPTIONS = 50


def subscriptions(client: Client) -> list[Subscription]:
    return [it for it in client.post("/list_subscriptions", {}, Subscriptions).subscriptions if it.active]


def covers_policy(subscription: Subscription) -> bool:
    is_narrowed = subscription.watch_entity_ids or subscription.watch_event_types
    has_types = set(POLICY_TYPES) <= set(subscription.watch_entity_types or ())
    return subscription.delivery_method == "sse" and has_types and not is_narrowed


def watch(client: Client, stop: threading.Event) -> Iterator[None]:
    """Subscriptions outlive their makers and are few, so all hosts share one."""
    subscription = next(filter(covers_policy, subscriptions(client)), None) or client.post(
        "/subscribe", {"entity_types": POLICY_TYPES, "delivery_method": "sse"}, Subscription, attempts=1
    )
    lines = client.lines("/events/stream", {"subscription_id": subscription.subscription_id})
    try:
        for number, line in enumerate(lines):
            if stop.is_set():
                return
            field, _, value = line.partition(":")
            if number == 0 or (field == "event" and value.strip() != "ping"):
                yield
    except StoreUnavailable:
        # Whoever stopped the watch may have closed the store under it.
        if not stop.is_set():
            raise
