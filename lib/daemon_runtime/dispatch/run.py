"""Runs one agent from start to end.

result = run_agent("heron@example.org", "Pay the invoice.", mcp_config="mcp.json", timeout=600)
print(result.text, result.denied)
"""

import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import TypedDict, Unpack, cast
from uuid import uuid4

from msgspec import Struct

from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.dispatch import parking
from daemon_runtime.dispatch.admission import Refused
from daemon_runtime.dispatch.arguments import checked_arguments, chooses_session
from daemon_runtime.dispatch.gated_run import GatedRun
from daemon_runtime.dispatch.launch import Launch
from daemon_runtime.dispatch.project import MENTION
from daemon_runtime.dispatch.sandbox.attach import exit_status
from daemon_runtime.dispatch.supervisor import Ending, Supervisor
from daemon_runtime.dispatch.transcript import StreamEvent, Transcript
from daemon_runtime.gate.only import Only
from daemon_runtime.home import Home
from daemon_runtime.mcp.config import ConfigSource
from daemon_runtime.policy.grant import Mode
from daemon_runtime.store.protocol import Record

_STDERR_BYTES = 64 << 10
_CANCEL_CHECK_SECONDS = 0.05
_FIXED_ON_RESUME = ("grant_id", "only", "cwd", "claude_args", "no_sandbox")


class RunOptions(TypedDict, total=False):
    mcp_config: ConfigSource | None
    """A file, or what it would hold."""
    gateway: str | None
    """A gateway's URL, in place of `mcp_config`."""
    grant_id: str | None
    """Makes only this one of the subject's grants count."""
    only: Only | None
    """Narrows this run: a file with `capabilities`, or what it would hold."""
    claude: str | Path | None
    claude_args: Sequence[str]
    cwd: str | Path | None
    timeout: float | None
    """Seconds."""
    no_sandbox: bool
    """Runs an enforced agent unconfined. Its records say so."""
    resume: str | None
    """The id of a parked run, which then takes no prompt and keeps its options."""
    environ: Mapping[str, str]
    """In place of `os.environ`, for the store, the config's variables and `claude`."""


class RunResult(Struct, frozen=True, kw_only=True):
    run_id: str
    subject: str
    grant_id: str | None
    mode: Mode
    ending: Ending
    exit_status: int
    """That of `claude`; 128 + N after signal N."""
    text: str
    cost_usd: float | None
    session_id: str | None
    allowed: list[Record]
    denied: list[Record]
    connections: list[Record]
    """Those out of the sandbox that were allowed. The others are among `denied`."""
    sandboxed: bool
    waiting: list[Record]
    """The calls for whose approval a parked run waits, each with its `consent_id`."""
    failed_servers: list[str]
    problems: list[str]
    """A sentence for each thing that went wrong. A denied call is not one."""
    notes: list[str]
    """A sentence for each thing that was left out of the run, such as a variable or a server."""
    stderr: str
    """The end of what `claude` wrote there."""

    @property
    def ok(self) -> bool:
        return not self.problems


def run_agent(
    subject: str = "", prompt: str = "", *, on_event: Callable[[StreamEvent], object] | None = None,
    cancel: threading.Event | None = None, **options: Unpack[RunOptions],
) -> RunResult:  # fmt: skip
    """Raises GrantgateError only before anything has started. No process of the run outlives the call.

    `on_event` gets each of the client's stream-json events, on another thread. If it raises, so does this.
    """
    if unknown := options.keys() - RunOptions.__optional_keys__:
        raise TypeError(f"run_agent() has no option {min(unknown)!r}")
    if not (run_id := options.get("resume")):
        if not prompt.strip():
            raise InputError("the prompt is empty; give one (to `grantgate dispatch`, on standard input)")
        return _run(subject, prompt, options, None, on_event, cancel)
    home = Home.from_environment(options.get("environ", os.environ))
    with parking.resuming(home, run_id) as parked:
        resumed = _as_parked(parked, subject, prompt, options)
        result = _run(parked.subject, parked.prompt, resumed, parked, on_event, cancel)
        # One that failed before it made a call can be tried again.
        if result.ending != "parked" and (result.ok or result.allowed):
            parking.forget(home, run_id)
        return result


def _as_parked(parked: parking.ParkedRun, subject: str, prompt: str, given: RunOptions) -> RunOptions:
    stated = {name: value for name, value in given.items() if value}
    if subject.strip() not in ("", parked.subject):
        raise InputError(f"this run is one of {parked.subject}; leave the subject out")
    if fixed := ["the prompt"] * bool(prompt) + [f"`{it}`" for it in _FIXED_ON_RESUME if it in stated]:
        raise InputError(f"a run goes on as it was started; leave {fixed[0]} out")
    if parked.needs_config and "mcp_config" not in stated:
        raise InputError("this run's MCP config was not a file, and so was not kept; give `mcp_config` again")
    kept = {name: getattr(parked, name) for name in ("mcp_config", "gateway", "claude", "timeout", *_FIXED_ON_RESUME)}
    kept |= {"only": parked.only and exact_json.decode(parked.only), "claude_args": parked.arguments}
    return cast(RunOptions, kept | stated)


def _run(
    subject: str, prompt: str, options: RunOptions, parked: parking.ParkedRun | None,
    on_event: Callable[[StreamEvent], object] | None, cancel: threading.Event | None,
) -> RunResult:  # fmt: skip
    environ, cwd, timeout = options.get("environ", os.environ), options.get("cwd"), options.get("timeout")
    program, config = find_claude(options.get("claude") or "claude", environ), options.get("mcp_config")
    with (
        GatedRun(
            subject,
            mcp_config=config,
            run_id=options.get("resume"),
            gateway=options.get("gateway"),
            grant_id=options.get("grant_id"),
            only=options.get("only"),
            cwd=cwd,
            timeout=timeout,
            no_sandbox=options.get("no_sandbox", False),
            environ=environ,
            claude=program,
        ) as run,
        tempfile.TemporaryFile() as stdin,
        tempfile.TemporaryFile() as stderr,
    ):
        extra = checked_arguments(options.get("claude_args", ()), enforced=run.policy.enforced)
        if parked and run.id != options.get("resume"):
            raise Refused("the run token is another run's; make one with `grantgate key token --run-id`")
        launch = Launch(run, starts_once=True, parks="--no-session-persistence" not in extra)
        stdin.write(prompt.encode(errors="replace"))
        stdin.seek(0)
        # `@path` in a prompt would read that file with no tool call.
        more = {"CLAUDE_CODE_DISABLE_ATTACHMENTS": "1"} if run.policy.enforced and MENTION.search(prompt) else {}
        command = [program, *_flags(launch), *extra]
        # A proxy is told the session when it starts, so it can start early only if we name that.
        session = None if not (run.sandbox and run.servers) or any(map(chooses_session, extra)) else str(uuid4())
        command += [f"--session-id={session}"] if session else []
        with launch.start(command, more, stdin=stdin, stdout=subprocess.PIPE, stderr=stderr) as process:
            if run.servers and session:
                run.servers.start_early(session)
            supervisor = Supervisor(launch, process, on_event)
            ending, why = supervisor.supervise(timeout, cancel or threading.Event())
        stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - _STDERR_BYTES))
        complaints = stderr.read().decode(errors="replace")
        transcript, earlier = supervisor.transcript, set(parked.call_ids if parked else ())
        result = _result(launch, transcript, process.returncode, ending, why, complaints, earlier)
        if result.ending == "parked":
            # The call that the client put off, if any, is the last that was left waiting.
            told = result.waiting[:-1] if transcript.result.get("deferred_tool_use") else result.waiting
            note = parking.ParkedRun(
                subject=result.subject,
                grant_id=result.grant_id,
                only=run.backend.claim.only,
                session_id=result.session_id or "",
                cwd=run.workspace.folder,
                claude=program,
                claude_args=extra,
                mcp_config=os.path.abspath(config) if isinstance(config, str | Path) else None,
                needs_config=isinstance(config, Mapping),
                gateway=options.get("gateway"),
                timeout=timeout,
                no_sandbox=options.get("no_sandbox", False),
                to_repeat=list(dict.fromkeys(f"{it['mcp_server']}:{it['tool_name']}" for it in told)),
                call_ids=[*earlier, *(it["call_id"] for it in (*result.allowed, *result.denied, *result.connections))],
            )
            parking.park(run.home, run.id, note)
        return result


async def run_agent_async(
    subject: str = "", prompt: str = "", *, on_event: Callable[[StreamEvent], Awaitable[object] | object] | None = None,
    **options: Unpack[RunOptions],
) -> RunResult:  # fmt: skip
    """`run_agent` for asyncio. `on_event` runs in the loop, and may be async. Cancelling ends the run first."""
    import asyncio  # slow to import, and `grantgate dispatch` does without
    from concurrent.futures import ThreadPoolExecutor, wait

    loop, cancel = asyncio.get_running_loop(), threading.Event()

    async def deliver(event: StreamEvent) -> None:
        if on_event and not cancel.is_set() and isinstance(returned := on_event(event), Awaitable):
            await returned

    def relay(event: StreamEvent) -> None:
        delivery = asyncio.run_coroutine_threadsafe(deliver(event), loop)
        while not wait([delivery], _CANCEL_CHECK_SECONDS).done:
            if cancel.is_set():
                delivery.cancel()
                return
        delivery.result()

    # A thread of its own: the loop's shared pool would let only a few runs go at once.
    pool = ThreadPoolExecutor(1, "grantgate-run")
    running = loop.run_in_executor(
        pool, lambda: run_agent(subject, prompt, on_event=relay if on_event else None, cancel=cancel, **options)
    )
    pool.shutdown(wait=False)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        cancel.set()
        await asyncio.gather(running, return_exceptions=True)
        raise


def find_claude(name: str | Path, environ: Mapping[str, str]) -> str:
    if found := shutil.which(os.path.expanduser(name), path=environ.get("PATH")):
        return os.path.abspath(found)
    remedy = "install it with `npm install -g @anthropic-ai/claude-code`, or give its path with `--claude`"
    raise InputError(f"there is no program `{name}`; {remedy}")


def _flags(launch: Launch) -> list[str]:
    flags = ["--print", "--output-format", "stream-json", "--verbose", "--strict-mcp-config"]
    flags += ["--mcp-config", str(launch.config_path), "--settings", str(launch.settings_path)]
    if launch.run.policy.enforced:
        flags += ["--setting-sources=", "--permission-mode=dontAsk"]
    return flags + launch.flags


def _result(
    launch: Launch,
    transcript: Transcript,
    status: int,
    ending: Ending,
    why: str | None,
    stderr: str,
    earlier: Container[str],
) -> RunResult:
    last = transcript.result
    claim, failed = launch.run.backend.claim, transcript.failed_servers
    status = exit_status(status)
    problems = [why] if why else []
    if not why and (status or last.get("is_error")):
        said = last.get("errors") or [last.get("result") or last.get("subtype") or stderr.strip()[-300:]]
        problems.append(f"claude failed with status {status}: {str(said[0])[:300] or 'it gave no reason'}")
    for name in failed:
        said = launch.run.servers.last_words(name) if launch.run.servers else ""
        problems.append(f"the server `{name}` failed to start{said and f' ({said})'}; try its command or URL by hand")
    try:
        calls = [call for call in launch.run.backend.calls() if call["call_id"] not in earlier]
    except GrantgateError as error:
        calls = []
        problems.append(f"the run's calls are recorded but cannot be listed here: {error}")
    has_stopped_well = ending == "finished" and not status and launch.parks and last.get("session_id")
    if waiting := parking.waiting_calls(calls) if has_stopped_well else []:
        ending, prompts = "parked", ", ".join(call["consent_id"] for call in waiting)
        problems.append(
            f"the run waits for an answer to {prompts}; then run `grantgate dispatch --resume {launch.run.id}`"
        )
    allowed = [call for call in calls if call.get("result") == "allowed"]
    return RunResult(
        run_id=launch.run.id,
        subject=claim.subject or "",
        grant_id=claim.grant_id,
        mode=launch.run.policy.mode,
        ending=ending,
        exit_status=status,
        text=str(last.get("result") or ""),
        cost_usd=last.get("total_cost_usd"),
        session_id=last.get("session_id"),
        allowed=[call for call in allowed if call.get("kind") != "network"],
        connections=[call for call in allowed if call.get("kind") == "network"],
        sandboxed=launch.run.sandbox is not None,
        denied=[call for call in calls if call.get("result") != "allowed"],
        waiting=waiting,
        notes=launch.run.notes(),
        failed_servers=failed,
        problems=problems,
        stderr=stderr,
    )
