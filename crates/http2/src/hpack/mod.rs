//! Field compression (RFC 7541).

mod decoder;
mod dynamic_table;
mod encoder;
mod primitives;
mod static_table;
#[cfg(test)]
mod tests;

pub use self::encoder::{EncodedBlock, OutgoingField};
pub(crate) use self::{
    decoder::{DecodeLimits, Decoder},
    encoder::Encoder,
};
