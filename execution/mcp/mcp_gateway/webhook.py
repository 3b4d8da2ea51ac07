"""Announces each new prompt, and how each lasting one ends. The arguments are never sent: they end with the prompt."""

import asyncio
import hmac
import html
import logging
from contextlib import suppress
from typing import Any

import httpx
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

from daemon_runtime.admin.prompts.display import prompt_fields, status_fields
from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.terminal import printable
from daemon_runtime.consent.prompt import Prompt, PromptStatus
from mcp_gateway.feed import Feed

_TIMEOUT_SECONDS = 5
_ATTEMPTS = 4
_PAUSES = wait_exponential(multiplier=0.5)
_LONGEST_NAME = 200

log = logging.getLogger(__name__)


def _as_code(text: str) -> str:
    """Chat programs find no mention, link or formatting in this."""
    return f"`{html.escape(printable(text[:_LONGEST_NAME]), quote=False).replace('`', chr(39))}`"


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error or error.response.status_code == httpx.codes.TOO_MANY_REQUESTS
    return isinstance(error, httpx.TransportError)


def _is_web_url(url: str) -> bool:
    with suppress(httpx.InvalidURL, ValueError):
        parsed = httpx.URL(url)
        return parsed.scheme in ("http", "https") and bool(parsed.host) and 0 < (parsed.port or 80) < 65536
    return False


@retry(retry=retry_if_exception(_may_pass), stop=stop_after_attempt(_ATTEMPTS), wait=_PAUSES, reraise=True)
async def _post(client: httpx.AsyncClient, url: str, body: bytes, headers: dict[str, str]) -> None:
    async with client.stream("POST", url, content=body, headers=headers) as response:
        response.raise_for_status()


def _request(prompt: Prompt, console_url: str) -> dict[str, Any]:
    asked = ", ".join(dict.fromkeys(name for panel in prompt.panels for name in panel.approvers)) or prompt.operator
    agent, tool, asked = map(_as_code, (prompt.agent_sub or "-", prompt.label, asked))
    text = f"{agent} asks {asked} for consent to {tool}: {console_url}/"
    return {"event": "consent_request", "text": text} | prompt_fields(prompt)


def _answer(status: PromptStatus) -> dict[str, Any]:
    prompt = status.prompt
    by = f" by {_as_code(', '.join(status.by))}" if status.state in ("approved", "denied") else ""
    state = "approved, and is used" if status.state == "used" else status.state
    text = f"The call of {_as_code(prompt.label)} by {_as_code(prompt.agent_sub or '-')} is {state}{by}"
    return {"event": "consent_answer", "text": text, "by": status.by} | status_fields(status)


class Webhook:
    def __init__(self, url: str, secret: str | None) -> None:
        self._url, self._secret = url.strip(), secret
        # Neither here nor in the log is the URL repeated: it often is a credential.
        if not _is_web_url(self._url):
            raise InputError("the webhook's address is not a URL; write it as https://HOST/PATH")

    async def run(self, feed: Feed, console_url: str) -> None:
        asked: set[str] = set()
        settled: set[str] = set()
        async with httpx.AsyncClient(timeout=_TIMEOUT_SECONDS) as client, asyncio.TaskGroup() as deliveries:
            async for prompts, error in feed.follow():
                ended = [status for status in feed.lasting if status.state != "pending"]
                events = [_request(it, console_url) for it in prompts if it.consent_id not in asked]
                events += [_answer(it) for it in ended if it.prompt.consent_id not in settled]
                for event in events:
                    deliveries.create_task(self._announce(client, event | {"url": f"{console_url}/"}))
                settled = {status.prompt.consent_id for status in ended}
                if error is None:
                    asked = {prompt.consent_id for prompt in prompts}

    async def _announce(self, client: httpx.AsyncClient, event: dict[str, Any]) -> None:
        body = exact_json.encode(event)
        headers = {"Content-Type": "application/json"}
        if self._secret:
            headers["X-Grantgate-Signature"] = f"sha256={hmac.digest(self._secret.encode(), body, 'sha256').hex()}"
        try:
            await _post(client, self._url, body, headers)
        except httpx.HTTPError as error:
            cause = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else type(error).__name__
            log.warning("the webhook did not take prompt %s (%s); check its URL", event["consent_id"], cause)
