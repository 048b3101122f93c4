//! Opens fjall keyspaces with the store's options.

use fjall::{Database, Keyspace, KeyspaceCreateOptions};

const MEMTABLE_BYTES: u64 = 16 << 20;

/// Opens or creates the keyspace `name`.
pub(super) fn open_keyspace(database: &Database, name: &str) -> fjall::Result<Keyspace> {
    let is_new = !database.keyspace_exists(name);
    let options = || KeyspaceCreateOptions::default().max_memtable_size(MEMTABLE_BYTES);
    let keyspace = database.keyspace(name, options)?;
    // fjall syncs a new keyspace's directory, but not the directory entry that names it.
    if is_new && let Some(parent) = keyspace.path().parent() {
        std::fs::File::open(parent)?.sync_all()?;
    }
    Ok(keyspace)
}
