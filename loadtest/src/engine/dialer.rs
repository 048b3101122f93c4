//! Opens one thread's connections in the background.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use raincheck_wire::connect::{Address, Backoff, ConnectError, Connection};
use tokio::{
    sync::{Semaphore, mpsc},
    task::JoinSet,
    time::sleep,
};
use tracing::debug;

use super::addresses::AddressList;

const INITIAL_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
const MAX_CONCURRENT_CONNECTS: usize = 64;

/// One of the run's connections, which is replaced when it is lost.
#[derive(Clone, Copy)]
pub(super) struct ConnectionSlot {
    pub(super) index: usize,
    pub(super) replica_index: usize,
}

pub(super) enum DialerEvent {
    Connected(ConnectionSlot, Address, Box<Connection>),
    /// One attempt of [`Dialer::reconnect`] failed, and it continues.
    ReconnectFailed(ConnectError),
    /// [`Dialer::connect_to`] failed.
    MoveFailed(ConnectionSlot),
    /// The addresses may have changed.
    Refreshed,
}

/// Its tasks end with the thread's runtime. A slot has at most two, each with one pending event.
pub(super) struct Dialer {
    pub(super) addresses: Arc<AddressList>,
    permits: Arc<Semaphore>,
    sender: mpsc::UnboundedSender<DialerEvent>,
    events: mpsc::UnboundedReceiver<DialerEvent>,
}

impl Dialer {
    pub(super) fn start(addresses: Arc<AddressList>) -> Self {
        let (sender, events) = mpsc::unbounded_channel();
        let mut refreshes = addresses.subscribe();
        let refresh_sender = sender.clone();
        tokio::spawn(async move {
            while refreshes.changed().await.is_ok() {
                let _ = refresh_sender.send(DialerEvent::Refreshed);
            }
        });
        Self { addresses, permits: Semaphore::new(MAX_CONCURRENT_CONNECTS).into(), sender, events }
    }

    pub(super) fn poll_event(&mut self, cx: &mut Context<'_>) -> Option<DialerEvent> {
        match self.events.poll_recv(cx) {
            Poll::Ready(event) => event,
            Poll::Pending => None,
        }
    }

    /// Makes one attempt for each of `slots`, and fails if any of them does.
    pub(super) async fn connect_all(
        &self,
        slots: &[ConnectionSlot],
    ) -> Result<Vec<(ConnectionSlot, Address, Connection)>, ConnectError> {
        let mut connected = Vec::new();
        for batch in slots.chunks(MAX_CONCURRENT_CONNECTS) {
            let connect = |&slot| {
                let addresses = self.addresses.clone();
                async move { (slot, connect_slot(&addresses, slot).await) }
            };
            for (slot, result) in JoinSet::from_iter(batch.iter().map(connect)).join_all().await {
                let (address, connection) = result?;
                connected.push((slot, address, connection));
            }
        }
        Ok(connected)
    }

    /// Connects `slot` to any address after `delay`, with a new lookup for each attempt.
    pub(super) fn reconnect(&self, slot: ConnectionSlot, mut delay: Duration) {
        let addresses = self.addresses.clone();
        let sender = self.sender.clone();
        tokio::spawn(async move {
            let mut backoff = Backoff::new(INITIAL_BACKOFF, MAX_BACKOFF);
            loop {
                if !delay.is_zero() {
                    sleep(delay).await;
                }
                addresses.refresh_or_log().await;
                match connect_slot(&addresses, slot).await {
                    Ok((address, connection)) => {
                        return sender
                            .send(DialerEvent::Connected(slot, address, connection.into()))
                            .ok();
                    }
                    Err(error) => sender.send(DialerEvent::ReconnectFailed(error)).ok()?,
                }
                delay = backoff.next_delay(&mut fastrand::Rng::new());
            }
        });
    }

    /// Makes one attempt to connect `slot` to `address`.
    pub(super) fn connect_to(&self, slot: ConnectionSlot, address: Address) {
        let addresses = self.addresses.clone();
        let permits = self.permits.clone();
        let sender = self.sender.clone();
        tokio::spawn(async move {
            let _permit = permits.acquire().await;
            let _ = sender.send(match addresses.connector().connect_to(&address).await {
                Ok(connection) => DialerEvent::Connected(slot, address, connection.into()),
                Err(error) => {
                    debug!(connection_index = slot.index, %error, "move failed");
                    DialerEvent::MoveFailed(slot)
                }
            });
        });
    }
}

async fn connect_slot(
    addresses: &AddressList,
    slot: ConnectionSlot,
) -> Result<(Address, Connection), ConnectError> {
    let result =
        addresses.connector().connect_to_any(addresses.list_candidates(slot.replica_index));
    result
        .await
        .inspect_err(|error| debug!(connection_index = slot.index, %error, "connect failed"))
}
