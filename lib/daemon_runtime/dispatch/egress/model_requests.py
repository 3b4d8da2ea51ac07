"""Finds what, in a request to a model, would have its provider contact another host on the agent's behalf.

The shapes are those of Anthropic's Messages API, and of OpenAI's Responses and Chat Completions.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

# Above what either provider takes.
MOST_BODY_BYTES = 64 << 20

_SEARCH = "search the web"
_FETCH_TOOL, _SEARCH_TOOL = re.compile(r"web_fetch[\d_]*"), re.compile(r"web_search(_preview)?[\d_]*")
_URL_KEYS = ("image_url", "file_url", "audio_url", "video_url")
# These hold a tool's own JSON, which the provider does not act on.
_OPAQUE_KEYS = ("input_schema", "input_examples", "output_schema", "parameters", "schema", "arguments", "metadata")
_TOOL_USES = ("tool_use", "server_tool_use", "mcp_tool_use")


def request_refusal(body: bytes, *, may_search: bool) -> str | None:
    """Why the body must not be sent."""
    try:
        # As pairs, so that a repeated key is seen: the provider might take the other value.
        errands = set(_errands(json.loads(body.decode() or "{}", object_pairs_hook=tuple)))
    except (ValueError, RecursionError):
        return "the gate cannot read this request to the model; send uncompressed JSON in UTF-8, with no key twice"
    if others := errands - {_SEARCH}:
        return f"this request would have the model's provider {min(others)}, past `hosts`; do that from the sandbox"
    if errands and not may_search:
        return f"this request would have the model's provider {_SEARCH}; leave that out, or grant builtin:WebSearch"
    return None


def _errands(document: object) -> Iterator[str]:
    pending = [document]
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, tuple):
            # A gateway in front of the provider may ignore a key's case.
            fields = {key.casefold(): value for key, value in node}
            if len(fields) != len(node):
                raise ValueError("a key is repeated")
            kind = fields["type"].lower() if isinstance(fields.get("type"), str) else ""
            if errand := _errand(kind, fields):
                yield errand
            opaque = (*_OPAQUE_KEYS, "input") if kind in _TOOL_USES and node is not document else _OPAQUE_KEYS
            pending += (it for key, it in fields.items() if key not in opaque)


def _errand(kind: str, fields: dict[str, Any]) -> str | None:
    if fields.get("mcp_servers") or fields.get("server_url") or kind == "mcp":
        return "call an MCP server"
    if _FETCH_TOOL.fullmatch(kind):
        return "run its web fetch tool"
    if kind == "allowlist" and fields.get("allowed_domains"):
        return "open a container's network"
    sources = [fields[key] for key in (*_URL_KEYS, "source") if key in fields]
    urls = [it for source in sources if isinstance(source, tuple) for key, it in source if key.casefold() == "url"]
    urls += (fields[key] for key in _URL_KEYS if isinstance(fields.get(key), str))
    if any(url and not (isinstance(url, str) and url.startswith("data:")) for url in urls):
        return "download a file from a URL"
    # Without `external_web_access`, the search is of the provider's own copies.
    is_search = _SEARCH_TOOL.fullmatch(kind) and fields.get("external_web_access") is not False
    is_search_model = isinstance(model := fields.get("model"), str) and "-search-" in model
    return _SEARCH if is_search or is_search_model or fields.get("web_search_options") is not None else None
