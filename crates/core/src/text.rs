//! Text from a byte stream that arrives in pieces, and from clients.

const QUOTED_CHARACTERS: usize = 200;

/// A client's text for an error, cut so that the advice after it is not. `{:.200?}` cuts nothing.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(QUOTED_CHARACTERS) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// Splits off a character that the end of `bytes` cuts through, to go before the next piece.
pub fn whole_characters(bytes: &[u8]) -> (&[u8], &[u8]) {
    let is_unfinished = |&start: &usize| {
        let error = str::from_utf8(&bytes[start..]).err();
        error.is_some_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    let mut last_three = bytes.len().saturating_sub(3)..bytes.len();
    bytes.split_at(last_three.find(is_unfinished).unwrap_or(bytes.len()))
}

#[derive(Default)]
pub struct TextPieces(Vec<u8>);

impl TextPieces {
    /// The text so far, and how many bytes it stood for. An empty piece is the end.
    pub fn push(&mut self, piece: &[u8]) -> (String, usize) {
        self.0.extend_from_slice(piece);
        let (whole, rest) = if piece.is_empty() {
            (&self.0[..], piece)
        } else {
            whole_characters(&self.0)
        };
        let text = (String::from_utf8_lossy(whole).into_owned(), whole.len());
        self.0 = rest.to_vec();
        text
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn pieces_read_like_the_whole(text in ".{0,20}", junk: Vec<u8>, size in 1..6usize) {
            let bytes = [text.as_bytes(), &junk, text.as_bytes()].concat();
            let mut pieces = TextPieces::default();
            let read: String = bytes.chunks(size).chain([&[][..]]).map(|piece| pieces.push(piece).0).collect();
            prop_assert_eq!(read, String::from_utf8_lossy(&bytes));
        }
    }
}
