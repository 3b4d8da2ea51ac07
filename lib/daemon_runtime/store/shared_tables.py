"""The tables of budgets, prompts and marks, which a store may hold for its hosts, in SQL that any store reads."""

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
RUN_NOTES = """
CREATE TABLE IF NOT EXISTS run_notes (
  topic TEXT NOT NULL, name TEXT NOT NULL, note TEXT NOT NULL, noted_at DOUBLE PRECISION NOT NULL,
  PRIMARY KEY (topic, name));
CREATE INDEX IF NOT EXISTS run_notes_by_age ON run_notes (noted_at)
"""
# Added after the first release, whose hosts read only the tables above. None of these holds a call's arguments.
APPROVALS = """
CREATE TABLE IF NOT EXISTS prompt_terms (
  consent_id TEXT PRIMARY KEY, operator TEXT NOT NULL, agent_sub TEXT NOT NULL, run_id TEXT NOT NULL,
  kind TEXT NOT NULL, mcp_server TEXT NOT NULL, tool_name TEXT NOT NULL, asked_by TEXT NOT NULL,
  created_at DOUBLE PRECISION NOT NULL, expires_at DOUBLE PRECISION NOT NULL, terms TEXT NOT NULL, call_digest TEXT);
CREATE INDEX IF NOT EXISTS prompt_terms_by_call ON prompt_terms (call_digest);
CREATE INDEX IF NOT EXISTS prompt_terms_by_expiry ON prompt_terms (expires_at);
CREATE TABLE IF NOT EXISTS prompt_votes (
  consent_id TEXT NOT NULL, voter TEXT NOT NULL, choice TEXT NOT NULL, authenticated INTEGER NOT NULL,
  voted_at DOUBLE PRECISION NOT NULL, seen TEXT NOT NULL, PRIMARY KEY (consent_id, voter));
CREATE TABLE IF NOT EXISTS prompt_runs (
  consent_id TEXT NOT NULL, run_id TEXT NOT NULL, has_left INTEGER NOT NULL,
  PRIMARY KEY (run_id, consent_id, has_left));
CREATE INDEX IF NOT EXISTS prompt_runs_by_prompt ON prompt_runs (consent_id);
CREATE TABLE IF NOT EXISTS prompt_endings (
  consent_id TEXT PRIMARY KEY, ending TEXT NOT NULL, call_id TEXT, decision TEXT, outcome TEXT);
CREATE TABLE IF NOT EXISTS prompt_allowances (
  consent_id TEXT PRIMARY KEY, operator TEXT NOT NULL, agent_sub TEXT NOT NULL, run_id TEXT NOT NULL,
  kind TEXT NOT NULL, mcp_server TEXT NOT NULL, tool_name TEXT NOT NULL, given_by TEXT NOT NULL,
  authenticated INTEGER NOT NULL, given_at DOUBLE PRECISION NOT NULL, coverage TEXT NOT NULL)
"""
