//! An HTTP/2 endpoint (RFC 9113, RFC 7541) for clients and servers, without I/O.
//!
//! A [`Connection`] takes received bytes and returns [`Event`]s. Its send methods append frames to
//! an [`Output`], which the owner writes to the socket. It has one owner and no lock, timer or
//! task, and it allocates nothing for a typical stream. Server push and priorities are not
//! supported.
//!
//! ```
//! use bytes::Buf;
//! use raincheck_http2::{Config, Connection, Event, FieldBuffer, OutgoingField as Field};
//!
//! let mut client = Connection::new_client(Config::default())?;
//! let mut server = Connection::new_server(Config::default())?;
//! let request = [(":method", "GET"), (":scheme", "http"), (":path", "/hello")];
//! client.open_stream(request.map(|(name, value)| Field::indexed(name, value)), true, 0)?;
//!
//! let mut fields = FieldBuffer::default();
//! let mut input = client.output().chunk();
//! while let Some(event) = server.receive(&mut input, &mut fields)? {
//!     if let Event::Request { stream_id, block, .. } = event {
//!         assert_eq!(fields.get(block).path().unwrap().value, b"/hello");
//!         server.send_headers(stream_id, [Field::indexed(":status", "204")], true)?;
//!     }
//! }
//! assert_eq!(server.stream_count(), 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # What the owner must do
//!
//! Memory is bounded for any peer, provided that the owner:
//!
//! - reads from the socket only while [`Connection::can_receive`];
//! - clears its [`FieldBuffer`] when [`FieldBuffer::byte_count`] exceeds its own limit;
//! - stops sending while [`Output`] holds more than it wants to buffer, which
//!   [`Connection::set_max_output_bytes`] does for bodies;
//! - closes a connection whose output or streams make no progress for too long.

#![forbid(unsafe_code)]

mod config;
mod connection;
mod error;
mod event;
mod field_buffer;
mod field_class;
mod flow;
mod frame;
mod hpack;
mod message;
mod output;
mod stream;
mod stream_id;

pub use crate::{
    config::{Config, ConfigError},
    connection::Connection,
    error::{ConnectionError, ErrorCode, OpenError, StreamClosed},
    event::{Event, ResetCause},
    field_buffer::{BlockId, Field, FieldBlock, FieldBuffer},
    frame::CLIENT_PREFACE,
    hpack::{EncodedBlock, OutgoingField},
    output::Output,
    stream_id::StreamId,
};
