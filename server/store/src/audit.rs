//! The audit log: one JSON line per write request, naming the requester and the keys.
//!
//! The log syncs on its own thread, in parallel with the committer. Each of the two takes a
//! [`Hold`] on the call, so the response is sent only after both have synced.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Write},
    net::SocketAddr,
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::RwLock;
use raincheck::{
    Call, Hold,
    batcher::{Receiver, WaitOutcome},
};
use raincheck_proto::store::write::Kind;
use serde::Serialize;
use tonic::Status;

use crate::{
    committer::unknown_outcome_status,
    disk_queue::DiskQueue,
    write_request::{WriteTransaction, get_key},
};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Who sent a write request, and whether it was authorized.
#[derive(Serialize)]
pub(crate) struct Requester<'a> {
    pub(crate) principal: Option<&'a str>,
    pub(crate) peer: Option<SocketAddr>,
    pub(crate) allowed: bool,
}

#[derive(Serialize)]
struct AuditRecord<'a> {
    time: String,
    #[serde(flatten)]
    requester: Requester<'a>,
    writes: Vec<AuditOperation<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum AuditOperation<'a> {
    Put(&'a str),
    Delete(&'a str),
    Increment(&'a str),
    Check(&'a str),
    Get(&'a str),
    DeletePrefix(&'a str),
    Renew(&'a str),
}

pub(crate) struct AuditLog {
    queue: DiskQueue<Job, Hold>,
    failure: Arc<RwLock<Option<String>>>,
}

struct Job {
    line: Vec<u8>,
    is_idempotent: bool,
}

impl AuditLog {
    pub(crate) fn start(path: PathBuf) -> io::Result<Self> {
        let file = open_log(&path).map_err(|error| {
            io::Error::other(format!("cannot open the audit log {}: {error}", path.display()))
        })?;
        let failure = Arc::<RwLock<_>>::default();
        let log = LogWriter {
            path,
            file: Some(file),
            pending_lines: Vec::new(),
            failure: failure.clone(),
        };
        Ok(Self { queue: DiskQueue::start("rc-audit", |queue| log.run(queue))?, failure })
    }

    /// Holds `call` until its audit record is on disk. On error, the write must not be executed.
    pub(crate) fn record(
        &self,
        call: &Call,
        requester: Requester<'_>,
        transaction: &WriteTransaction,
    ) -> Result<(), Status> {
        if let Some(failure) = &*self.failure.read() {
            return Err(Status::unavailable(failure));
        }
        let to_operation = |write| match write {
            &Kind::Put(_) => AuditOperation::Put(get_key(write)),
            Kind::Delete(_) => AuditOperation::Delete(get_key(write)),
            Kind::Increment(_) => AuditOperation::Increment(get_key(write)),
            Kind::Check(_) => AuditOperation::Check(get_key(write)),
            Kind::Get(_) => AuditOperation::Get(get_key(write)),
            Kind::DeletePrefix(_) => AuditOperation::DeletePrefix(get_key(write)),
            Kind::Renew(_) => AuditOperation::Renew(get_key(write)),
        };
        let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let line = AuditRecord {
            time,
            requester,
            writes: transaction.writes.iter().map(to_operation).collect(),
        };
        let mut line =
            serde_json::to_vec(&line).map_err(|error| Status::internal(error.to_string()))?;
        line.push(b'\n');
        let bytes = line.len();
        let hold = call.postpone()?.named("audit");
        self.queue.submit(Job { line, is_idempotent: transaction.is_idempotent() }, bytes, hold)
    }
}

struct LogWriter {
    path: PathBuf,
    /// `None` after a failure, which may have left a partial last line.
    file: Option<File>,
    /// Retained across failures, since the corresponding writes were still executed.
    pending_lines: Vec<u8>,
    failure: Arc<RwLock<Option<String>>>,
}

impl LogWriter {
    fn run(mut self, queue: &Receiver<Job, Hold>) {
        while queue.wait(Some(Instant::now() + RETRY_INTERVAL)) != WaitOutcome::Closed {
            let mut batch = queue.take_batch();
            let jobs = std::mem::take(&mut batch.items);
            jobs.iter().for_each(|job| self.pending_lines.extend_from_slice(&job.line));
            if self.pending_lines.is_empty() {
                continue;
            }
            let failure = self.append().err();
            let failure = failure.map(|error| format!("cannot write the audit log: {error}"));
            match (std::mem::replace(&mut *self.failure.write(), failure.clone()), &failure) {
                (None, Some(failure)) => {
                    tracing::error!("{failure}; refusing writes until it recovers")
                }
                (Some(_), None) => tracing::info!("the audit log is writable again"),
                _ => {}
            }
            batch.complete(jobs.iter().map(|job| match &failure {
                None => Ok(()),
                Some(failure) => Err(unknown_outcome_status(job.is_idempotent, failure)),
            }));
        }
    }

    fn append(&mut self) -> io::Result<()> {
        let current = self.file.take().filter(|file| is_same_file(file, &self.path));
        let mut file = current.map_or_else(|| open_log(&self.path), Ok)?;
        file.write_all(&self.pending_lines)?;
        file.sync_data()?;
        self.pending_lines.clear();
        self.file = Some(file);
        Ok(())
    }
}

/// Whether `path` still refers to `file`. Returns `false` after log rotation.
fn is_same_file(file: &File, path: &Path) -> bool {
    let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    fs::metadata(path).map(identity).ok() == file.metadata().map(identity).ok()
}

fn open_log(path: &Path) -> io::Result<File> {
    let mut file =
        OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("the path is not a regular file, so it cannot be synced"));
    }
    let mut last_byte = *b"\n";
    file.read_at(&mut last_byte, metadata.len().saturating_sub(1))?;
    if last_byte != *b"\n" {
        file.write_all(b"\n")?;
    }
    path.canonicalize()?.parent().map(|directory| File::open(directory)?.sync_all()).transpose()?;
    Ok(file)
}
