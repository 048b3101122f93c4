//! Get and List, which never return an expired key.
//!
//! Filtering such a key out is not enough. A batch that began just before the expiry could still
//! renew the key after a reader saw it as absent. A read that finds an expired key therefore has
//! the committer delete it, and then reads again.

use std::sync::Arc;

use raincheck::Call;
use raincheck_proto::store::{Check, Entry, ListRequest, ListResponse, write::Kind};
use raincheck_store_common::limits::{DEFAULT_PAGE_ENTRIES, MAX_KEY_BYTES, MAX_PAGE_ENTRIES};
use tonic::Status;

use crate::{
    committer::Committer,
    engine_api::{Engine, Lookup, Page, Range, SnapshotId, StoredValue},
    validate,
    write_request::WriteTransaction,
};

/// Starts a page token, which continues with `REVISION:SETTLED_MILLIS:LAST_KEY`.
const TOKEN_PREFIX: &str = "snapshot:";

pub(crate) fn create_entries(page: Page) -> Vec<Entry> {
    let now_millis = page.read_point.now_millis;
    page.entries.into_iter().map(|(key, stored)| stored.into_entry(key, now_millis)).collect()
}

/// Performs the reads of one call.
pub(crate) struct Reader<'a> {
    pub(crate) engine: &'a Arc<dyn Engine>,
    pub(crate) committer: &'a Committer,
    pub(crate) call: Call,
}

impl Reader<'_> {
    pub(crate) async fn get(&self, key: &str) -> Result<Lookup, Status> {
        let mut lookup = self.engine.get(key).await?;
        let start_millis = lookup.read_point.now_millis;
        let has_expired = |stored: &StoredValue| stored.has_expired(start_millis);
        if lookup.stored.as_ref().is_some_and(has_expired) {
            self.remove_if_expired(vec![key.into()]).await?;
            lookup = self.engine.get(key).await?;
            lookup.stored.take_if(|stored| has_expired(stored));
        }
        Ok(lookup)
    }

    /// Reads the first page of `range` in a new snapshot.
    pub(crate) async fn scan(&self, range: &Range) -> Result<Page, Status> {
        let page = self.engine.scan(range).await?;
        let now_millis = page.read_point.now_millis;
        let expired = page.entries.iter().filter(|(_, stored)| stored.has_expired(now_millis));
        let expired: Vec<_> = expired.map(|(key, _)| key.clone()).collect();
        if expired.is_empty() {
            return Ok(page);
        }
        drop(page);
        // After this batch, the engine omits every key that had expired, deleted or not.
        self.remove_if_expired(expired).await?;
        Ok(self.engine.scan(range).await?)
    }

    /// A page's token includes its last key, so a listing can continue without its snapshot.
    pub(crate) async fn list(&self, request: ListRequest) -> Result<ListResponse, Status> {
        let (range, snapshot) = parse_range(request)?;
        let retained_page = match snapshot {
            Some(snapshot) => self.engine.scan_at(&range, snapshot).await?,
            None => None,
        };
        let snapshot_changed = retained_page.is_none() && !range.after.is_empty();
        let page = match retained_page {
            Some(page) => page,
            None => self.scan(&range).await?,
        };
        let SnapshotId { revision, settled_millis } = page.snapshot_id();
        let last = page.entries.last().filter(|_| page.has_more);
        let next_page_token = last
            .map(|(key, _)| format!("{TOKEN_PREFIX}{revision}:{settled_millis}:{key}"))
            .unwrap_or_default();
        Ok(ListResponse {
            entries: create_entries(page),
            next_page_token,
            revision,
            snapshot_changed,
        })
    }

    /// A batch deletes every expired key in its read set, regardless of the result of the checks.
    pub(crate) async fn remove_if_expired(&self, keys: Vec<String>) -> Result<(), Status> {
        let writes = keys.into_iter().map(|key| Kind::Check(Check { key, revision: 0 })).collect();
        let (promise, response) = self.call.defer()?;
        let transaction = WriteTransaction { writes, ..WriteTransaction::default() };
        self.committer.submit(transaction, promise.named("expiry"));
        response.await.map(drop)
    }
}

fn parse_range(request: ListRequest) -> Result<(Range, Option<SnapshotId>), Status> {
    let ListRequest { prefix, page_size, page_token, keys_only } = request;
    // A stored token of version 0.1.0 is only the last key.
    let (snapshot, after) = parse_token(&page_token).unzip();
    let after = after.unwrap_or(&page_token).to_owned();
    validate::check_prefix(&prefix)?;
    validate::check_limit("page_token", after.len(), MAX_KEY_BYTES, "bytes")?;
    validate::check_limit("page_size", page_size as usize, MAX_PAGE_ENTRIES, "entries")?;
    if !page_token.is_empty() && !after.starts_with(&prefix) {
        return Err(Status::invalid_argument("page_token is not from a List of this prefix"));
    }
    let max_entries = if page_size == 0 { DEFAULT_PAGE_ENTRIES } else { page_size as usize };
    Ok((Range { after, keys_only, ..Range::full_range(prefix, max_entries) }, snapshot))
}

fn parse_token(token: &str) -> Option<(SnapshotId, &str)> {
    let (revision, rest) = token.strip_prefix(TOKEN_PREFIX)?.split_once(':')?;
    let (settled_millis, last_key) = rest.split_once(':')?;
    let snapshot = SnapshotId {
        revision: revision.parse().ok()?,
        settled_millis: settled_millis.parse().ok()?,
    };
    Some((snapshot, last_key))
}
