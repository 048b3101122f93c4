//! Classifies a field by the rules of RFC 9113, section 8.2. A dynamic table entry keeps its class,
//! so an indexed field is not examined again.

/// A pseudo-header field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pseudo {
    Method,
    Scheme,
    Authority,
    Path,
    Status,
}

impl Pseudo {
    pub(crate) const COUNT: usize = 5;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FieldClass {
    Regular,
    Pseudo(Pseudo),
    ContentLength,
    Host,
    /// A regular field whose value starts or ends with white space. Only requests are rejected for
    /// it, since some gRPC servers send a `grpc-message` that ends with a space.
    Untrimmed,
    InvalidName,
    InvalidValue,
    ConnectionSpecific,
}

/// Whether each byte is a token character (RFC 9110, section 5.6.2) other than an uppercase letter.
const IS_NAME_BYTE: [bool; 256] = {
    let allowed = b"!#$%&'*+-.^_`|~0123456789abcdefghijklmnopqrstuvwxyz";
    let mut table = [false; 256];
    let mut index = 0;
    while index < allowed.len() {
        table[allowed[index] as usize] = true;
        index += 1;
    }
    table
};

impl FieldClass {
    pub(crate) fn classify(name: &[u8], value: &[u8]) -> Self {
        let class = match name {
            b":method" => Self::Pseudo(Pseudo::Method),
            b":scheme" => Self::Pseudo(Pseudo::Scheme),
            b":authority" => Self::Pseudo(Pseudo::Authority),
            b":path" => Self::Pseudo(Pseudo::Path),
            b":status" => Self::Pseudo(Pseudo::Status),
            b"content-length" => Self::ContentLength,
            b"host" => Self::Host,
            b"te" if !value.eq_ignore_ascii_case(b"trailers") => return Self::ConnectionSpecific,
            b"connection" | b"keep-alive" | b"proxy-connection" | b"transfer-encoding"
            | b"upgrade" => return Self::ConnectionSpecific,
            [_, ..] if name.iter().all(|&byte| IS_NAME_BYTE[usize::from(byte)]) => Self::Regular,
            _ => return Self::InvalidName,
        };
        class.apply_value(value)
    }

    /// Classifies a field that has the same name as one of this class.
    #[inline]
    pub(crate) fn classify_other_value(self, name: &[u8], value: &[u8]) -> Self {
        match self {
            Self::Regular if name != b"te" => self.apply_value(value),
            Self::Pseudo(_) => self.apply_value(value),
            _ => Self::classify(name, value),
        }
    }

    /// `self` is the class of the name.
    #[inline]
    fn apply_value(self, value: &[u8]) -> Self {
        match self {
            _ if has_control_character(value) => Self::InvalidValue,
            _ if value.trim_ascii().len() == value.len() => self,
            Self::Regular => Self::Untrimmed,
            _ => Self::InvalidValue,
        }
    }
}

/// Tests eight bytes at a time, and single bytes only if one of them may be a control character.
#[inline]
fn has_control_character(value: &[u8]) -> bool {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    // Subtracting sets the high bit of a byte that is below a space. Adding sets that of DEL.
    let flag_bytes = |chunk: &[u8; 8]| {
        let word = u64::from_ne_bytes(*chunk);
        (word.wrapping_sub(0x20 * ONES) | word.wrapping_add(ONES) | word) & (0x80 * ONES)
    };
    let is_printable_ascii = value.last_chunk().is_some_and(|last| {
        value.as_chunks().0.iter().fold(flag_bytes(last), |flags, chunk| flags | flag_bytes(chunk))
            == 0
    });
    !is_printable_ascii && value.iter().any(|&byte| (byte < b' ' && byte != b'\t') || byte == 0x7f)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_character_is_found_at_any_offset() {
        for (length, offset) in
            (1..20).flat_map(|length| (0..length).map(move |offset| (length, offset)))
        {
            for (filler, byte) in [b' ', b'~', 0xff]
                .into_iter()
                .flat_map(|filler| (0..=255).map(move |byte| (filler, byte)))
            {
                let mut value = vec![filler; length];
                value[offset] = byte;
                assert_eq!(
                    has_control_character(&value),
                    byte.is_ascii_control() && byte != b'\t',
                    "{value:?}"
                );
            }
        }
    }
}
