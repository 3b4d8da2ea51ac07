-- Run once, in the schema `grantgate`, after the tables of budgets and prompts.

CREATE TABLE state (format integer NOT NULL, policy_stamp uuid NOT NULL DEFAULT gen_random_uuid());
CREATE TABLE schemas (entity_type text PRIMARY KEY, schema text NOT NULL);

-- `json` keeps a grant as it was written; `jsonb` would reorder its keys.
CREATE TABLE entities (
  entity_id text PRIMARY KEY, entity_type text NOT NULL, holder text NOT NULL,
  snapshot json NOT NULL CHECK (json_typeof(snapshot) = 'object'), rowid bigint GENERATED ALWAYS AS IDENTITY);
CREATE INDEX entities_by_holder ON entities (entity_type, holder);
CREATE TABLE observations (
  entity_id text NOT NULL, fields text NOT NULL, observed_at text NOT NULL, rowid bigint GENERATED ALWAYS AS IDENTITY);
CREATE INDEX observations_by_entity ON observations (entity_id);

-- "C" orders as every other store does, whatever the database's locale is.
CREATE TABLE records (
  call_id text COLLATE "C" PRIMARY KEY, observed_at text COLLATE "C" NOT NULL, agent_sub text COLLATE "C",
  operator text COLLATE "C", snapshot jsonb NOT NULL, delivered_by text NOT NULL DEFAULT session_user);
CREATE INDEX records_by_time ON records (observed_at, call_id);
CREATE INDEX records_by_agent ON records (agent_sub, observed_at, call_id);
CREATE INDEX records_by_operator ON records (operator, observed_at, call_id);

-- A prompt's arguments must reach neither the write-ahead log nor, through it, a replica or an archive.
ALTER TABLE prompt_arguments SET UNLOGGED;
ALTER TABLE prompts SET UNLOGGED;
ALTER TABLE prompts ADD raised_by text NOT NULL DEFAULT session_user;
ALTER TABLE prompts ADD FOREIGN KEY (consent_id) REFERENCES prompt_arguments DEFERRABLE INITIALLY DEFERRED;
ALTER TABLE prompt_arguments ADD FOREIGN KEY (consent_id) REFERENCES prompts DEFERRABLE INITIALLY DEFERRED;
CREATE TABLE used_consent_ids (consent_id text PRIMARY KEY, used_at timestamptz NOT NULL DEFAULT now());
CREATE INDEX used_consent_ids_by_time ON used_consent_ids (used_at);

ALTER TABLE records ENABLE ROW LEVEL SECURITY;
ALTER TABLE spending ENABLE ROW LEVEL SECURITY;
ALTER TABLE prompts ENABLE ROW LEVEL SECURITY;
ALTER TABLE prompt_arguments ENABLE ROW LEVEL SECURITY;
