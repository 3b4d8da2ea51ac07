"""The tables of budgets and prompts, which a store may hold for all of its hosts, in SQL that any of them reads."""

SPENDING = """
CREATE TABLE spending (
  account TEXT NOT NULL, seq BIGINT NOT NULL, spent_at DOUBLE PRECISION NOT NULL,
  total_before TEXT NOT NULL, amount TEXT NOT NULL, PRIMARY KEY (account, seq));
CREATE INDEX spending_by_time ON spending (account, spent_at, seq)
"""
PROMPTS = """
CREATE TABLE prompts (
  consent_id TEXT PRIMARY KEY, operator TEXT NOT NULL, agent_sub TEXT NOT NULL, run_id TEXT NOT NULL,
  kind TEXT NOT NULL, mcp_server TEXT NOT NULL, tool_name TEXT NOT NULL, asked_by TEXT NOT NULL,
  created_at DOUBLE PRECISION NOT NULL, expires_at DOUBLE PRECISION NOT NULL,
  host TEXT NOT NULL, pid BIGINT NOT NULL, alive_until DOUBLE PRECISION NOT NULL);
CREATE TABLE prompt_arguments (consent_id TEXT PRIMARY KEY, arguments TEXT NOT NULL);
CREATE TABLE answers (
  consent_id TEXT PRIMARY KEY, operator TEXT NOT NULL, agent_sub TEXT NOT NULL, run_id TEXT NOT NULL,
  kind TEXT NOT NULL, mcp_server TEXT NOT NULL, tool_name TEXT NOT NULL,
  choice TEXT NOT NULL, answered_by TEXT NOT NULL, answered_at DOUBLE PRECISION NOT NULL);
CREATE INDEX answers_by_run ON answers (run_id)
"""
