//! W3C baggage in a call's metadata.
//!
//! The OpenTelemetry SDK's propagator is not used, because it alters what it forwards: it truncates
//! a value at `=`, and does not encode `%`.

use http::{HeaderMap, HeaderName, HeaderValue};
use opentelemetry::{
    Context,
    baggage::{Baggage, BaggageExt},
};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

/// The header's name.
pub const HEADER: HeaderName = HeaderName::from_static("baggage");

/// `%`, and the ASCII characters that are not a `baggage-octet`.
const ENCODED_IN_VALUE: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b',').add(b';').add(b'\\').add(b'%');

/// Properties are kept as they arrived, so only what would end their entry is encoded.
const ENCODED_IN_PROPERTIES: &AsciiSet = &CONTROLS.add(b',');

/// Parses the baggage in `headers`. Invalid entries are dropped, as are those beyond 64 entries or
/// 8,192 bytes.
pub fn read(headers: &HeaderMap) -> Baggage {
    let mut baggage = Baggage::new();
    let lists = headers.get_all(HEADER).into_iter().filter_map(|list| list.to_str().ok());
    for entry in lists.flat_map(|list| list.split(',')) {
        let (pair, properties) = entry.split_once(';').unwrap_or((entry, ""));
        if let Some((key, value)) = pair.split_once('=') {
            let value = percent_decode_str(value.trim()).decode_utf8_lossy().into_owned();
            baggage.insert_with_metadata(key.trim().to_owned(), value, properties.trim());
        }
    }
    baggage
}

/// Writes the baggage of the current context into `headers`, unless they have their own.
pub fn inject_current(headers: &mut HeaderMap) {
    Context::map_current(|context| {
        if !context.baggage().is_empty() {
            headers.entry(HEADER).or_insert_with(|| encode(context.baggage()));
        }
    });
}

/// The size that W3C requires every hop to forward.
const MAX_HEADER_BYTES: usize = 8192;

fn encode(baggage: &Baggage) -> HeaderValue {
    let mut entries = Vec::from_iter(baggage.iter().map(|(key, (value, properties))| {
        let value = utf8_percent_encode(value.as_str(), ENCODED_IN_VALUE);
        let separator = if properties.as_str().is_empty() { "" } else { ";" };
        let properties = utf8_percent_encode(properties.as_str(), ENCODED_IN_PROPERTIES);
        format!("{key}={value}{separator}{properties}")
    }));
    // Equal baggage then has equal bytes, which HPACK can index.
    entries.sort_unstable();
    // Encoding can triple a value, and oversized metadata would fail the call.
    let mut remaining_bytes = MAX_HEADER_BYTES + 1;
    entries.retain(|entry| {
        remaining_bytes
            .checked_sub(entry.len() + 1)
            .inspect(|bytes| remaining_bytes = *bytes)
            .is_some()
    });
    entries.join(",").try_into().expect("keys are tokens, and control characters are encoded")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_lists(lists: &[&str]) -> Baggage {
        read(&lists.iter().map(|list| (HEADER, list.parse().unwrap())).collect())
    }

    #[test]
    fn valid_entries_survive_a_hop() {
        let baggage = read_lists(&["b = YQ==; p=1;q , invalid,=x,a b=1", "a=100%2525%2C%C3%A9,c="]);
        assert_eq!(baggage.get("a").unwrap().as_str(), "100%25,é");
        assert_eq!(encode(&baggage), "a=100%2525%2C%C3%A9,b=YQ==;p=1;q,c=");
    }

    #[test]
    fn application_text_cannot_add_an_entry() {
        let mut baggage = Baggage::new();
        baggage.insert_with_metadata("a", "1,b=2\r\n", "p,c=3\n4");
        assert_eq!(encode(&baggage), "a=1%2Cb=2%0D%0A;p%2Cc=3%0A4");
    }

    #[test]
    fn size_is_limited() {
        let entries = Vec::from_iter((0..100).map(|index| format!("key{index}=1")));
        assert_eq!(read_lists(&[&entries.join(",")]).len(), 64);
        assert_eq!(encode(&read_lists(&[&format!("a={},b=1", "x".repeat(8192))])), "b=1");
        assert_eq!(encode(&read_lists(&[&format!("a={},b=1", "%".repeat(6000))])), "b=1");
    }
}
