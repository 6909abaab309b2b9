//! Escapes a user's bytes, so that a terminal shows them instead of acting on them.

use std::fmt::Write;

/// Control characters, and those that reorder the text around them.
pub fn is_unsafe(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The bytes as text, with escapes for invalid UTF-8 and for unsafe characters other than `kept`.
pub fn escape(bytes: &[u8], kept: &[char]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if is_unsafe(character) && !kept.contains(&character) {
                text.extend(character.escape_default());
            } else {
                text.push(character);
            }
        }
        let _ = write!(text, "{}", chunk.invalid().escape_ascii());
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_what_a_terminal_would_obey_is_escaped() {
        let bytes = ["é\x1b[2J\u{9b}\r\n".as_bytes(), b"\xff"].concat();
        assert_eq!(super::escape(&bytes, &['\n']), "é\\u{1b}[2J\\u{9b}\\r\n\\xff");
    }
}
