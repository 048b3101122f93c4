//! Bearer tokens. No error message includes the token.

use std::{env, fs, io, path::Path};

use http::HeaderValue;

/// The environment variable from which Raincheck's binaries read a token.
pub const ENVIRONMENT_VARIABLE: &str = "RAINCHECK_TOKEN";

/// A token that is not valid in an `authorization` header.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidToken {
    /// The text is empty or only white space.
    #[error("the token is empty")]
    Empty,
    /// The token contains white space, a control character or a non-ASCII character.
    #[error("a token must be one word of printable ASCII")]
    InvalidCharacter,
}

/// Returns `text` without the byte-order mark and surrounding white space that a file may have.
pub fn parse(text: &str) -> Result<&str, InvalidToken> {
    match text.trim_start_matches('\u{feff}').trim() {
        "" => Err(InvalidToken::Empty),
        token if token.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(token),
        _ => Err(InvalidToken::InvalidCharacter),
    }
}

/// Encodes the token that [`parse`] finds in `text` as an `authorization` value.
pub fn encode_bearer_header(text: &str) -> Result<HeaderValue, InvalidToken> {
    HeaderValue::try_from(format!("Bearer {}", parse(text)?))
        .map_err(|_| InvalidToken::InvalidCharacter)
}

/// Reads the token from `file`, or else from [`ENVIRONMENT_VARIABLE`]. There is no flag for the
/// token itself, because `ps` would show it.
pub fn read(file: Option<&Path>) -> io::Result<Option<String>> {
    let Some(path) = file else {
        return Ok(env::var(ENVIRONMENT_VARIABLE).ok().filter(|token| !token.is_empty()));
    };
    let add_path = |error: io::Error| {
        io::Error::new(
            error.kind(),
            format!("cannot read a token from {}: {error}", path.display()),
        )
    };
    fs::read_to_string(path).map(Some).map_err(add_path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn token_is_trimmed_and_validated() {
        assert_eq!(encode_bearer_header("\u{feff}s3cret=\r\n").unwrap(), "Bearer s3cret=");
        assert_eq!(encode_bearer_header("\n"), Err(InvalidToken::Empty));
        for invalid_token in ["two words", "one\nx-injected: two", "naïve"] {
            assert_eq!(
                encode_bearer_header(invalid_token),
                Err(InvalidToken::InvalidCharacter),
                "{invalid_token:?}"
            );
        }
    }
}
