//! Keeps secrets' values out of what is recorded.

use std::collections::BTreeSet;
use std::ops::Range;

use memchr::memmem;

const BLOT: &str = "***";

/// Shorter values of named secrets, such as `1`, would blot out unrelated text.
const SHORTEST_SECRET: usize = 4;
/// An inline value may be a secret or a plain variable: the wire does not say.
const SHORTEST_VARIABLE: usize = 8;

/// A long value's end is hidden by itself, since the kept tail of a stream may lack its start.
pub const HIDDEN_END: usize = 4 << 10;

#[derive(Default, Clone)]
pub struct Mask {
    everywhere: BTreeSet<String>,
    in_output: BTreeSet<String>,
}

impl Mask {
    pub fn hide_everywhere(&mut self, value: &str) {
        self.everywhere.extend(pieces(value, SHORTEST_SECRET));
    }

    pub fn hide_in_output(&mut self, value: &str) {
        self.in_output.extend(pieces(value, SHORTEST_VARIABLE));
    }

    pub fn is_empty(&self) -> bool {
        self.everywhere.is_empty() && self.in_output.is_empty()
    }

    pub fn extend(&mut self, other: Self) {
        self.everywhere.extend(other.everywhere);
        self.in_output.extend(other.in_output);
    }

    /// The values that are known to be secrets.
    pub fn named(&self) -> Self {
        Self {
            everywhere: self.everywhere.clone(),
            ..Self::default()
        }
    }

    pub fn argument(&self, text: &str) -> String {
        hide(text, 0, self.everywhere.iter())
    }

    /// The last `length` bytes or so. A value that the cut goes through is still hidden.
    pub fn end_of_output(&self, text: &str, length: usize) -> String {
        let start = text.len() - end_of(text, length).len();
        hide(text, start, self.all())
    }

    fn all(&self) -> impl Iterator<Item = &String> {
        self.everywhere.iter().chain(&self.in_output)
    }

    /// The length of the longest value.
    pub fn longest(&self) -> usize {
        self.all().map(String::len).max().unwrap_or(0)
    }

    /// How many of the last bytes could be the start of a value.
    pub fn unfinished_secret(&self, bytes: &[u8]) -> usize {
        let overlap = |value: &String| {
            let mut lengths = (1..value.len().min(bytes.len() + 1)).rev();
            lengths.find(|length| bytes.ends_with(&value.as_bytes()[..*length]))
        };
        self.all().filter_map(overlap).max().unwrap_or(0)
    }

    /// A part of a stream, masked with the help of the bytes around it. A value leaves its blot in
    /// the part where it starts, so the parts add up to the masked whole.
    pub fn part_of_output(&self, around: &[u8], part: Range<usize>) -> Vec<u8> {
        let (mut shown, mut done) = (Vec::with_capacity(part.len()), part.start);
        for span in occurrences(around, self.all()) {
            if span.end > done && span.start < part.end {
                if span.start >= part.start {
                    shown.extend_from_slice(&around[done..span.start.max(done)]);
                    shown.extend_from_slice(BLOT.as_bytes());
                }
                done = span.end;
            }
        }
        shown.extend_from_slice(&around[done.min(part.end)..part.end]);
        shown
    }
}

/// Line by line, since a terminal changes the line ends of what a program prints.
fn pieces(value: &str, shortest: usize) -> impl Iterator<Item = String> {
    value
        .lines()
        .chain([value])
        .filter(move |piece| piece.len() >= shortest)
        .flat_map(|piece| [piece, end_of(piece, HIDDEN_END)])
        .map(str::to_owned)
}

fn end_of(text: &str, length: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(length))..]
}

/// Where the values occur, in order of their starts.
fn occurrences<'a>(bytes: &[u8], values: impl Iterator<Item = &'a String>) -> Vec<Range<usize>> {
    let find = |value: &'a String| memmem::find_iter(bytes, value).map(|at| at..at + value.len());
    let mut found: Vec<_> = values.flat_map(find).collect();
    found.sort_unstable_by_key(|span| (span.start, span.end));
    found
}

fn hide<'a>(text: &str, start: usize, values: impl Iterator<Item = &'a String>) -> String {
    let (mut shown, mut done) = (String::new(), start);
    for span in occurrences(text.as_bytes(), values) {
        if span.end > done {
            shown.push_str(&text[done..span.start.max(done)]);
            shown.push_str(BLOT);
            done = span.end;
        }
    }
    shown + &text[done..]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn inline_values_are_hidden_in_output_alone() {
        let mut mask = Mask::default();
        mask.hide_in_output("/workspace");
        mask.hide_everywhere("line one\nline two");
        assert_eq!(mask.argument("ls /workspace line two"), "ls /workspace ***");
        assert_eq!(
            mask.end_of_output("/workspace line one\r\nline two", 99),
            "*** ***\r\n***"
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_part_of_a_secret_survives_a_cut(
            secret in "[A-Z]{4,12}", before in "[a-zé]{0,9}", after in "[a-zé]{0,9}", length in 0..40usize,
        ) {
            let mut mask = Mask::default();
            mask.hide_everywhere(&secret);
            let shown = mask.end_of_output(&format!("{before}{secret}{after}"), length);
            prop_assert!(!shown.contains(|c: char| c.is_ascii_uppercase()));
            prop_assert!(length < after.len() || shown.ends_with(&after));
        }
    }
}
