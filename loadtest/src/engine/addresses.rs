//! The target's addresses, which change during a run when replicas join or leave its name.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use raincheck_wire::connect::{Address, ConnectError, Connector};
use tokio::sync::watch;
use tracing::debug;

const REFRESH_INTERVAL: Duration = Duration::from_secs(2);

/// Shared by all threads. An address keeps its order in the list, however the resolver rotates its
/// answers, so that connections move only when the set changes.
pub(super) struct AddressList {
    connector: Connector,
    addresses: Mutex<Vec<Address>>,
    refreshes: watch::Sender<()>,
}

impl AddressList {
    /// The other methods need a successful [`refresh`](Self::refresh) first.
    pub(super) fn new(connector: Connector) -> Self {
        Self { connector, addresses: Mutex::default(), refreshes: watch::Sender::new(()) }
    }

    pub(super) fn connector(&self) -> &Connector {
        &self.connector
    }

    /// Resolves the target. A failure keeps the previous addresses.
    pub(super) async fn refresh(&self) -> Result<(), ConnectError> {
        let mut resolved = self.connector.resolve().await?;
        let mut addresses = self.addresses.lock();
        let previous_count = addresses.len();
        addresses.retain(|address| resolved.contains(address));
        resolved.retain(|address| !addresses.contains(address));
        if !resolved.is_empty() || addresses.len() < previous_count {
            debug!(retained = ?addresses, added = ?resolved, "addresses changed");
        }
        addresses.extend(resolved);
        Ok(())
    }

    pub(super) async fn refresh_or_log(&self) {
        if let Err(error) = self.refresh().await {
            debug!(%error, "lookup failed");
        }
    }

    /// Runs outside the workers, so that they need no timer for it.
    pub(super) async fn refresh_periodically(self: Arc<Self>) {
        loop {
            tokio::time::sleep(REFRESH_INTERVAL).await;
            self.refresh_or_log().await;
            self.refreshes.send_replace(());
        }
    }

    /// Signals each periodic refresh, even without a change, so that a failed move is repeated.
    pub(super) fn subscribe(&self) -> watch::Receiver<()> {
        self.refreshes.subscribe()
    }

    /// A host with an IPv4 and an IPv6 address, such as `localhost`, is one replica.
    pub(super) fn count_replicas(&self) -> usize {
        let [first, second] = self.split_families();
        first.len().max(second.len())
    }

    /// The addresses to try in order for a connection to the replica at `replica_index`, modulo
    /// the replica count.
    pub(super) fn list_candidates(&self, replica_index: usize) -> Vec<Address> {
        let mut families = self.split_families();
        for family in families.iter_mut().filter(|family| !family.is_empty()) {
            let first_index = replica_index % family.len();
            family.rotate_left(first_index);
        }
        families.concat()
    }

    /// Where a connection to `current` belongs, if that is another address.
    pub(super) fn find_new_address(
        &self,
        replica_index: usize,
        current: &Address,
    ) -> Option<Address> {
        let candidates = self.list_candidates(replica_index);
        let same_family = candidates.iter().find(|it| is_ipv6(it) == is_ipv6(current));
        same_family.or(candidates.first()).filter(|address| *address != current).cloned()
    }

    /// The addresses in the family of the first one, and the others.
    fn split_families(&self) -> [Vec<Address>; 2] {
        let addresses = self.addresses.lock();
        let is_first_family = |address: &Address| is_ipv6(address) == is_ipv6(&addresses[0]);
        addresses.iter().cloned().partition::<Vec<_>, _>(is_first_family).into()
    }
}

fn is_ipv6(address: &Address) -> bool {
    matches!(address, Address::Tcp(address) if address.is_ipv6())
}
