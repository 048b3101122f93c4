//! One thread's connections: selects one with stream capacity, replaces those that are lost, and
//! redistributes them when the target's addresses change.

use std::{
    collections::{HashMap, HashSet},
    io,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use bytes::Bytes;
use raincheck_http2::StreamId;
use raincheck_wire::connect::{Address, Connection, Session, StreamError};
use slab::Slab;
use tracing::debug;

use super::{
    addresses::AddressList,
    config::{RunConfig, ThreadShard},
    dialer::{ConnectionSlot, Dialer, DialerEvent},
    ready::ReadyList,
};
use crate::report::BlockReason;

/// The minimum time from opening a connection to reconnecting it.
const MIN_RECONNECT_INTERVAL: Duration = Duration::from_millis(100);

struct PooledConnection {
    slot: ConnectionSlot,
    address: Address,
    opened_at: Instant,
    connection: Connection,
    /// The connection accepts no new calls.
    is_retired: bool,
    /// The connection's key is in `unflushed`.
    is_unflushed: bool,
}

pub(super) struct ConnectionPool {
    dialer: Dialer,
    shard: ThreadShard,
    configured_count: Option<usize>,
    connections: Slab<PooledConnection>,
    /// The keys of the connections that accept calls, and the round-robin index into them.
    usable: Vec<usize>,
    round_robin_index: usize,
    /// The key of each usable connection, by the index of its slot.
    keys_by_index: HashMap<usize, usize>,
    /// The indexes of the slots that the dialer is connecting.
    connecting: HashSet<usize>,
    ready: ReadyList,
    /// The keys of the connections that may have new output.
    unflushed: Vec<usize>,
    /// The start time and the last error of an outage, during which every connect fails.
    outage: Option<(Instant, String)>,
    pub(super) lost_count: u64,
}

impl ConnectionPool {
    pub(super) async fn connect(
        config: &RunConfig,
        shard: ThreadShard,
        addresses: Arc<AddressList>,
    ) -> anyhow::Result<Self> {
        let mut pool = Self {
            dialer: Dialer::start(addresses),
            shard,
            configured_count: config.connections,
            connections: Slab::new(),
            usable: Vec::new(),
            round_robin_index: 0,
            keys_by_index: HashMap::new(),
            connecting: HashSet::new(),
            ready: ReadyList::default(),
            unflushed: Vec::new(),
            outage: None,
            lost_count: 0,
        };
        let slots = pool.list_slots();
        for (slot, address, connection) in pool.dialer.connect_all(&slots).await? {
            pool.add(slot, address, connection);
        }
        Ok(pool)
    }

    /// This thread's share of `--connections`, or else one slot for each replica.
    fn list_slots(&self) -> Vec<ConnectionSlot> {
        let ThreadShard { thread_index, thread_count } = self.shard;
        let indexes = (thread_index..).step_by(thread_count);
        match self.configured_count {
            Some(count) => (indexes.take_while(|index| *index < count))
                .map(|index| ConnectionSlot { index, replica_index: index })
                .collect(),
            None => (indexes.zip(0..self.dialer.addresses.count_replicas()))
                .map(|(index, replica_index)| ConnectionSlot { index, replica_index })
                .collect(),
        }
    }

    /// Adds a connection, which replaces the usable one of its slot, if any.
    fn add(&mut self, slot: ConnectionSlot, address: Address, connection: Connection) {
        debug!(
            connection_index = slot.index,
            max_streams = connection.session.max_streams(),
            %address,
            "connected"
        );
        self.connecting.remove(&slot.index);
        if let Some(&replaced_key) = self.keys_by_index.get(&slot.index) {
            self.drain(replaced_key);
        }
        let key = self.connections.insert(PooledConnection {
            slot,
            address,
            opened_at: Instant::now(),
            connection,
            is_retired: false,
            is_unflushed: false,
        });
        self.usable.push(key);
        self.keys_by_index.insert(slot.index, key);
        if let Some((since, _)) = self.outage.take() {
            debug!(duration = ?since.elapsed(), "outage ended");
        }
        self.ready.waker(key).wake_by_ref();
    }

    /// Adds new connections. Returns whether a connect failed while none is usable.
    pub(super) fn poll_reconnects(&mut self, cx: &mut Context<'_>) -> bool {
        let mut has_failed = false;
        while let Some(event) = self.dialer.poll_event(cx) {
            match event {
                DialerEvent::Connected(slot, address, connection) => {
                    self.add(slot, address, *connection);
                }
                DialerEvent::ReconnectFailed(error) if self.usable.is_empty() => {
                    if self.outage.is_none() {
                        debug!(%error, "outage began");
                    }
                    let since = self.outage.take().map_or_else(Instant::now, |(since, _)| since);
                    self.outage = Some((since, error.to_string()));
                    has_failed = true;
                }
                DialerEvent::ReconnectFailed(_) => {}
                // If the slot's connection was lost meanwhile, it is still being reconnected.
                DialerEvent::MoveFailed(slot) if self.keys_by_index.contains_key(&slot.index) => {
                    self.connecting.remove(&slot.index);
                }
                DialerEvent::MoveFailed(_) => {}
                DialerEvent::Refreshed => self.redistribute(),
            }
        }
        has_failed
    }

    /// Connects each slot to its replica. A connection is drained only once another replaces it.
    fn redistribute(&mut self) {
        let slots = self.list_slots();
        for &slot in &slots {
            if self.connecting.contains(&slot.index) {
                continue;
            }
            if let Some(&key) = self.keys_by_index.get(&slot.index) {
                let current = &self.connections[key].address;
                let address = self.dialer.addresses.find_new_address(slot.replica_index, current);
                let Some(address) = address else { continue };
                self.dialer.connect_to(slot, address);
            } else {
                self.dialer.reconnect(slot, Duration::ZERO);
            }
            self.connecting.insert(slot.index);
        }
        let last_index = slots.last().map_or(0, |slot| slot.index);
        let is_surplus = |key: &usize| self.connections[*key].slot.index > last_index;
        let surplus_keys: Vec<_> = self.usable.iter().copied().filter(is_surplus).collect();
        if surplus_keys.len() < self.usable.len() {
            surplus_keys.into_iter().for_each(|key| self.drain(key));
        }
    }

    pub(super) fn outage(&self) -> Option<&(Instant, String)> {
        self.outage.as_ref()
    }

    /// Takes the keys of the connections that were woken while the task was parked.
    pub(super) fn take_woken(&mut self) -> Vec<usize> {
        let mut woken = self.ready.take();
        // Polling a connection can wake it twice, so without deduplication the list would keep
        // growing.
        woken.sort_unstable();
        woken.dedup();
        woken
    }

    pub(super) fn recycle(&mut self, woken: Vec<usize>) {
        self.ready.recycle(woken);
    }

    /// Returns what connection `key` has received, which may be empty, or `None` if it was removed.
    pub(super) fn read(&mut self, key: usize) -> Option<io::Result<Bytes>> {
        let cx = &mut Context::from_waker(self.ready.waker(key));
        Some(match self.connections.get_mut(key)?.connection.transport.poll_read(cx) {
            Poll::Ready(input) => input,
            Poll::Pending => Ok(Bytes::new()),
        })
    }

    /// The session of connection `key`, whose output the next [`flush`](Self::flush) writes.
    pub(super) fn session(&mut self, key: usize) -> &mut Session {
        let pooled = &mut self.connections[key];
        if !std::mem::replace(&mut pooled.is_unflushed, true) {
            self.unflushed.push(key);
        }
        &mut pooled.connection.session
    }

    /// Writes to each connection that has pending frames, and replaces those that are exhausted.
    pub(super) fn flush(&mut self) {
        for position in 0..self.unflushed.len() {
            let key = self.unflushed[position];
            let Some(pooled) = self.connections.get_mut(key) else { continue };
            pooled.is_unflushed = false;
            let Connection { session, transport, .. } = &mut pooled.connection;
            transport.flush(session, &mut Context::from_waker(self.ready.waker(key)));
            self.retire_if_exhausted(key);
        }
        self.unflushed.clear();
    }

    pub(super) fn register_waker(&mut self, task: &Waker) {
        self.ready.register_waker(task);
    }

    /// Cancels a stream unless it has closed. Its connection may have been removed.
    pub(super) fn cancel_stream(&mut self, key: usize, stream_id: StreamId) {
        if self.connections.contains(key) {
            self.session(key).cancel_stream(stream_id);
        }
    }

    /// Whether connection `key` has fewer in-flight calls than an even distribution of `calls`.
    pub(super) fn is_underloaded(&self, key: usize, calls: usize) -> bool {
        let pooled = self.connections.get(key);
        pooled.is_some_and(|it| it.connection.session.stream_count() * self.usable.len() < calls)
    }

    /// Returns `preferred` if it has stream capacity, or else the next connection that has.
    pub(super) fn select_connection(
        &mut self,
        preferred: Option<usize>,
    ) -> Result<usize, BlockReason> {
        let has_stream_capacity = |key: &usize| {
            let pooled = self.connections.get(*key);
            pooled
                .is_some_and(|it| !it.is_retired && it.connection.session.check_capacity().is_ok())
        };
        let mut round_robin = (0..self.usable.len()).map(|_| {
            self.round_robin_index = (self.round_robin_index + 1) % self.usable.len();
            self.usable[self.round_robin_index]
        });
        let block_reason =
            if self.usable.is_empty() { BlockReason::Connecting } else { BlockReason::StreamLimit };
        preferred
            .filter(has_stream_capacity)
            .or_else(|| round_robin.find(has_stream_capacity))
            .ok_or(block_reason)
    }

    /// Stops using a connection for new calls. Returns whether it was usable.
    fn retire(&mut self, key: usize) -> bool {
        let pooled = &mut self.connections[key];
        let was_usable = !std::mem::replace(&mut pooled.is_retired, true);
        if was_usable {
            self.usable.retain(|usable| *usable != key);
            self.keys_by_index.remove(&pooled.slot.index);
        }
        was_usable
    }

    /// Retires a working connection, and closes it when its last stream has ended.
    fn drain(&mut self, key: usize) {
        debug!(connection_index = self.connections[key].slot.index, "draining");
        self.retire(key);
        self.retire_if_exhausted(key);
    }

    /// Retires a connection that was lost, and starts to replace it. In-flight calls continue.
    fn replace(&mut self, key: usize) {
        if self.retire(key) {
            let PooledConnection { slot, opened_at, .. } = self.connections[key];
            self.lost_count += 1;
            let delay = MIN_RECONNECT_INTERVAL.saturating_sub(opened_at.elapsed());
            debug!(connection_index = slot.index, ?delay, "reconnecting");
            self.connecting.insert(slot.index);
            self.dialer.reconnect(slot, delay);
        }
    }

    /// Replaces connection `key` after a GOAWAY or its last stream id. Closes a retired connection
    /// when its last stream has ended.
    pub(super) fn retire_if_exhausted(&mut self, key: usize) {
        let PooledConnection { slot, ref connection, is_retired, .. } = self.connections[key];
        if !is_retired && !connection.session.is_exhausted() {
            return;
        }
        let connection_index = slot.index;
        let in_flight = connection.session.stream_count();
        if !is_retired {
            debug!(connection_index, in_flight, "GOAWAY received or stream ids exhausted");
        }
        self.replace(key);
        if in_flight == 0 {
            self.connections.remove(key);
            debug!(connection_index, "connection closed");
        }
    }

    /// Removes connection `key`, which failed with `error`. Returns the key and the error of each of
    /// its calls, which must end before another connection is added.
    pub(super) fn abort(&mut self, key: usize, error: &io::Error) -> Vec<(usize, StreamError)> {
        self.replace(key);
        let PooledConnection { slot, mut connection, .. } = self.connections.remove(key);
        let failures = connection.transport.abort(&mut connection.session, error);
        debug!(connection_index = slot.index, in_flight = failures.len(), %error, "connection failed");
        failures
    }
}
