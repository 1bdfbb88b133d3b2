//! The pre-pass: directives, comments, continuations and heredocs, to one line per instruction.

use std::iter::Enumerate;

use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq)]
pub struct Heredoc {
    /// The word that ends it.
    pub name: String,
    /// Where its `<<NAME` stands in the instruction's arguments.
    pub marker: std::ops::Range<usize>,
    /// Whole lines. After `<<-`, their leading tabs are gone.
    pub body: String,
    /// False if the name was quoted.
    pub expands: bool,
}

/// An instruction with its continuations joined.
pub struct Joined {
    /// Of its first line.
    pub number: usize,
    pub text: String,
    /// Where in the text each continued line ended.
    breaks: Vec<usize>,
}

impl Joined {
    /// Whether a line ended between double quotes.
    pub fn breaks_a_string(&self) -> bool {
        let (mut in_string, mut escaped) = (false, false);
        self.text.char_indices().any(|(at, c)| {
            let is_broken = in_string && self.breaks.binary_search(&at).is_ok();
            in_string ^= c == '"' && !escaped;
            escaped = c == '\\' && !escaped;
            is_broken
        })
    }
}

pub struct Lines<'a> {
    pub escape: char,
    lines: Enumerate<std::str::Lines<'a>>,
}

impl<'a> Lines<'a> {
    pub fn new(text: &'a str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let mut escape = '\\';
        let directives = text
            .lines()
            .map_while(|line| line.trim().strip_prefix('#')?.split_once('='));
        for (name, value) in directives {
            match (name.trim().to_ascii_lowercase().as_str(), value.trim()) {
                ("escape", "\\") => escape = '\\',
                ("escape", "`") => escape = '`',
                ("escape", _) => {
                    return Err(Error("the escape directive takes \\ or `".into()));
                }
                ("syntax" | "check", _) => {}
                _ => break,
            }
        }
        let lines = text.lines().enumerate();
        Ok(Self { escape, lines })
    }

    pub fn next_instruction(&mut self) -> Option<Joined> {
        let (mut number, mut breaks) = (None, Vec::new());
        let mut joined = String::new();
        for (index, line) in self.lines.by_ref() {
            // An SDK puts its own FROM line before a file's text, and so before the file's BOM.
            let line = line.trim_start_matches('\u{feff}');
            if matches!(line.trim_start().chars().next(), None | Some('#')) {
                continue;
            }
            number.get_or_insert(index + 1);
            let line = if joined.is_empty() {
                line.trim_start()
            } else {
                line
            };
            let start = line.trim_end().strip_suffix(self.escape);
            // An escape character that is itself escaped continues nothing.
            match start.filter(|start| !start.ends_with(self.escape)) {
                Some(start) => {
                    joined.push_str(start);
                    breaks.push(joined.len());
                }
                None => {
                    joined.push_str(line);
                    break;
                }
            }
        }
        let line = Joined {
            number: number?,
            text: joined.trim_end().to_owned(),
            breaks,
        };
        Some(line).filter(|line| !line.text.is_empty())
    }

    /// Takes the bodies of the heredocs that `arguments` opens from the lines that follow.
    pub fn heredocs(&mut self, arguments: &str) -> Result<Vec<Heredoc>> {
        let mut heredocs = markers(arguments);
        for heredoc in &mut heredocs {
            let strips_tabs = arguments[heredoc.marker.clone()].starts_with("<<-");
            loop {
                let Some((_, line)) = self.lines.next() else {
                    return Err(Error(format!(
                        "the heredoc {0:?} has no line {0:?} to end it; that line must hold \
                         nothing else, not even a space",
                        crate::shorten(&heredoc.name)
                    )));
                };
                let line = if strips_tabs {
                    line.trim_start_matches('\t')
                } else {
                    line
                };
                // A file with CRLF and no final line break ends in a bare CR.
                if line.trim_end_matches('\r') == heredoc.name {
                    break;
                }
                heredoc.body.extend([line, "\n"]);
            }
        }
        Ok(heredocs)
    }
}

/// Finds each `<<NAME` that is not quoted, not `<<<`, not a shift in `$((...))` and not in a comment.
fn markers(arguments: &str) -> Vec<Heredoc> {
    let bytes = arguments.as_bytes();
    let mut found = Vec::new();
    let (mut at, mut quote, mut in_arithmetic) = (0, None, false);
    while at < bytes.len() {
        match (quote, &bytes[at..]) {
            (Some(open), [close, ..]) if open == *close => quote = None,
            (Some(b'\''), _) => {}
            (_, [b'\\', ..]) => at += 1,
            (Some(_), _) => {}
            (_, [open @ (b'\'' | b'"'), ..]) => quote = Some(*open),
            (_, [b' ' | b'\t', b'#', ..]) => break,
            (_, [b'(', b'(', ..]) => in_arithmetic = true,
            (_, [b')', b')', ..]) => in_arithmetic = false,
            (_, [b'<', b'<', b'<', ..]) => at += 2,
            (_, [b'<', b'<', ..]) if !in_arithmetic => {
                if let Some(heredoc) = marker(arguments, at) {
                    at = heredoc.marker.end - 1;
                    found.push(heredoc);
                }
            }
            _ => {}
        }
        at += 1;
    }
    found
}

fn marker(arguments: &str, start: usize) -> Option<Heredoc> {
    let rest = &arguments[start + 2..];
    let rest = rest.strip_prefix('-').unwrap_or(rest).trim_start();
    let (name, after) = match rest.chars().next()? {
        quote @ ('\'' | '"') => rest[1..].split_once(quote)?,
        _ => {
            let end = rest.find(|c: char| c.is_whitespace() || "<>|&;()".contains(c));
            rest.split_at(end.unwrap_or(rest.len()))
        }
    };
    Some(Heredoc {
        name: name.trim_start_matches('\\').to_owned(),
        marker: start..arguments.len() - after.len(),
        body: String::new(),
        expands: !rest.starts_with(['\'', '"', '\\']),
    })
    .filter(|heredoc| !heredoc.name.is_empty())
}
