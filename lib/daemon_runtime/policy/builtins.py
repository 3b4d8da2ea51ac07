"""How Claude Code names tools."""

import re

MCP_PREFIX = "mcp__"
# Each runs its `command` argument. Bash and Monitor hand it to bash or zsh, and PowerShell has a language of its own.
COMMAND_TOOLS = ("Bash", "Monitor", "PowerShell")
SUBAGENT_TOOLS = ("Agent", "Skill", "Workflow")
"""Each can start a sub-agent."""

_SHELL_ARGUMENTS = "command timeout description run_in_background dangerouslyDisableSandbox"
# From the schemas that Claude Code gives the model.
ARGUMENTS: dict[str, frozenset[str]] = {
    name: frozenset(arguments.split())
    for name, arguments in {
        "Agent": "description prompt subagent_type model effort run_in_background isolation",
        "Bash": _SHELL_ARGUMENTS,
        "CronCreate": "cron prompt recurring durable",
        "CronDelete": "id",
        "CronList": "",
        "Edit": "file_path old_string new_string replace_all",
        "EnterWorktree": "name path",
        "ExitWorktree": "action discard_changes",
        "Glob": "pattern path",
        "Grep": "pattern path glob output_mode -B -A -C context -n -i -o type head_limit offset multiline",
        "ListAgents": "channel q cursor",
        "ListMcpResourcesTool": "server",
        "Monitor": "description timeout_ms command ws",
        "NotebookEdit": "notebook_path cell_id new_source cell_type edit_mode",
        "PowerShell": _SHELL_ARGUMENTS,
        "Read": "file_path offset limit pages allow_large",
        "ReadMcpResourceDirTool": "server uri",
        "ReadMcpResourceTool": "server uri",
        "ReportFindings": "level findings",
        "ScheduleWakeup": "delaySeconds reason prompt stop noop",
        "SendMessage": "to summary message notify_when_idle",
        "Skill": "skill args",
        "TaskCreate": "subject description activeForm metadata",
        "TaskGet": "taskId",
        "TaskList": "",
        "TaskStop": "task_id shell_id",
        "TaskUpdate": "taskId subject description activeForm status addBlocks addBlockedBy owner metadata",
        "WebFetch": "url prompt offset",
        "WebSearch": "query allowed_domains blocked_domains",
        "Workflow": "script name description title args scriptPath resumeFromRunId",
        "Write": "file_path content",
    }.items()
}
_RENAMED = {"Task": "Agent", "KillBash": "TaskStop", "KillShell": "TaskStop", "BashOutput": "TaskOutput"}
# Claude Code's own tools, present and past. The last are offered only to a person's session, or no longer.
BUILTINS = (
    *ARGUMENTS, *_RENAMED, "AskUserQuestion", "EnterPlanMode", "ExitPlanMode", "LS", "LSP", "MultiEdit", "NotebookRead",
    "SlashCommand", "TaskOutput", "TodoRead", "TodoWrite", "ToolSearch",
)  # fmt: skip


def current_name(name: str) -> str:
    """A built-in's old name means its new one."""
    return _RENAMED.get(name, name)


def claude_spelling(name: str) -> str:
    """Of a server or a tool. The client replaces each UTF-16 unit that it cannot use."""
    return re.sub(r"[^A-Za-z0-9_-]", lambda match: "_" * (1 + (match[0] > "\uffff")), name)
