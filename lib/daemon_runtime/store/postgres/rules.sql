-- What the database itself enforces. Safe to run again. Operators use the owner's role, which row policies do not bind.

CREATE OR REPLACE FUNCTION is_operator() RETURNS boolean LANGUAGE sql STABLE
RETURN has_table_privilege(session_user, 'grantgate.entities', 'UPDATE');

CREATE OR REPLACE FUNCTION seconds_now() RETURNS double precision LANGUAGE sql
RETURN extract(epoch FROM clock_timestamp());

-- Policy. A trigger announces each change, so one that is made in psql binds too.

CREATE OR REPLACE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
  -- Random, since a counter would repeat its values after a restore from backup.
  UPDATE grantgate.state SET policy_stamp = gen_random_uuid();
  NOTIFY grantgate_policy;
  RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER announce AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON entities
FOR EACH STATEMENT EXECUTE FUNCTION announce();

-- Records. An agent's host has no right to the table but to read its own; it writes through `deliver`.

CREATE INDEX IF NOT EXISTS records_by_run ON records ((snapshot->>'run_id'), observed_at, call_id);
CREATE INDEX IF NOT EXISTS denied_records ON records (observed_at, call_id) INCLUDE (agent_sub, operator)
WHERE snapshot->>'result' = 'denied';

DROP POLICY IF EXISTS own ON records;
CREATE POLICY own ON records FOR SELECT USING (delivered_by = session_user::text);

-- Returns the calls that it refuses.
CREATE OR REPLACE FUNCTION deliver(batch jsonb) RETURNS SETOF text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = grantgate, pg_temp AS $$
DECLARE
  ending CONSTANT text[] := '{outcome, latency_ms, result_digest, result_bytes,
    consent, consent_by, consent_id, approvers, consent_latency_ms}';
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

-- Budgets. A host may add to a total, now, and remove only what no window reaches. So it can never free budget.

DROP POLICY IF EXISTS reads ON spending;
CREATE POLICY reads ON spending FOR SELECT USING (true);
DROP POLICY IF EXISTS spends ON spending;
CREATE POLICY spends ON spending FOR INSERT WITH CHECK (true);
DROP POLICY IF EXISTS forgets ON spending;
CREATE POLICY forgets ON spending FOR DELETE USING (spent_at < seconds_now() - :longest_window);

CREATE OR REPLACE FUNCTION check_spending() RETURNS trigger
LANGUAGE plpgsql SET search_path = grantgate, pg_temp AS $$
DECLARE
  previous spending;
BEGIN
  SELECT * INTO previous FROM spending WHERE account = NEW.account ORDER BY seq DESC LIMIT 1;
  IF NEW.seq <> coalesce(previous.seq, 0) + 1 OR NEW.spent_at < previous.spent_at OR NEW.amount !~ '^[0-9]{1,255}$'
    OR NEW.total_before <> coalesce(previous.total_before::numeric + previous.amount::numeric, 0)::text
  THEN
    RAISE 'a budget can only be added to; reserve through the ledger';
  END IF;
  IF NEW.spent_at < seconds_now() - :clock_slack OR NEW.spent_at > greatest(seconds_now() + :clock_slack, previous.spent_at)
  THEN
    RAISE 'the clocks of this host and the database differ by over :clock_slack s; set both by NTP';
  END IF;
  RETURN NEW;
END $$;
CREATE OR REPLACE TRIGGER check_spending BEFORE INSERT ON spending
FOR EACH ROW WHEN (NOT is_operator()) EXECUTE FUNCTION check_spending();

-- Marks. A host may add one, and remove only what no run can need.

ALTER TABLE run_notes ENABLE ROW LEVEL SECURITY;
DROP POLICY IF EXISTS reads ON run_notes;
CREATE POLICY reads ON run_notes FOR SELECT USING (true);
DROP POLICY IF EXISTS notes ON run_notes;
CREATE POLICY notes ON run_notes FOR INSERT WITH CHECK (noted_at > seconds_now() - :clock_slack);
DROP POLICY IF EXISTS forgets ON run_notes;
CREATE POLICY forgets ON run_notes FOR DELETE USING (noted_at < seconds_now() - :longest_window);

-- Prompts. A host may raise them, keep its own alive, and remove its own and those that have lapsed.

DROP POLICY IF EXISTS reads ON prompts;
CREATE POLICY reads ON prompts FOR SELECT USING (true);
DROP POLICY IF EXISTS raises ON prompts;
CREATE POLICY raises ON prompts FOR INSERT WITH CHECK (raised_by = session_user::text);
DROP POLICY IF EXISTS keeps_alive ON prompts;
CREATE POLICY keeps_alive ON prompts FOR UPDATE USING (raised_by = session_user::text);
DROP POLICY IF EXISTS ends ON prompts;
CREATE POLICY ends ON prompts FOR DELETE
USING (raised_by = session_user::text OR least(expires_at, alive_until) <= seconds_now());

DROP POLICY IF EXISTS reads ON prompt_arguments;
CREATE POLICY reads ON prompt_arguments FOR SELECT USING (true);
DROP POLICY IF EXISTS raises ON prompt_arguments;
CREATE POLICY raises ON prompt_arguments FOR INSERT WITH CHECK (true);
DROP POLICY IF EXISTS ends ON prompt_arguments;
CREATE POLICY ends ON prompt_arguments FOR DELETE USING (EXISTS (
  SELECT FROM prompts WHERE prompts.consent_id = prompt_arguments.consent_id
  AND (raised_by = session_user::text OR least(expires_at, alive_until) <= seconds_now())));

-- Approvals. A host may spend or withdraw one, once and for good, and then close its prompt. It cannot vote.

ALTER TABLE prompt_terms ADD IF NOT EXISTS raised_by text NOT NULL DEFAULT session_user;
ALTER TABLE prompt_endings ADD IF NOT EXISTS ended_by text NOT NULL DEFAULT session_user;
ALTER TABLE prompt_terms ENABLE ROW LEVEL SECURITY;
ALTER TABLE prompt_endings ENABLE ROW LEVEL SECURITY;

DROP POLICY IF EXISTS reads ON prompt_terms;
CREATE POLICY reads ON prompt_terms FOR SELECT USING (true);
DROP POLICY IF EXISTS raises ON prompt_terms;
CREATE POLICY raises ON prompt_terms FOR INSERT WITH CHECK (raised_by = session_user::text AND EXISTS (
  SELECT FROM prompts WHERE prompts.consent_id = prompt_terms.consent_id AND prompts.raised_by = session_user::text));

DROP POLICY IF EXISTS reads ON prompt_endings;
CREATE POLICY reads ON prompt_endings FOR SELECT USING (true);
-- The call of a lasting prompt may come again on any host. A denial is an operator's to lift.
DROP POLICY IF EXISTS ends ON prompt_endings;
CREATE POLICY ends ON prompt_endings FOR INSERT WITH CHECK (
  EXISTS (SELECT FROM prompt_terms it WHERE it.consent_id = prompt_endings.consent_id
    AND (it.raised_by = session_user::text OR it.call_digest IS NOT NULL))
  AND NOT EXISTS (SELECT FROM answers WHERE answers.consent_id = prompt_endings.consent_id AND choice LIKE 'deny%'));
DROP POLICY IF EXISTS reports ON prompt_endings;
CREATE POLICY reports ON prompt_endings FOR UPDATE USING (ended_by = session_user::text);

DROP POLICY IF EXISTS closes ON prompts;
CREATE POLICY closes ON prompts FOR DELETE USING (consent_id IN (SELECT consent_id FROM prompt_endings));
DROP POLICY IF EXISTS closes ON prompt_arguments;
CREATE POLICY closes ON prompt_arguments FOR DELETE USING (consent_id IN (SELECT consent_id FROM prompt_endings));

-- An id is given arguments once, and no prompt stands without them. Otherwise a host could show an operator harmless
-- arguments in place of those that will run. A lasting prompt that a crash has lost may be put back, as it was.
ALTER TABLE used_consent_ids ADD IF NOT EXISTS lasting_digest bytea;
CREATE OR REPLACE FUNCTION use_consent_id() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = grantgate, pg_temp AS $$
DECLARE
  digest CONSTANT bytea := (
    SELECT sha256(convert_to(NEW.arguments, 'UTF8')) FROM prompts WHERE consent_id = NEW.consent_id AND host = '');
BEGIN
  DELETE FROM used_consent_ids WHERE used_at < now() - interval '30 days';
  INSERT INTO used_consent_ids VALUES (NEW.consent_id, now(), digest) ON CONFLICT DO NOTHING;
  IF NOT FOUND AND NOT EXISTS (
    SELECT FROM used_consent_ids WHERE consent_id = NEW.consent_id AND lasting_digest = digest)
  THEN
    RAISE 'a prompt cannot be replaced; raise a new one';
  END IF;
  RETURN NEW;
END $$;
CREATE OR REPLACE TRIGGER use_consent_id BEFORE INSERT ON prompt_arguments
FOR EACH ROW EXECUTE FUNCTION use_consent_id();

CREATE OR REPLACE FUNCTION check_prompt() RETURNS trigger
LANGUAGE plpgsql SET search_path = grantgate, pg_temp AS $$
BEGIN
  IF EXISTS (SELECT FROM prompt_terms it WHERE consent_id = NEW.consent_id
    AND NOT to_jsonb(NEW) @> to_jsonb(it) - '{terms, call_digest, raised_by}'::text[])
  THEN
    RAISE 'a prompt cannot be replaced; raise a new one';
  END IF;
  RETURN NEW;
END $$;
CREATE OR REPLACE TRIGGER check_prompt BEFORE INSERT ON prompts FOR EACH ROW EXECUTE FUNCTION check_prompt();

REVOKE ALL ON FUNCTION deliver, announce, use_consent_id FROM PUBLIC;
