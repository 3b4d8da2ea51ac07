PRAGMA journal_mode = delete;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE answers (
  consent_id TEXT PRIMARY KEY, operator TEXT NOT NULL, agent_sub TEXT NOT NULL, run_id TEXT NOT NULL,
  kind TEXT NOT NULL, mcp_server TEXT NOT NULL, tool_name TEXT NOT NULL,
  choice TEXT NOT NULL, answered_by TEXT NOT NULL, answered_at DOUBLE PRECISION NOT NULL);
CREATE TABLE prompt_arguments (consent_id TEXT PRIMARY KEY, arguments TEXT NOT NULL);
CREATE TABLE prompts (
  consent_id TEXT PRIMARY KEY, operator TEXT NOT NULL, agent_sub TEXT NOT NULL, run_id TEXT NOT NULL,
  kind TEXT NOT NULL, mcp_server TEXT NOT NULL, tool_name TEXT NOT NULL, asked_by TEXT NOT NULL,
  created_at DOUBLE PRECISION NOT NULL, expires_at DOUBLE PRECISION NOT NULL,
  host TEXT NOT NULL, pid BIGINT NOT NULL, alive_until DOUBLE PRECISION NOT NULL);
CREATE INDEX answers_by_run ON answers (run_id)
;
COMMIT;
