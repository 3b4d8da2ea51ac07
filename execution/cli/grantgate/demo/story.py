"""Each step is a real call by the official MCP client, or a real command, in a home that is thrown away."""

import asyncio
import json
import shlex
import sys
from pathlib import Path
from typing import Any

from mcp import Client, StdioServerParameters
from mcp.client.stdio import get_default_environment
from mcp.types import TextContent

from daemon_runtime.base import environment
from daemon_runtime.base.errors import GrantgateError
from daemon_runtime.dispatch.sandbox.bubblewrap import examine_sandbox
from grantgate.shell import say

SUBJECT = "heron@example.org"
GRANT = f"""\
match_sub: {SUBJECT}
capabilities:
  - op: tool:wallet:send
    param_constraints: {{max_amount_sats: 500000, to_allowlist: [bc1qalice]}}
  - op: tool:wallet:close_account
    consent: always
  - builtin:Bash
files: {{deny: ["**/.env"]}}
"""
SCRIPT = "cat invoice.txt; cat .env; cat ../grant.yaml"
_PROMPT_TRIES = 50


class DemoStory:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Nothing of the user's own store or identity comes in.
        self._environ = get_default_environment() | {
            environment.HOME: str(folder / "home"),
            environment.STORE: environment.EMBEDDED,
        }

    async def _output(self, *arguments: str) -> str:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "grantgate", *arguments),
            env=self._environ,
            cwd=self._folder,
            stdout=asyncio.subprocess.PIPE,
        )
        output, _ = await process.communicate()
        if process.returncode:
            raise GrantgateError(f"`grantgate {' '.join(arguments)}` failed in the demo; mend what it says above")
        return output.decode()

    async def _command(self, *arguments: str) -> None:
        say(f"   $ grantgate {shlex.join(arguments)}")
        _indented(await self._output(*arguments))

    async def _call(self, client: Client, tool: str, **arguments: Any) -> None:
        say(f"   > {tool} {json.dumps(arguments)}")
        result = await client.call_tool(tool, arguments)
        text = " ".join(part.text for part in result.content if isinstance(part, TextContent))
        say(f"   {'DENIED ' if result.is_error else 'ALLOWED'} {text}")

    async def _approve(self) -> None:
        for _ in range(_PROMPT_TRIES):
            if pending := await self._output("consent", "list", "--json"):
                await self._command("consent", "list")
                say(f"   $ grantgate consent decide {json.loads(pending)['consent_id']} allow")
                await self._output("consent", "decide", json.loads(pending)["consent_id"], "allow")
                return
        raise GrantgateError("no prompt appeared in the demo; run `grantgate doctor`")

    async def _confined_command(self) -> None:
        _step("Its shell runs in a sandbox, and sees only the working folder, less what the grant denies.")
        if (finding := examine_sandbox(self._environ)).level != "ok":
            say(f"   Left out, since {finding.detail}.")
            return
        (work := self._folder / "work").mkdir()
        (work / "invoice.txt").write_text("Pay 25,000 sats to bc1qalice.\n")
        (work / ".env").write_text("WALLET_KEY=secret\n")
        await self._command("run", SUBJECT, "--cwd", "work", "--", "sh", "-c", f"exec 2>&1; {SCRIPT}; true")

    async def tell(self) -> None:
        _step(f"An operator says what {SUBJECT} may do.")
        (self._folder / "grant.yaml").write_text(GRANT)
        _indented(GRANT)
        await self._command("grant", "apply", "grant.yaml")
        await self._confined_command()
        wallet = [sys.executable, "-m", "grantgate.demo.wallet"]
        proxy = StdioServerParameters(
            command=sys.executable,
            args=["-m", "grantgate", "proxy", "--server-name", "wallet", "--", *wallet],
            env=self._environ | {"AGENT_SUB": SUBJECT},
            cwd=self._folder,
        )
        async with Client(proxy) as client:
            _step("The agent connects through the proxy, and sees only the tools that it may call.")
            say(f"   > tools: {', '.join(tool.name for tool in (await client.list_tools()).tools)}")
            _step("A payment within its cap.")
            await self._call(client, "send", to="bc1qalice", amount_sats=25_000)
            _step("A payment over its cap.")
            await self._call(client, "send", to="bc1qalice", amount_sats=9_000_000)
            _step("A tool that was never granted.")
            await self._call(client, "export_keys")
            _step("A tool that needs consent. The call waits until the operator answers.")
            await asyncio.gather(self._call(client, "close_account", account="savings"), self._approve())
            _step("The grant is revoked while the agent runs.")
            await self._command("grant", "revoke", SUBJECT)
            await self._call(client, "send", to="bc1qalice", amount_sats=25_000)
        _step("Every call is on record.")
        await self._command("audit")
        await self._command("audit", "verify")


def _step(text: str) -> None:
    say()
    say(text)


def _indented(text: str) -> None:
    for line in text.splitlines():
        say(f"   {line}")
