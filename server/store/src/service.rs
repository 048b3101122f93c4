//! The store's gRPC service.

use std::{
    io,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use raincheck::{Mark, RequestExt, Server};
use raincheck_auth::Principal;
use raincheck_proto::store::{
    CommitRequest, CommitResponse, DeletePrefixRequest, DeletePrefixResponse, DeleteRequest,
    DeleteResponse, ExportRequest, GetRequest, GetResponse, IncrementRequest, IncrementResponse,
    ListRequest, ListResponse, LockRequest, LockResponse, PutRequest, PutResponse, RenewRequest,
    RenewResponse, WaitRequest, WaitResponse, WatchRequest, write::Kind, write_result,
};
use raincheck_store_common::{
    limits::{DEFAULT_RETENTION, MAX_MESSAGE_BYTES},
    trailers::CURRENT_REVISION,
};
use tonic::{Request, Response, Status, codec::CompressionEncoding};

use crate::{
    audit::{AuditLog, Requester},
    authorization,
    committer::Committer,
    engine_api::{ChangeFeed, Engine, Lookup},
    export::{ExportManager, ExportStream},
    generated::store_service_server::{SERVICE_NAME, StoreService, StoreServiceServer},
    lock,
    outcome::WriteResults,
    read::Reader,
    validate, wait,
    watch::{self, WatchStream},
    watchers::WatchRegistry,
    write_method::WriteMethod,
    write_request::{WriteTransaction, Writes},
};

/// The store's settings.
#[derive(Clone, Debug)]
pub struct Settings {
    /// How long an idempotency record is retained.
    pub retention: Duration,
    /// The path of the audit log, which records the requester of each write.
    pub audit_log: Option<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { retention: DEFAULT_RETENTION, audit_log: None }
    }
}

/// Adds the store, on `engine`, to `server`, which [fails](raincheck::Control::fail) if a write
/// leaves the engine in an unknown state.
///
/// A request that has a [`Principal`] extension is limited to that principal's permissions.
pub fn add_to<L>(
    server: Server<L>,
    engine: impl Engine,
    settings: Settings,
) -> io::Result<Server<L>> {
    let audit = settings.audit_log.map(AuditLog::start).transpose()?;
    let engine = Arc::new(engine);
    let watchers = Arc::<WatchRegistry>::default();
    engine.subscribe_changes(ChangeFeed { watchers: watchers.clone(), server: server.control() });
    let committer =
        Committer::start(engine.clone(), watchers.clone(), settings.retention, server.control())?;
    let exports = ExportManager::new(engine.clone());
    let service = StoreServiceServer::new(Store { committer, audit, watchers, exports, engine })
        .max_decoding_message_size(MAX_MESSAGE_BYTES)
        .accept_compressed(CompressionEncoding::Gzip)
        .accept_compressed(CompressionEncoding::Zstd);
    // These methods only validate and queue a write, so a handler thread would only add two thread
    // switches.
    let mark_inline =
        |server: Server<L>, method| server.mark(&format!("{SERVICE_NAME}/{method}"), Mark::Inline);
    Ok(["Put", "Delete", "Increment"]
        .into_iter()
        .fold(server, mark_inline)
        .add_generated_service(service)
        .mark(&format!("{SERVICE_NAME}/Wait"), Mark::LongLived)
        .mark(&format!("{SERVICE_NAME}/Lock"), Mark::LongLived)
        .mark(&format!("{SERVICE_NAME}/Watch"), Mark::LongLived))
}

struct Store {
    committer: Committer,
    audit: Option<AuditLog>,
    watchers: Arc<WatchRegistry>,
    exports: ExportManager,
    engine: Arc<dyn Engine>,
}

impl Store {
    /// Returns a reader if the request may read `key`, or the keys that start with it.
    fn create_reader<T>(&self, request: &Request<T>, key: &str) -> Result<Reader<'_>, Status> {
        authorization::check_read(request, key)?;
        Ok(Reader { engine: &self.engine, committer: &self.committer, call: request.call()? })
    }

    /// Submits `request` to the committer. The returned future does not retain the request.
    fn submit_writes<T>(
        &self,
        request: Request<T>,
        method: WriteMethod,
        lock_deadline: Option<Instant>,
        validate_request: impl FnOnce(T) -> Result<Writes, Status>,
    ) -> Result<impl Future<Output = Result<WriteResults, Status>>, Status> {
        let call = request.call()?;
        let peer = self.audit.as_ref().and_then(|_| request.remote_addr());
        // A dual-stack socket reports an IPv4 peer as an IPv4-mapped IPv6 address.
        let peer = peer.map(|address| (address.ip().to_canonical(), address.port()).into());
        let (metadata, extensions, message) = request.into_parts();
        let principal = extensions.get::<Principal>();
        let name = principal.map(|principal| principal.caller().name());
        let mut transaction = WriteTransaction::new(
            name.unwrap_or_default(),
            method,
            validate_request(message)?,
            &metadata,
        )?;
        transaction.lock_deadline = lock_deadline;
        let authorized = authorization::check_writes(principal, method, &transaction.writes);
        if let Some(audit) = &self.audit {
            audit.record(
                &call,
                Requester { principal: name, peer, allowed: authorized.is_ok() },
                &transaction,
            )?;
        }
        authorized?;
        // A read-only principal may commit checks, but must not fill the disk with their records.
        transaction.token.take_if(|_| principal.is_some_and(Principal::is_read_only));
        let (promise, response) = call.defer()?;
        self.committer.submit(transaction, promise.named("commit"));
        Ok(async move { response.await?.map_err(|failure| failure.into_status(method)) })
    }

    async fn execute_single_write<T, R>(
        &self,
        request: Request<T>,
        wrap: fn(T) -> Kind,
        unwrap: fn(write_result::Kind) -> Option<R>,
    ) -> Result<Response<R>, Status> {
        let validate_request = |message| {
            Ok(wrap(message))
                .and_then(|write| validate::check_write(&write).map(|()| [write].into()))
        };
        let mut results =
            self.submit_writes(request, WriteMethod::Single, None, validate_request)?.await?;
        let response = results.pop().and_then(|result| unwrap(result.kind?));
        response.map(Response::new).ok_or_else(create_result_type_error)
    }
}

fn create_result_type_error() -> Status {
    Status::internal("the result type does not match the write")
}

#[tonic::async_trait]
impl StoreService for Store {
    type ExportStream = ExportStream;
    type WatchStream = WatchStream;

    async fn get(&self, request: Request<GetRequest>) -> Result<Response<GetResponse>, Status> {
        validate::check_key(&request.get_ref().key)?;
        let reader = self.create_reader(&request, &request.get_ref().key)?;
        let key = request.into_inner().key;
        let Lookup { read_point, stored } = reader.get(&key).await?;
        let stored = stored.ok_or_else(|| Status::not_found("the key is absent"))?;
        Ok(Response::new(GetResponse {
            entry: Some(stored.into_entry(key, read_point.now_millis)),
        }))
    }

    async fn list(&self, request: Request<ListRequest>) -> Result<Response<ListResponse>, Status> {
        let reader = self.create_reader(&request, &request.get_ref().prefix)?;
        reader.list(request.into_inner()).await.map(Response::new)
    }

    async fn wait(&self, request: Request<WaitRequest>) -> Result<Response<WaitResponse>, Status> {
        let reader = self.create_reader(&request, &request.get_ref().key)?;
        let request = request.into_inner();
        wait::wait_for_change(&reader, &self.watchers, &request, reader.call.deadline())
            .await
            .map(Response::new)
    }

    async fn watch(
        &self,
        request: Request<WatchRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let reader = self.create_reader(&request, &request.get_ref().key)?;
        let is_authenticated = request.extensions().get::<Principal>().is_some();
        watch::start_watch(&reader, &self.watchers, request.into_inner(), is_authenticated)
            .await
            .map(Response::new)
    }

    async fn export(
        &self,
        request: Request<ExportRequest>,
    ) -> Result<Response<Self::ExportStream>, Status> {
        validate::check_prefix(&request.get_ref().prefix)?;
        authorization::check_read(&request, &request.get_ref().prefix)?;
        let record_id_prefix = authorization::get_record_id_prefix(&request);
        self.exports.start(request.into_inner(), record_id_prefix).await.map(Response::new)
    }

    async fn put(&self, request: Request<PutRequest>) -> Result<Response<PutResponse>, Status> {
        let unwrap = |result| match result {
            write_result::Kind::Put(response) => Some(response),
            _ => None,
        };
        self.execute_single_write(request, Kind::Put, unwrap).await
    }

    async fn delete(
        &self,
        request: Request<DeleteRequest>,
    ) -> Result<Response<DeleteResponse>, Status> {
        let unwrap = |result| match result {
            write_result::Kind::Delete(response) => Some(response),
            _ => None,
        };
        self.execute_single_write(request, Kind::Delete, unwrap).await
    }

    async fn delete_prefix(
        &self,
        request: Request<DeletePrefixRequest>,
    ) -> Result<Response<DeletePrefixResponse>, Status> {
        let unwrap = |result| match result {
            write_result::Kind::DeletePrefix(response) => Some(response),
            _ => None,
        };
        self.execute_single_write(request, Kind::DeletePrefix, unwrap).await
    }

    async fn renew(
        &self,
        request: Request<RenewRequest>,
    ) -> Result<Response<RenewResponse>, Status> {
        let validate_request = |request: RenewRequest| {
            validate::check_items(
                "renewals",
                request.renewals.into_iter().map(Kind::Renew).map(Some),
            )
        };
        let results =
            self.submit_writes(request, WriteMethod::Renew, None, validate_request)?.await?;
        let results = results.into_iter().filter_map(|result| match result.kind? {
            write_result::Kind::Renew(result) => Some(result),
            _ => None,
        });
        Ok(Response::new(RenewResponse { results: results.collect() }))
    }

    async fn lock(&self, request: Request<LockRequest>) -> Result<Response<LockResponse>, Status> {
        let reader =
            Reader { engine: &self.engine, committer: &self.committer, call: request.call()? };
        let key = request.get_ref().key.clone();
        let deadline =
            wait::compute_wait_deadline(request.get_ref().max_wait_millis, reader.call.deadline())?;
        let validate_request = |request| Ok([lock::create_write(request)?].into());
        let attempts =
            self.submit_writes(request, WriteMethod::Lock, Some(deadline), validate_request)?;
        let results = tokio::select! {
            results = attempts => results,
            never = lock::monitor_key(&reader, &self.watchers, key, deadline) => match never {},
        };
        match results.map(|mut results| results.pop().and_then(|result| result.kind)) {
            Ok(Some(write_result::Kind::Put(PutResponse { revision }))) => {
                Ok(Response::new(LockResponse { acquired: true, revision }))
            }
            Ok(_) => Err(create_result_type_error()),
            Err(status) if status.metadata().contains_key(CURRENT_REVISION) => {
                Ok(Response::new(LockResponse::default()))
            }
            Err(status) => Err(status),
        }
    }

    async fn increment(
        &self,
        request: Request<IncrementRequest>,
    ) -> Result<Response<IncrementResponse>, Status> {
        let unwrap = |result| match result {
            write_result::Kind::Increment(response) => Some(response),
            _ => None,
        };
        self.execute_single_write(request, Kind::Increment, unwrap).await
    }

    async fn commit(
        &self,
        request: Request<CommitRequest>,
    ) -> Result<Response<CommitResponse>, Status> {
        let validate_request = |request: CommitRequest| validate::check_commit(request.writes);
        let results =
            self.submit_writes(request, WriteMethod::Commit, None, validate_request)?.await?;
        Ok(Response::new(CommitResponse { results: results.into_vec() }))
    }
}
