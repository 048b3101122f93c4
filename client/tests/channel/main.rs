//! Tests the channel over sockets, against real servers and mocks that inject faults.

mod balancing;
mod handler_server;
mod hedging;
mod mock_server;
mod peer_limits;
mod plaintext;
mod propagation;
mod protocol;
mod raw_server;
mod real_servers;
mod retries;
#[cfg(feature = "store")]
mod store;
mod streams;
mod telemetry;
