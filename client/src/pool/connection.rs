//! A pooled connection: its stream permits and its activity counters.

use std::{
    future::poll_fn,
    io,
    sync::{
        Arc, Weak,
        atomic::{
            AtomicBool, AtomicU64, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
    task::Poll,
    time::Duration,
};

use http::{
    HeaderMap, HeaderValue,
    header::{AUTHORIZATION, USER_AGENT},
};
use raincheck_wire::{
    connect::{Address, Connector, OpenStreamError, PlaintextError, RequestHead},
    refusal::HopId,
};
use tokio::{sync::Notify, time::Instant};

use crate::multiplexer::{Driver, RecvStream, SendStream, Sender};

const DEFAULT_USER_AGENT: HeaderValue =
    HeaderValue::from_static(concat!("grpc-rust-raincheck/", env!("CARGO_PKG_VERSION")));

/// A connection that closes sooner without any response counts as a failed connection attempt.
const MIN_HEALTHY_LIFETIME: Duration = Duration::from_secs(1);

/// Identifies the endpoint to which a connection belongs. A pool never reuses one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EndpointId(pub(super) u64);

/// The connection closes when this is dropped and its streams have ended.
pub(crate) struct PooledConnection {
    pub(crate) endpoint_id: EndpointId,
    pub(crate) address: Address,
    pub(crate) hop_id: HopId,
    /// [`DEFAULT_USER_AGENT`], with `hop_id` appended.
    user_agent: HeaderValue,
    sender: Sender,
    connector: Arc<Connector>,
    plaintext_error: Option<PlaintextError>,
    opened_at: Instant,
    stream_count: AtomicUsize,
    request_count: AtomicU64,
    response_count: AtomicU64,
    capacity_signal: Arc<CapacitySignal>,
}

/// Wakes the task that assigns streams to waiting calls.
#[derive(Default)]
pub(super) struct CapacitySignal {
    pub(super) notify: Notify,
    /// A waiter sets this before it reads the stream counts, and a permit reads it after it has
    /// decremented one. Both use `SeqCst`, so that one of them observes the other.
    pub(super) has_waiters: AtomicBool,
}

/// Counts against its connection's stream limit until it is dropped.
pub(crate) struct StreamPermit {
    pub(crate) connection: Arc<PooledConnection>,
}

pub(crate) enum OpenError {
    Stream(OpenStreamError),
    /// The request has an `authorization` header, which this connection would expose.
    Plaintext(PlaintextError),
}

impl PooledConnection {
    pub(super) fn new(
        endpoint_id: EndpointId,
        address: Address,
        connector: Arc<Connector>,
        sender: Sender,
        plaintext_error: Option<PlaintextError>,
        capacity_signal: Arc<CapacitySignal>,
    ) -> Self {
        let hop_id = HopId::random();
        Self {
            endpoint_id,
            address,
            hop_id,
            user_agent: hop_id.append_to(&DEFAULT_USER_AGENT),
            sender,
            connector,
            plaintext_error,
            opened_at: Instant::now(),
            stream_count: 0.into(),
            request_count: 0.into(),
            response_count: 0.into(),
            capacity_signal,
        }
    }

    pub(super) fn stream_count(&self) -> usize {
        self.stream_count.load(SeqCst)
    }

    pub(super) fn request_count(&self) -> u64 {
        self.request_count.load(Relaxed)
    }

    pub(super) fn response_count(&self) -> u64 {
        self.response_count.load(Relaxed)
    }

    pub(super) fn has_stream_capacity(&self) -> bool {
        self.stream_count() < self.sender.max_streams()
    }

    pub(super) fn acquire_stream(self: &Arc<Self>) -> StreamPermit {
        self.stream_count.fetch_add(1, Relaxed);
        self.request_count.fetch_add(1, Relaxed);
        StreamPermit { connection: self.clone() }
    }

    pub(crate) fn record_response(&self) {
        self.response_count.fetch_add(1, Relaxed);
    }

    /// Returns an error message if closing now counts as a failed connection attempt.
    pub(super) fn describe_early_close(&self) -> Option<String> {
        let is_early =
            self.response_count() == 0 && self.opened_at.elapsed() < MIN_HEALTHY_LIFETIME;
        is_early.then(|| format!("{} closed a new connection", self.connector.target()))
    }

    /// `attempt_headers` replace those of the same name in `headers`.
    pub(crate) fn open_stream(
        &self,
        path: &str,
        headers: &HeaderMap,
        attempt_headers: &HeaderMap,
    ) -> Result<(RecvStream, SendStream), OpenError> {
        if let Some(error) = self.plaintext_error
            && headers.contains_key(AUTHORIZATION)
        {
            return Err(OpenError::Plaintext(error));
        }
        let custom_user_agent = headers.get(USER_AGENT).map(|value| self.hop_id.append_to(value));
        let user_agent = Some(custom_user_agent.as_ref().unwrap_or(&self.user_agent));
        let head = RequestHead { path, headers, attempt_headers, user_agent, cache_index: None };
        self.sender.open_stream(head).map_err(OpenError::Stream)
    }
}

impl Drop for StreamPermit {
    fn drop(&mut self) {
        self.connection.stream_count.fetch_sub(1, SeqCst);
        let signal = &self.connection.capacity_signal;
        if signal.has_waiters.load(SeqCst) {
            signal.notify.notify_one();
        }
    }
}

/// Polls `driver` until the connection fails or is unused.
pub(super) async fn drive_connection(
    connection: &Weak<PooledConnection>,
    driver: &mut Driver,
) -> io::Result<()> {
    let mut has_yielded = false;
    poll_fn(|cx| {
        let connection = connection.upgrade();
        // Tokio's LIFO slot runs a newly woken task first, which would cost one write per call.
        // Yielding once lets every runnable call add its frames to the same write.
        if !has_yielded
            && connection.as_ref().is_some_and(|connection| connection.stream_count() > 1)
        {
            has_yielded = true;
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        has_yielded = false;
        driver.poll(cx, || {
            connection
                .as_ref()
                .inspect(|connection| connection.capacity_signal.notify.notify_one());
        })
    })
    .await
}
