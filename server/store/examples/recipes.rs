//! A lock with a fencing token, leader election, claiming jobs and watching a prefix.
//!
//! `cargo run --example recipes HOST:PORT` becomes the leader, and prints `config/` on each change.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use raincheck_client::store::{
    Election, Store, Update, current_revision,
    proto::{write::Kind, *},
};
use tonic::Status;

const TTL: Duration = Duration::from_secs(10);

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let store = Store::new(&std::env::args().nth(1).unwrap_or("127.0.0.1:50051".into()))?;
    let work = async |term| {
        println!("leading in term {term}");
        append_line(&store, "jobs/hello", "print a greeting").await?;
        while let Some((job, token)) = claim_job(&store, "example", 10_000).await? {
            finish_job(&store, &job, token).await?;
        }
        mirror_prefix(&store, "config/", |config| println!("{config:?}")).await
    };
    Ok(run_as_leader(&store, "example", work).await?)
}

/// Appends `line` to the value of `key`, under a lock.
pub(crate) async fn append_line(store: &Store, key: &str, line: &str) -> Result<(), Status> {
    let lock = store.lock(format!("locks/{key}"), "append_line", TTL).await?;
    let old_value = store.get(key).await?.unwrap_or_default().value;
    let value = [&old_value, line.as_bytes(), b"\n"].concat().into();
    let put = PutRequest { key: key.into(), value, ..Default::default() };
    store.commit([lock.create_check(), Kind::Put(put)]).await?;
    lock.release().await.map(drop)
}

/// Becomes the leader, then runs `work` with the term until it returns or the leadership is lost.
pub(crate) async fn run_as_leader(
    store: &Store,
    name: &str,
    work: impl AsyncFnOnce(u64) -> Result<(), Status>,
) -> Result<(), Status> {
    let leadership = Election::new(store, "leader").campaign(name.to_owned(), TTL).await?;
    let result = leadership.run_while_held(work(leadership.token())).await;
    leadership.release().await?;
    result?
}

/// Claims an unclaimed job, and returns it with the claim's token.
pub(crate) async fn claim_job(
    store: &Store,
    worker: &str,
    ttl_millis: u64,
) -> Result<Option<(Entry, u64)>, Status> {
    let jobs = ListRequest { prefix: "jobs/".into(), ..Default::default() };
    for job in store.list(jobs).await?.entries {
        let key = format!("claims/{}", job.key);
        let value = worker.to_owned().into();
        let claim = PutRequest { key, value, if_revision: Some(0), ttl_millis };
        let job_check = Check { key: job.key.clone(), revision: job.revision };
        let results = store.commit([Kind::Put(claim), Kind::Check(job_check)]).await;
        match results.map(|mut results| results.remove(0).kind) {
            Ok(Some(write_result::Kind::Put(put))) => return Ok(Some((job, put.revision))),
            Err(status) if current_revision(&status).is_none() => return Err(status),
            _ => continue,
        }
    }
    Ok(None)
}

/// Deletes the job and its claim. Fails if the claim has expired or the job has changed.
pub(crate) async fn finish_job(store: &Store, job: &Entry, token: u64) -> Result<(), Status> {
    let claim = DeleteRequest { key: format!("claims/{}", job.key), if_revision: Some(token) };
    let job = DeleteRequest { key: job.key.clone(), if_revision: Some(job.revision) };
    store.commit([Kind::Delete(claim), Kind::Delete(job)]).await.map(drop)
}

/// Calls `apply` with the values under `prefix` now, and again after each change.
pub(crate) async fn mirror_prefix(
    store: &Store,
    prefix: &str,
    mut apply: impl FnMut(&BTreeMap<String, Bytes>),
) -> Result<(), Status> {
    let key = prefix.into();
    let request = WatchRequest { key, prefix: true, snapshot: true, ..Default::default() };
    let mut watch = store.watch(request).await?;
    let mut values = BTreeMap::new();
    loop {
        match watch.next_update().await? {
            Update::Snapshot(entries) => {
                values = entries.into_iter().map(|entry| (entry.key, entry.value)).collect();
            }
            Update::Events(events) => {
                for event in events {
                    match event.kind() {
                        EventKind::Put => _ = values.insert(event.key, event.value),
                        EventKind::DeletePrefix => {
                            values.retain(|key, _| !key.starts_with(&event.key));
                        }
                        _ => _ = values.remove(&event.key),
                    }
                }
            }
        }
        apply(&values);
    }
}
