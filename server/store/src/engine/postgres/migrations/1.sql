-- Keys are bytea, since text rejects NUL and sorts by locale. Times are milliseconds since the Unix
-- epoch on the store's clock.

-- One row. Every writer locks it, which also protects absent keys and prevents deadlock.
CREATE TABLE raincheck_head (revision bigint NOT NULL);
INSERT INTO raincheck_head VALUES (0);

CREATE TABLE raincheck_entries (
    key bytea PRIMARY KEY,
    revision bigint NOT NULL,
    expires_at bigint NOT NULL, -- 0 for never
    value bytea NOT NULL
) WITH (fillfactor = 90);
CREATE INDEX ON raincheck_entries (expires_at) WHERE expires_at > 0;

-- Idempotency records.
CREATE TABLE raincheck_records (
    id bytea PRIMARY KEY,
    expires_at bigint NOT NULL,
    body bytea NOT NULL
);
CREATE INDEX ON raincheck_records (expires_at);

-- The change log: one row per recent batch, which replicas poll for each other's changes.
CREATE TABLE raincheck_changes (
    revision bigint PRIMARY KEY,
    previous bigint NOT NULL,
    keys bytea[] NOT NULL,
    revisions bigint[] NOT NULL
);
-- Compression would increase the time for which the lock is held.
ALTER TABLE raincheck_changes ALTER keys SET STORAGE EXTERNAL, ALTER revisions SET STORAGE EXTERNAL;
