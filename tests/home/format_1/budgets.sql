PRAGMA journal_mode = wal;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE spending (
  account TEXT NOT NULL, seq BIGINT NOT NULL, spent_at DOUBLE PRECISION NOT NULL,
  total_before TEXT NOT NULL, amount TEXT NOT NULL, PRIMARY KEY (account, seq));
INSERT INTO "spending" VALUES('687682c718f95f34fc7db7a80a516bcd',1,1.79889887642830777168e+09,'0','1000000000000000000000000000000');
CREATE INDEX spending_by_time ON spending (account, spent_at, seq)
;
COMMIT;
