-- In the order of a writer, which could otherwise deadlock with this migration or insert a row.
LOCK TABLE raincheck_head, raincheck_changes IN ACCESS EXCLUSIVE MODE;

-- The change log holds each batch's events. `log_bytes` is the size of all batches so far.
DELETE FROM raincheck_changes;
ALTER TABLE raincheck_changes
    DROP keys,
    DROP revisions,
    ADD events bytea NOT NULL,
    ADD log_bytes bigint NOT NULL;
-- Every statement of version 0.1.0 on this table must fail. A replica of that version that is still
-- running would otherwise commit changes without events, or trim the log by its own rule. It
-- treats its failed poll as an outage, and refuses all calls.
ALTER TABLE raincheck_changes RENAME revision TO last_revision;
-- Compression would increase the time for which the lock is held.
ALTER TABLE raincheck_changes ALTER events SET STORAGE EXTERNAL;

-- Batches save the entries that they replace only while a listing may need them: until the time
-- `versions_until`. The saved entries are complete after the revision `versions_since`.
ALTER TABLE raincheck_head
    ADD log_bytes bigint NOT NULL DEFAULT 0,
    ADD versions_since bigint NOT NULL DEFAULT 0,
    ADD versions_until bigint NOT NULL DEFAULT 0;

CREATE TABLE raincheck_versions (
    key bytea NOT NULL,
    revision bigint NOT NULL,
    expires_at bigint NOT NULL,
    value bytea NOT NULL,
    replaced_revision bigint NOT NULL, -- the store's revision after the batch that replaced it
    PRIMARY KEY (key, revision)
);
CREATE INDEX ON raincheck_versions (replaced_revision);
