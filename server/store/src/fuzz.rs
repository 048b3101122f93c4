//! Entry points for fuzzing. Each ignores errors for invalid input, and panics only on a bug.

use prost::Message;

use crate::{
    engine::{embedded::layout, postgres::connection_url},
    engine_api::EventRef,
    idempotency::{IdempotencyRecord, IdempotencyToken},
    write_method::WriteMethod,
};

/// Parses `input` as a database URL, without reading the files that it names.
pub fn database_url(input: &[u8]) {
    let url = format!("postgres://{}", String::from_utf8_lossy(input));
    if let Ok(parameters) = connection_url::parse_url(&url) {
        assert!(parameters.values().all(|value| !value.is_empty()));
    }
}

/// Decodes `input` as each stored format: entry, bulk deletes, event, expiry index key and
/// idempotency record.
pub fn stored(input: &[u8]) {
    if let Ok(entry) = layout::decode(input.into()) {
        assert_eq!(layout::decode(layout::encode(&entry)).ok(), Some(entry));
    }
    let _ = layout::decode_deleted_prefixes(input);
    if let Some(event) = EventRef::decode(&mut &*input) {
        let mut encoded = Vec::new();
        event.encode(&mut encoded);
        assert!(input.starts_with(&encoded));
    }
    let indexed = [layout::PAST_UTF8, input].concat();
    if let Ok((time, key)) = layout::decode_expiry_key(&indexed) {
        assert_eq!(layout::encode_expiry_key(time, key), indexed);
    }
    // `replay` uses the rest of a record only if its digest matches.
    let token = IdempotencyToken::new("", b"key", WriteMethod::Commit, &[]);
    let digest = IdempotencyRecord::new(&token, Ok(Default::default()), 1).encode_to_vec();
    if let Some(Err(failure)) = IdempotencyRecord::replay(&[input, &digest].concat(), &token, 0) {
        assert_ne!(failure.into_status(WriteMethod::Commit).code(), tonic::Code::Ok);
    }
}
