"""How Claude Code names tools."""

import re

from daemon_runtime.policy.capability import SHELLS

MCP_PREFIX = "mcp__"
# Claude Code's own tools, present and past.
BUILTINS = (
    *SHELLS, "Agent", "AskUserQuestion", "BashOutput", "CronCreate", "CronDelete", "CronList", "Edit", "EnterPlanMode",
    "EnterWorktree", "ExitPlanMode", "ExitWorktree", "Glob", "Grep", "KillBash", "KillShell", "LS", "LSP",
    "ListMcpResourcesTool", "Monitor", "MultiEdit", "NotebookEdit", "NotebookRead", "Read", "ReadMcpResourceTool",
    "SendMessage", "Skill", "SlashCommand", "Task", "TaskCreate", "TaskGet", "TaskList", "TaskOutput", "TaskStop",
    "TaskUpdate", "TodoRead", "TodoWrite", "ToolSearch", "WebFetch", "WebSearch", "Write",
)  # fmt: skip


def claude_spelling(name: str) -> str:
    """Of a server or a tool. The client replaces each UTF-16 unit that it cannot use."""
    return re.sub(r"[^A-Za-z0-9_-]", lambda match: "_" * (1 + (match[0] > "\uffff")), name)
