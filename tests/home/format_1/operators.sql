PRAGMA journal_mode = wal;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE operators (name TEXT PRIMARY KEY, admin_of TEXT NOT NULL, created_at TEXT NOT NULL, revoked_at TEXT);
INSERT INTO "operators" VALUES('ops','["*"]','2027-01-02T14:07:55.381669Z',NULL);
CREATE TABLE secrets (digest TEXT PRIMARY KEY, name TEXT NOT NULL, kind TEXT NOT NULL, expires_at REAL NOT NULL);
INSERT INTO "secrets" VALUES('11b924d2e2db38bb5ed5822199009ed8e17d55fe1280449b48f6226fa6e5df45','ops','token',9e999);
COMMIT;
