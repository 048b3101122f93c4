//! The embedded store beside etcd under real use: queues, deletes, expiry, watchers and locks.

mod etcd_lock;
mod target;

use std::{cell::Cell, time::Duration};

use anyhow::{Result, ensure};
use prost::bytes::Bytes;
use raincheck_proto::store::WaitRequest;
use tokio::{
    task::JoinSet,
    time::{Instant, interval, sleep, sleep_until},
};

use self::{
    etcd_lock::WatchingContender,
    target::{Client, Product, Target},
};
use super::client::run_load;
use crate::harness::{Bench, Table};

const PRODUCTS: [Product; 2] = [Product::Raincheck, Product::Etcd];

const MEASURED_TIME: Duration = Duration::from_secs(2);

/// Starts `product`, and runs `measure` on the load's core.
fn run_on_target<T: Send>(
    bench: &Bench,
    product: Product,
    measure: impl AsyncFnOnce(&Target) -> Result<T> + Send,
) -> Result<T> {
    let target = Target::start(bench, product)?;
    bench.run_on_load_core(|| {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(measure(&target))
    })
}

/// Returns the 1,000 keys of one batch, which share the prefix `{prefix}{batch}/`.
fn create_keys(prefix: &str, batch: usize) -> Vec<String> {
    (0..1000).map(|index| format!("{prefix}{batch:04}/{index:03}")).collect()
}

/// The server's CPU time for the first page of a queue of 1,000 jobs, as finished jobs accumulate.
pub(super) fn measure_queue(bench: &Bench) -> Result<()> {
    let table =
        Table::new("CPU µs for a queue's first page", &["Store", "Finished jobs", "µs", "× new"]);
    // etcd needs minutes for the largest count.
    for (product, batch_counts) in PRODUCTS.into_iter().zip([&[0, 250, 2500][..], &[0, 250]]) {
        run_on_target(bench, product, async |target| {
            let client = target.connect()?;
            client.put_keys(create_keys("jobs/", 0)).await?;
            let mut finished_batches = 0;
            let mut new_micros = None;
            for &batch_count in batch_counts {
                for batch in finished_batches..batch_count {
                    let put = client.put_keys(create_keys("jobs/", batch + 1));
                    tokio::try_join!(put, client.delete_prefix(format!("jobs/{batch:04}/")))?;
                }
                finished_batches = batch_count;
                let cpu_before = target.server.process.cpu_time()?;
                let end = Instant::now() + MEASURED_TIME;
                let mut call_count = 0.0;
                while Instant::now() < end {
                    ensure!(client.list("jobs/", 100).await? == 100, "the page is not full");
                    call_count += 1.0;
                }
                let micros = (target.server.process.cpu_time()? - cpu_before).as_secs_f64() * 1e6
                    / call_count;
                let ratio = micros / *new_micros.get_or_insert(micros);
                table.print_row(&[
                    format!("{product:?}"),
                    (batch_count * 1000).to_string(),
                    format!("{micros:.0}"),
                    format!("{ratio:.1}"),
                ]);
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// The disk space of 1,000 values of 1 MiB, and of none, after five idle seconds.
pub(super) fn measure_disk(bench: &Bench) -> Result<()> {
    const IDLE_TIME: Duration = Duration::from_secs(5);
    let table = Table::new(
        "MiB on disk, without the journal",
        &["Store", "1,000 values of 1 MiB", "After deleting them"],
    );
    let value: Bytes = std::iter::repeat_with(|| fastrand::u8(..)).take(1 << 20).collect();
    for product in PRODUCTS {
        let [full, empty] = run_on_target(bench, product, async |target| {
            let client = target.connect()?;
            let put = || client.put(format!("big/{:016x}", fastrand::u64(..)), value.clone());
            for _ in 0..250 {
                tokio::try_join!(put(), put(), put(), put())?;
            }
            sleep(IDLE_TIME).await;
            let full = target.measure_data_mebibytes();
            client.delete_prefix("big/".into()).await?;
            sleep(IDLE_TIME).await;
            Ok([full, target.measure_data_mebibytes()])
        })?;
        table.print_row(&[format!("{product:?}"), format!("{full:.0}"), format!("{empty:.0}")]);
    }
    Ok(())
}

/// The delays when a lock expires just after a million other keys. etcd is omitted, since a TTL per
/// key would need a million leases.
pub(super) fn measure_expiry(bench: &Bench) -> Result<()> {
    let delays = run_on_target(bench, Product::Raincheck, async |target| {
        let client = target.connect()?;
        let expires_at = Instant::now() + Duration::from_secs(15);
        let get_ttl_millis =
            |time: Instant| time.saturating_duration_since(Instant::now()).as_millis() as u64;
        for batch in 0..1000 {
            ensure!(
                get_ttl_millis(expires_at) > 0,
                "the keys expired before they were all written"
            );
            client.commit_puts(create_keys("keys/", batch), get_ttl_millis(expires_at)).await?;
        }
        let lock_expires_at = expires_at + Duration::from_millis(100);
        client.commit_puts(vec!["lock".into()], get_ttl_millis(lock_expires_at)).await?;
        client.put("permanent".into(), Bytes::new()).await?;
        let mut watch = client.watch("lock".into()).await?;
        let mut request = WaitRequest { key: "lock".into(), ..WaitRequest::default() };
        request.known_revision = client
            .store()
            .wait(request.clone())
            .await?
            .into_inner()
            .entry
            .unwrap_or_default()
            .revision;
        let wait = async {
            ensure!(client.store().wait(request).await?.get_ref().changed, "the wait timed out");
            Ok(lock_expires_at.elapsed())
        };
        let watch = async {
            while watch.count_next_events().await? == 0 {}
            anyhow::Ok(lock_expires_at.elapsed())
        };
        let list = async {
            sleep_until(lock_expires_at).await;
            ensure!(client.list("", 1).await? == 1, "the page is empty");
            Ok(lock_expires_at.elapsed())
        };
        Ok(<[_; 3]>::from(tokio::try_join!(wait, watch, list)?))
    })?;
    Table::new(
        "ms after a lock expires behind a million keys",
        &["Wait", "Watch", "List of one key"],
    )
    .print_row(&delays.map(|delay| delay.as_millis().to_string()));
    Ok(())
}

/// The events that 1,000 watchers of one prefix get per CPU second, and the cost of idle watchers.
pub(super) fn measure_watchers(bench: &Bench) -> Result<()> {
    let table = Table::new(
        "Events per CPU second, 1,000 watchers of one prefix",
        &["Puts a second", "Raincheck", "etcd", "× etcd"],
    );
    for put_rate in [50, 500] {
        let [store, etcd] = bench.measure_medians(&PRODUCTS, |&product| {
            run_on_target(bench, product, async |target| measure_fan_out(target, put_rate).await)
        })?;
        table.print_row(&[
            put_rate.to_string(),
            format!("{store:.0}"),
            format!("{etcd:.0}"),
            format!("{:.2}", store / etcd),
        ]);
    }

    let [baseline, loaded] = bench.measure_medians(&[0, 100_000], |&watcher_count| {
        run_on_target(bench, Product::Raincheck, async |target| {
            let clients = (0..50).map(|_| target.connect()).collect::<Result<Vec<_>>>()?;
            let mut watches = Vec::new();
            for first_index in (0..watcher_count).step_by(clients.len()) {
                let started =
                    clients.iter().cloned().zip(first_index..).map(|(client, index)| async move {
                        client.watch(format!("idle/{index}/")).await
                    });
                watches.extend(
                    JoinSet::from_iter(started)
                        .join_all()
                        .await
                        .into_iter()
                        .collect::<Result<Vec<_>>>()?,
                );
            }
            let load = format!(
                "{} put --bytes 256 --connections 8 --callers 512 --millis 2000 --current-thread",
                target.server.address
            );
            Ok(run_load(bench.command_on_load_core(bench.binary_path("client-load")), &load)?
                .calls_per_second)
        })
    })?;
    Table::new("Puts a second beside idle watchers", &["None", "100,000", "Ratio"]).print_row(&[
        format!("{baseline:.0}"),
        format!("{loaded:.0}"),
        format!("{:.2}", loaded / baseline),
    ]);
    Ok(())
}

/// Makes puts at `put_rate`, and waits until every watcher has received them all.
async fn measure_fan_out(target: &Target, put_rate: u32) -> Result<f64> {
    const WATCHER_COUNT: usize = 1000;
    let clients = (0..10).map(|_| target.connect()).collect::<Result<Vec<_>>>()?;
    let put_count = put_rate as usize * MEASURED_TIME.as_secs() as usize;
    let mut tasks = JoinSet::new();
    for client in clients.iter().cycle().take(WATCHER_COUNT) {
        let mut watch = client.watch("config/".into()).await?;
        tasks.spawn(async move {
            let mut received_count = 0;
            while received_count < put_count {
                received_count += watch.count_next_events().await?;
            }
            anyhow::Ok(())
        });
    }
    let writer = target.connect()?;
    let cpu_before = target.server.process.cpu_time()?;
    let mut ticks = interval(Duration::from_secs(1) / put_rate);
    for index in 0..put_count {
        ticks.tick().await;
        let writer = writer.clone();
        tasks.spawn(
            async move { writer.put(format!("config/{index}"), vec![b'v'; 100].into()).await },
        );
    }
    tasks.join_all().await.into_iter().collect::<Result<()>>()?;
    Ok((put_count * WATCHER_COUNT) as f64
        / (target.server.process.cpu_time()? - cpu_before).as_secs_f64())
}

/// How often a lock passes from one of two contenders to the other.
pub(super) fn measure_locks(bench: &Bench) -> Result<()> {
    let cases = [(Product::Raincheck, false), (Product::Etcd, false), (Product::Etcd, true)];
    let rates = bench.measure_medians(&cases, |&(product, keeps_watch)| {
        run_on_target(bench, product, async |target| {
            let (last_holder, handoff_count) = (Cell::new(0), Cell::new(0));
            let contend = async |client: Client, holder: u8| {
                let lease = client.create_lease().await?;
                let mut contender = match keeps_watch {
                    true => Some(WatchingContender::start(client.clone(), lease).await?),
                    false => None,
                };
                let end = Instant::now() + MEASURED_TIME;
                while Instant::now() < end {
                    let count_handoff = || {
                        handoff_count.update(|count| {
                            count + u32::from(last_holder.replace(holder) != holder)
                        })
                    };
                    match &mut contender {
                        Some(contender) => contender.lock_and_unlock(count_handoff).await?,
                        None => client.lock_and_unlock(lease, count_handoff).await?,
                    }
                }
                anyhow::Ok(())
            };
            tokio::try_join!(contend(target.connect()?, 1), contend(target.connect()?, 2))?;
            Ok(f64::from(handoff_count.get()) / MEASURED_TIME.as_secs_f64())
        })
    })?;
    let table = Table::new(
        "Lock handoffs a second between two contenders",
        &["Lock", "Handoffs", "Raincheck's multiple"],
    );
    let names = ["Raincheck", "etcd's lock service", "etcd's recipe with one open watch"];
    for (name, rate) in names.into_iter().zip(rates) {
        table.print_row(&[name.into(), format!("{rate:.0}"), format!("{:.2}", rates[0] / rate)]);
    }
    Ok(())
}
