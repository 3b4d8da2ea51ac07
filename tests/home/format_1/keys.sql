PRAGMA journal_mode = wal;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE proofs (digest TEXT PRIMARY KEY, kept_until REAL NOT NULL) WITHOUT ROWID;
CREATE TABLE roots (fingerprint TEXT PRIMARY KEY, armored TEXT NOT NULL);
CREATE TABLE signers (
  fingerprint TEXT PRIMARY KEY, root TEXT NOT NULL, name TEXT NOT NULL, expires_at REAL NOT NULL,
  revoked INTEGER NOT NULL);
CREATE TABLE stamp (value TEXT NOT NULL);
INSERT INTO "stamp" VALUES('');
CREATE TABLE statements (
  digest TEXT PRIMARY KEY, entity_type TEXT NOT NULL, subject TEXT NOT NULL, thumbprint TEXT NOT NULL,
  text TEXT NOT NULL, signature TEXT NOT NULL, verdict TEXT NOT NULL, detail TEXT NOT NULL);
CREATE INDEX statements_by_subject ON statements (subject);
CREATE INDEX statements_by_thumbprint ON statements (thumbprint);
CREATE INDEX proofs_by_time ON proofs (kept_until);
COMMIT;
