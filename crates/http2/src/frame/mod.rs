//! Frames (RFC 9113, sections 4 and 6): their syntax, without any connection state.

mod header;
mod parse;
mod reader;
mod settings;
mod write;

pub use self::reader::CLIENT_PREFACE;
pub(crate) use self::{
    header::HEADER_BYTES,
    parse::{Frame, HeadersFrame},
    reader::{DataChunk, FrameReader, Received},
    settings::Setting,
    write::{
        write_data, write_goaway, write_headers, write_ping, write_rst_stream, write_settings,
        write_settings_ack, write_window_update,
    },
};
