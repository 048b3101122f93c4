//! The client side of a connection: from a target to an established HTTP/2 connection.
//!
//! ```no_run
//! # use raincheck_wire::connect::{Connector, Options};
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let connector = Connector::new("https://localhost:50051".parse()?, Options::default())?;
//! let connection = connector.connect().await?;
//! println!("the server allows {} streams", connection.session.max_streams());
//! # Ok(()) }
//! ```

mod backoff;
mod connection;
mod connector;
mod plaintext;
mod request_head;
mod session;
mod socket;
mod stream_error;
mod target;
mod tls;
mod transport;

pub use backoff::Backoff;
pub use connection::Connection;
pub use connector::{ConnectError, Connector, Options};
pub use plaintext::PlaintextError;
pub use request_head::RequestHead;
pub use session::{Session, SessionEvent, StreamEvent};
pub use stream_error::{OpenStreamError, StreamError};
pub use target::{Address, InvalidTarget, Target};
pub use tls::{ReloadingTlsConfig, TlsOptions};
pub use transport::Transport;
