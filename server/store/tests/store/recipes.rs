//! The recipes of docs/recipes.md, which quotes them from `examples/recipes.rs`.

#[allow(dead_code, reason = "its main is not run here")]
#[path = "../../examples/recipes.rs"]
mod example;

use std::{cell::RefCell, collections::BTreeSet};

use futures_util::future::join_all;

use self::example::*;
use crate::fixture::*;

const HOUR_MILLIS: u64 = 3_600_000;

#[test]
fn docs_quote_the_tested_example() {
    let blocks = include_str!("../../../../docs/recipes.md").split("```rust\n").skip(1);
    let blocks: Vec<_> = blocks.map(|rest| rest.split("```").next().unwrap()).collect();
    assert_eq!(blocks.len(), 4);
    assert!(blocks.iter().all(|block| include_str!("../../examples/recipes.rs").contains(block)));
}

#[tokio::test]
async fn concurrent_appends_lose_no_line() {
    let fixture = Fixture::start().await;
    let appends = join_all((0..10).map(|_| append_line(&fixture.store, "log", "line"))).await;
    assert!(appends.iter().all(Result::is_ok));
    assert_eq!(fixture.get_text("log").await.unwrap(), "line\n".repeat(10));
}

#[tokio::test]
async fn leader_holds_its_term_and_resigns() {
    let Fixture { store, .. } = &Fixture::start().await;
    let work = async |term| {
        assert_eq!(store.get("leader").await?.unwrap().revision, term);
        Ok(())
    };
    run_as_leader(store, "ann", work).await.unwrap();
    assert_eq!(store.get("leader").await.unwrap(), None);
}

#[tokio::test]
async fn each_job_finishes_once_despite_worker_crash() {
    let Fixture { store, .. } = &Fixture::start().await;
    join_all((0..20).map(|n| store.put(format!("jobs/{n}"), ""))).await;
    claim_job(store, "dies", 100).await.unwrap().unwrap();
    let finished = RefCell::new(BTreeSet::new());
    let worker = async |name| {
        while finished.borrow().len() < 20 {
            if let Some((job, token)) = claim_job(store, name, HOUR_MILLIS).await.unwrap() {
                finish_job(store, &job, token).await.unwrap();
                assert!(finished.borrow_mut().insert(job.key));
            }
        }
    };
    join_all(["ann", "bob", "cy"].map(worker)).await;
    assert_eq!(store.list(list_request("")).await.unwrap().entries, []);
}

#[tokio::test]
async fn watcher_sees_each_state_of_prefix() {
    let Fixture { store, .. } = &Fixture::start().await;
    let sizes = RefCell::new(Vec::new());
    let record_size =
        |entries: &std::collections::BTreeMap<_, _>| sizes.borrow_mut().push(entries.len());
    let edits = async {
        wait_until(async || *sizes.borrow() == [0]).await;
        store.put("other", "").await.unwrap();
        store.put("config/colour", "green").await.unwrap();
        wait_until(async || *sizes.borrow() == [0, 1]).await;
        store.delete("config/colour").await.unwrap();
        wait_until(async || *sizes.borrow() == [0, 1, 0]).await;
    };
    tokio::select! {
        result = mirror_prefix(store, "config/", record_size) => panic!("{result:?}"),
        () = edits => {}
    }
}
