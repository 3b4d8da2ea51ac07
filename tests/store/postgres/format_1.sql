-- A database that the first release wrote, as pg_dump gave it. Never make it anew.
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
CREATE SCHEMA grantgate;
CREATE FUNCTION grantgate.announce() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
  -- Random, since a counter would repeat its values after a restore from backup.
  UPDATE grantgate.state SET policy_stamp = gen_random_uuid();
  NOTIFY grantgate_policy;
  RETURN NULL;
END $$;
CREATE FUNCTION grantgate.check_spending() RETURNS trigger
    LANGUAGE plpgsql
    SET search_path TO 'grantgate', 'pg_temp'
    AS $_$
DECLARE
  previous spending;
BEGIN
  SELECT * INTO previous FROM spending WHERE account = NEW.account ORDER BY seq DESC LIMIT 1;
  IF NEW.seq <> coalesce(previous.seq, 0) + 1 OR NEW.spent_at < previous.spent_at OR NEW.amount !~ '^[0-9]{1,255}$'
    OR NEW.total_before <> coalesce(previous.total_before::numeric + previous.amount::numeric, 0)::text
  THEN
    RAISE 'a budget can only be added to; reserve through the ledger';
  END IF;
  IF NEW.spent_at < seconds_now() - 60 OR NEW.spent_at > greatest(seconds_now() + 60, previous.spent_at)
  THEN
    RAISE 'the clocks of this host and the database differ by over 60 s; set both by NTP';
  END IF;
  RETURN NEW;
END $_$;
CREATE FUNCTION grantgate.deliver(batch jsonb) RETURNS SETOF text
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'grantgate', 'pg_temp'
    AS $$
DECLARE
  ending CONSTANT text[] := '{outcome, latency_ms, consent, consent_by, consent_latency_ms}';
  by_operator CONSTANT boolean := is_operator();
  sent jsonb;
  held records;
  amended jsonb;
BEGIN
  FOR sent IN
    WITH new AS (
      INSERT INTO records
      SELECT it->>'call_id', coalesce(it->>'observed_at', ''), it->>'agent_sub', it->>'operator', it
      FROM jsonb_array_elements(batch) it
      ON CONFLICT DO NOTHING RETURNING call_id)
    SELECT it FROM jsonb_array_elements(batch) it WHERE it->>'call_id' NOT IN (SELECT call_id FROM new)
  LOOP
    SELECT * INTO held FROM records WHERE call_id = sent->>'call_id' FOR UPDATE;
    amended := held.snapshot || sent;
    CONTINUE WHEN amended = held.snapshot;
    -- A decision that comes again after the end of its call.
    CONTINUE WHEN held.snapshot ?& '{result, latency_ms}' AND sent ? 'result' AND NOT sent ? 'latency_ms'
      AND amended - ending = held.snapshot - ending;
    -- An end that came before its decision, which was set aside and is now sent again.
    IF NOT held.snapshot ? 'result' AND sent ? 'result' THEN
      amended := sent || held.snapshot;
    END IF;
    IF by_operator OR held.delivered_by = session_user AND (
      NOT held.snapshot ? 'result' OR NOT held.snapshot ? 'latency_ms' AND amended - ending = held.snapshot - ending)
    THEN
      UPDATE records SET snapshot = jsonb_strip_nulls(amended), observed_at = coalesce(amended->>'observed_at', ''),
        agent_sub = amended->>'agent_sub', operator = amended->>'operator'
      WHERE call_id = held.call_id;
    ELSE
      RETURN NEXT held.call_id;
    END IF;
  END LOOP;
END $$;
CREATE FUNCTION grantgate.is_operator() RETURNS boolean
    LANGUAGE sql STABLE
    RETURN has_table_privilege(SESSION_USER, 'grantgate.entities'::text, 'UPDATE'::text);
CREATE FUNCTION grantgate.seconds_now() RETURNS double precision
    LANGUAGE sql
    RETURN EXTRACT(epoch FROM clock_timestamp());
CREATE FUNCTION grantgate.use_consent_id() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'grantgate', 'pg_temp'
    AS $$
BEGIN
  DELETE FROM used_consent_ids WHERE used_at < now() - interval '30 days';
  INSERT INTO used_consent_ids VALUES (NEW.consent_id) ON CONFLICT DO NOTHING;
  IF NOT FOUND THEN
    RAISE 'a prompt cannot be replaced; raise a new one';
  END IF;
  RETURN NEW;
END $$;
CREATE TABLE grantgate.answers (
    consent_id text NOT NULL,
    operator text NOT NULL,
    agent_sub text NOT NULL,
    run_id text NOT NULL,
    kind text NOT NULL,
    mcp_server text NOT NULL,
    tool_name text NOT NULL,
    choice text NOT NULL,
    answered_by text NOT NULL,
    answered_at double precision NOT NULL
);
CREATE TABLE grantgate.entities (
    entity_id text NOT NULL,
    entity_type text NOT NULL,
    holder text NOT NULL,
    snapshot json NOT NULL,
    rowid bigint NOT NULL,
    CONSTRAINT entities_snapshot_check CHECK ((json_typeof(snapshot) = 'object'::text))
);
ALTER TABLE grantgate.entities ALTER COLUMN rowid ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME grantgate.entities_rowid_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE grantgate.observations (
    entity_id text NOT NULL,
    fields text NOT NULL,
    observed_at text NOT NULL,
    rowid bigint NOT NULL
);
ALTER TABLE grantgate.observations ALTER COLUMN rowid ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME grantgate.observations_rowid_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE UNLOGGED TABLE grantgate.prompt_arguments (
    consent_id text NOT NULL,
    arguments text NOT NULL
);
CREATE UNLOGGED TABLE grantgate.prompts (
    consent_id text NOT NULL,
    operator text NOT NULL,
    agent_sub text NOT NULL,
    run_id text NOT NULL,
    kind text NOT NULL,
    mcp_server text NOT NULL,
    tool_name text NOT NULL,
    asked_by text NOT NULL,
    created_at double precision NOT NULL,
    expires_at double precision NOT NULL,
    host text NOT NULL,
    pid bigint NOT NULL,
    alive_until double precision NOT NULL,
    raised_by text DEFAULT SESSION_USER NOT NULL
);
CREATE TABLE grantgate.records (
    call_id text NOT NULL COLLATE pg_catalog."C",
    observed_at text NOT NULL COLLATE pg_catalog."C",
    agent_sub text COLLATE pg_catalog."C",
    operator text COLLATE pg_catalog."C",
    snapshot jsonb NOT NULL,
    delivered_by text DEFAULT SESSION_USER NOT NULL
);
CREATE TABLE grantgate.schemas (
    entity_type text NOT NULL,
    schema text NOT NULL
);
CREATE TABLE grantgate.spending (
    account text NOT NULL,
    seq bigint NOT NULL,
    spent_at double precision NOT NULL,
    total_before text NOT NULL,
    amount text NOT NULL
);
CREATE TABLE grantgate.state (
    format integer NOT NULL,
    policy_stamp uuid DEFAULT gen_random_uuid() NOT NULL
);
CREATE TABLE grantgate.used_consent_ids (
    consent_id text NOT NULL,
    used_at timestamp with time zone DEFAULT now() NOT NULL
);
INSERT INTO grantgate.answers VALUES ('b3dbc2493bc94e86', 'ops', 'heron@example.org', 'run-1', 'tool', 'bank', 'send', 'allow_for_session', 'ops', 1798901873.8873782);
INSERT INTO grantgate.entities OVERRIDING SYSTEM VALUE VALUES ('ent_228bf993efbc116d57ccd9a0', 'agent_grant', 'heron@example.org', '{"label":"heron@example.org","status":"active","capabilities":[{"op":"tool:bank:pay","limits":[{"calls":2,"per":"24h"}]},{"op":"tool:bank:send","consent":"always"},{"op":"tool:bank:wipe"}],"match_sub":"heron@example.org"}', 1);
INSERT INTO grantgate.entities OVERRIDING SYSTEM VALUE VALUES ('ent_74eac0a792428d2467868d6e', 'enforcement_mark', 'heron@example.org', '{"mark_id":"2dd0882e3c94a57146a94e0fcfd1d82e","agent_sub":"heron@example.org","enforced":true}', 2);
INSERT INTO grantgate.entities OVERRIDING SYSTEM VALUE VALUES ('ent_651c8f99649b49b9286e4e33', 'acl_rule', '', '{"rule_id":"8547b518791eccbc9c12fa75d712c890","operator":"*","agent":"*","tool":"wipe","effect":"deny","created_by":"ops","created_at":"2027-01-02T14:57:52.187822Z"}', 3);
INSERT INTO grantgate.observations OVERRIDING SYSTEM VALUE VALUES ('ent_228bf993efbc116d57ccd9a0', '{"label":"heron@example.org","status":"active","capabilities":[{"op":"tool:bank:pay","limits":[{"calls":2,"per":"24h"}]},{"op":"tool:bank:send","consent":"always"},{"op":"tool:bank:wipe"}],"match_sub":"heron@example.org"}', '2027-01-02T14:57:51.015431Z', 1);
INSERT INTO grantgate.observations OVERRIDING SYSTEM VALUE VALUES ('ent_74eac0a792428d2467868d6e', '{"mark_id":"2dd0882e3c94a57146a94e0fcfd1d82e","agent_sub":"heron@example.org","enforced":true}', '2027-01-02T14:57:51.022255Z', 2);
INSERT INTO grantgate.observations OVERRIDING SYSTEM VALUE VALUES ('ent_651c8f99649b49b9286e4e33', '{"rule_id":"8547b518791eccbc9c12fa75d712c890","operator":"*","agent":"*","tool":"wipe","effect":"deny","created_by":"ops","created_at":"2027-01-02T14:57:52.187822Z"}', '2027-01-02T14:57:52.189732Z', 3);
INSERT INTO grantgate.prompt_arguments VALUES ('916ae54c5d23d443', '{"to":"bc1qbob","amount_sats":7}');
INSERT INTO grantgate.prompts VALUES ('916ae54c5d23d443', 'ops', 'heron@example.org', 'run-1', 'tool', 'bank', 'send', 'grant', 1798901873.8859, 1798901993.8859, 'elsewhere:1', 14132, 1798901993.8859, 'owner');
INSERT INTO grantgate.records VALUES ('0788782745cf9ad4c331-1', '2027-01-02T14:57:53.800942Z', 'heron@example.org', 'ops', '{"kind": "tool", "mode": "enforced", "reason": "granted by tool:bank:pay", "result": "allowed", "run_id": "run-1", "call_id": "0788782745cf9ad4c331-1", "outcome": "ok", "chain_id": "20270102145753801224-f70bcb72-68f59b5d", "decision": "granted", "grant_id": "ent_228bf993efbc116d57ccd9a0", "operator": "ops", "agent_sub": "heron@example.org", "chain_seq": 1, "tool_name": "pay", "chain_hash": "d17f5732e47acd10785a65f63eea79636e1234fbed566e95f51af0b7f7c0cd22", "latency_ms": 0.023, "mcp_server": "bank", "args_digest": "44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a", "observed_at": "2027-01-02T14:57:53.800942Z", "args_summary": "{}"}', 'owner');
INSERT INTO grantgate.records VALUES ('0788782745cf9ad4c331-2', '2027-01-02T14:57:53.900481Z', 'heron@example.org', 'ops', '{"kind": "tool", "mode": "enforced", "reason": "approved by ops", "result": "allowed", "run_id": "run-1", "call_id": "0788782745cf9ad4c331-2", "consent": "allow_for_session", "outcome": "ok", "chain_id": "20270102145753801224-f70bcb72-68f59b5d", "decision": "approved", "grant_id": "ent_228bf993efbc116d57ccd9a0", "operator": "ops", "agent_sub": "heron@example.org", "chain_seq": 3, "tool_name": "send", "chain_hash": "45697c7d217ed51d10b15538780ad5f58925403dc3ee9bc4b18d02fd082ede65", "consent_by": "ops", "latency_ms": 0.012, "mcp_server": "bank", "args_digest": "a9b3e269e4c498d08f7402827973c4f8f36b2ab29a4c6a373aa99b145e7814d1", "observed_at": "2027-01-02T14:57:53.900481Z", "args_summary": "{\"amount_sats\":5,\"to\":\"bc1qalice\"}", "consent_latency_ms": 63.884}', 'owner');
INSERT INTO grantgate.spending VALUES ('687682c718f95f34fc7db7a80a516bcd', 1, 1798901873.7454143, '0', '1000000000000000000000000000000');
INSERT INTO grantgate.state VALUES (1, 'd173ada7-3b0a-439d-80a6-02f5c7628645');
INSERT INTO grantgate.used_consent_ids VALUES ('b3dbc2493bc94e86', '2027-01-02 14:57:53.858313+00');
INSERT INTO grantgate.used_consent_ids VALUES ('916ae54c5d23d443', '2027-01-02 14:57:53.885531+00');
SELECT pg_catalog.setval('grantgate.entities_rowid_seq', 3, true);
SELECT pg_catalog.setval('grantgate.observations_rowid_seq', 3, true);
ALTER TABLE ONLY grantgate.answers
    ADD CONSTRAINT answers_pkey PRIMARY KEY (consent_id);
ALTER TABLE ONLY grantgate.entities
    ADD CONSTRAINT entities_pkey PRIMARY KEY (entity_id);
ALTER TABLE ONLY grantgate.prompt_arguments
    ADD CONSTRAINT prompt_arguments_pkey PRIMARY KEY (consent_id);
ALTER TABLE ONLY grantgate.prompts
    ADD CONSTRAINT prompts_pkey PRIMARY KEY (consent_id);
ALTER TABLE ONLY grantgate.records
    ADD CONSTRAINT records_pkey PRIMARY KEY (call_id);
ALTER TABLE ONLY grantgate.schemas
    ADD CONSTRAINT schemas_pkey PRIMARY KEY (entity_type);
ALTER TABLE ONLY grantgate.spending
    ADD CONSTRAINT spending_pkey PRIMARY KEY (account, seq);
ALTER TABLE ONLY grantgate.used_consent_ids
    ADD CONSTRAINT used_consent_ids_pkey PRIMARY KEY (consent_id);
CREATE INDEX answers_by_run ON grantgate.answers USING btree (run_id);
CREATE INDEX entities_by_holder ON grantgate.entities USING btree (entity_type, holder);
CREATE INDEX observations_by_entity ON grantgate.observations USING btree (entity_id);
CREATE INDEX records_by_agent ON grantgate.records USING btree (agent_sub, observed_at, call_id);
CREATE INDEX records_by_operator ON grantgate.records USING btree (operator, observed_at, call_id);
CREATE INDEX records_by_time ON grantgate.records USING btree (observed_at, call_id);
CREATE INDEX spending_by_time ON grantgate.spending USING btree (account, spent_at, seq);
CREATE INDEX used_consent_ids_by_time ON grantgate.used_consent_ids USING btree (used_at);
CREATE TRIGGER announce AFTER INSERT OR DELETE OR UPDATE OR TRUNCATE ON grantgate.entities FOR EACH STATEMENT EXECUTE FUNCTION grantgate.announce();
CREATE TRIGGER check_spending BEFORE INSERT ON grantgate.spending FOR EACH ROW WHEN ((NOT grantgate.is_operator())) EXECUTE FUNCTION grantgate.check_spending();
CREATE TRIGGER use_consent_id BEFORE INSERT ON grantgate.prompt_arguments FOR EACH ROW EXECUTE FUNCTION grantgate.use_consent_id();
ALTER TABLE ONLY grantgate.prompt_arguments
    ADD CONSTRAINT prompt_arguments_consent_id_fkey FOREIGN KEY (consent_id) REFERENCES grantgate.prompts(consent_id) DEFERRABLE INITIALLY DEFERRED;
ALTER TABLE ONLY grantgate.prompts
    ADD CONSTRAINT prompts_consent_id_fkey FOREIGN KEY (consent_id) REFERENCES grantgate.prompt_arguments(consent_id) DEFERRABLE INITIALLY DEFERRED;
CREATE POLICY ends ON grantgate.prompt_arguments FOR DELETE USING ((EXISTS ( SELECT
   FROM grantgate.prompts
  WHERE ((prompts.consent_id = prompt_arguments.consent_id) AND ((prompts.raised_by = (SESSION_USER)::text) OR (LEAST(prompts.expires_at, prompts.alive_until) <= grantgate.seconds_now()))))));
CREATE POLICY ends ON grantgate.prompts FOR DELETE USING (((raised_by = (SESSION_USER)::text) OR (LEAST(expires_at, alive_until) <= grantgate.seconds_now())));
CREATE POLICY forgets ON grantgate.spending FOR DELETE USING ((spent_at < (grantgate.seconds_now() - (31622400)::double precision)));
CREATE POLICY keeps_alive ON grantgate.prompts FOR UPDATE USING ((raised_by = (SESSION_USER)::text));
CREATE POLICY own ON grantgate.records FOR SELECT USING ((delivered_by = (SESSION_USER)::text));
ALTER TABLE grantgate.prompt_arguments ENABLE ROW LEVEL SECURITY;
ALTER TABLE grantgate.prompts ENABLE ROW LEVEL SECURITY;
CREATE POLICY raises ON grantgate.prompt_arguments FOR INSERT WITH CHECK (true);
CREATE POLICY raises ON grantgate.prompts FOR INSERT WITH CHECK ((raised_by = (SESSION_USER)::text));
CREATE POLICY reads ON grantgate.prompt_arguments FOR SELECT USING (true);
CREATE POLICY reads ON grantgate.prompts FOR SELECT USING (true);
CREATE POLICY reads ON grantgate.spending FOR SELECT USING (true);
ALTER TABLE grantgate.records ENABLE ROW LEVEL SECURITY;
ALTER TABLE grantgate.spending ENABLE ROW LEVEL SECURITY;
CREATE POLICY spends ON grantgate.spending FOR INSERT WITH CHECK (true);
GRANT USAGE ON SCHEMA grantgate TO first_host;
REVOKE ALL ON FUNCTION grantgate.announce() FROM PUBLIC;
REVOKE ALL ON FUNCTION grantgate.deliver(batch jsonb) FROM PUBLIC;
GRANT ALL ON FUNCTION grantgate.deliver(batch jsonb) TO first_host;
REVOKE ALL ON FUNCTION grantgate.use_consent_id() FROM PUBLIC;
GRANT SELECT ON TABLE grantgate.answers TO first_host;
GRANT SELECT ON TABLE grantgate.entities TO first_host;
GRANT INSERT,DELETE ON TABLE grantgate.prompt_arguments TO first_host;
GRANT SELECT(consent_id) ON TABLE grantgate.prompt_arguments TO first_host;
GRANT SELECT,INSERT,DELETE ON TABLE grantgate.prompts TO first_host;
GRANT UPDATE(alive_until) ON TABLE grantgate.prompts TO first_host;
GRANT SELECT ON TABLE grantgate.records TO first_host;
GRANT SELECT ON TABLE grantgate.schemas TO first_host;
GRANT SELECT,INSERT,DELETE ON TABLE grantgate.spending TO first_host;
GRANT SELECT ON TABLE grantgate.state TO first_host;
