-- PostgreSQL rejects updates to a published table without a primary key or replica identity.
ALTER TABLE raincheck_schema REPLICA IDENTITY FULL;
ALTER TABLE raincheck_head REPLICA IDENTITY FULL;

-- The store's clock, and the database's wall clock at the same instant. Expiry times use the
-- store's clock, which initially equals the wall clock.
ALTER TABLE raincheck_head
    ADD store_millis bigint NOT NULL DEFAULT 0,
    ADD wall_millis bigint NOT NULL DEFAULT 0;
