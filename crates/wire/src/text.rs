//! Makes untrusted text safe to print on a terminal.

/// Escapes every character that a terminal would interpret, or that reorders the surrounding text.
pub fn escape_control_characters(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || is_bidi_control(character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Unicode's `Bidi_Control` characters, and its line and paragraph separators.
fn is_bidi_control(character: char) -> bool {
    matches!(
        character,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terminal_and_bidi_controls_are_escaped() {
        let escaped = escape_control_characters("é\x1b[2J\r\n\u{9b}\u{202e}\u{200f}");
        assert_eq!(escaped, r"é\u{1b}[2J\r\n\u{9b}\u{202e}\u{200f}");
    }
}
