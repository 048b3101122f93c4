//! Definitions that the store and its clients share, besides the messages of `store.proto`.

pub mod backup;
pub mod limits;
pub mod trailers;
