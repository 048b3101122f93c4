//! Tests of the store's gRPC interface: in process, on a fake disk, and as a child process.
//!
//! Tests run on fjall, or on PostgreSQL if `RAINCHECK_TEST_POSTGRES` holds a database URL. Tests
//! that require PostgreSQL are ignored by default; `.ci/checks/postgres.sh` runs them.

mod access;
mod audit;
mod backups;
mod corruption;
mod crashes;
mod data_directory;
mod database_access;
mod directory_image;
mod disk_usage;
mod exactly_once;
mod expiry;
mod exports;
mod fault_proxy;
mod fixture;
mod histories;
mod journal;
mod listings;
mod locks;
mod memory;
mod metrics;
mod prefix_deletes;
mod reads;
mod recipes;
mod replicas;
mod revisions;
mod rolling_upgrade;
mod start_up;
mod storage;
mod store_process;
mod upgrades;
mod watches;
mod writes;
