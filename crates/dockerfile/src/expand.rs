//! Quotes, escapes and variables, in the instructions that no shell sees.

use std::iter::Peekable;
use std::str::Chars;
use std::sync::atomic::{AtomicUsize, Ordering};

use regex::{NoExpand, RegexBuilder};

use crate::{Error, MAX_BYTES, Result, shorten};

const MAX_DEPTH: usize = 32;
const BUDGET_BYTES: usize = 64 << 20;
/// What even the shortest variable costs, for its search and its pattern.
const LEAST_COST: usize = 1 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quoting {
    /// As in a shell word.
    Word,
    /// The same, except that a variable that is set also expands between single quotes. The SDK
    /// quotes `env({"PATH": "/x:$PATH"})` that way, and Modal expands it.
    EnvValue,
    /// The body of a heredoc, where quotes are plain text.
    Heredoc,
}

/// Bounds what one Dockerfile's variables stand for in all. A few bytes can name megabytes, and
/// can do so a million times.
#[derive(Default)]
pub struct Budget {
    spent: AtomicUsize,
}

impl Budget {
    fn spend(&self, bytes: usize) -> Result<()> {
        match self.spent.fetch_add(bytes, Ordering::Relaxed) + bytes > BUDGET_BYTES {
            true => Err(Error(
                "the uses of variables add up to more than the limit of 64 MiB, with each \
                 counted as at least 1 KiB"
                    .into(),
            )),
            false => Ok(()),
        }
    }
}

pub struct Expander<'a> {
    pub escape: char,
    pub budget: &'a Budget,
    pub variable: &'a dyn Fn(&str) -> Option<String>,
}

type Input<'a> = Peekable<Chars<'a>>;

impl Expander<'_> {
    pub fn expand(&self, text: &str, quoting: Quoting) -> Result<String> {
        let expanded = self.until(&mut text.chars().peekable(), quoting, &[], 0);
        let (expanded, _) =
            expanded.map_err(|e| e.during(format_args!("in {:?}", shorten(text))))?;
        Ok(expanded)
    }

    /// Expands up to an unquoted one of `stops`, and returns it too. With none, to the end.
    fn until(
        &self,
        input: &mut Input,
        quoting: Quoting,
        stops: &[char],
        depth: usize,
    ) -> Result<(String, char)> {
        if depth > MAX_DEPTH {
            return Err(Error(format!("variables nest more than {MAX_DEPTH} deep")));
        }
        let mut out = String::new();
        let mut quote = None;
        while let Some(c) = input.next() {
            match (quote, c) {
                (Some(open), _) if open == c => quote = None,
                (Some('\''), '$') if quoting == Quoting::EnvValue => out += &self.if_set(input)?,
                (Some('\''), _) => out.push(c),
                (None, _) if stops.contains(&c) => return Ok((out, c)),
                (None, '\'' | '"') if quoting != Quoting::Heredoc => quote = Some(c),
                (_, '$') => out += &self.dollar(input, quoting, depth)?,
                _ if c == self.escape => {
                    let special = |next: &char| match quote {
                        None if quoting != Quoting::Heredoc => true,
                        _ => [Some('$'), Some(self.escape), quote].contains(&Some(*next)),
                    };
                    out.push(input.next_if(special).unwrap_or(c));
                }
                _ => out.push(c),
            }
            if out.len() > MAX_BYTES {
                return Err(too_long());
            }
        }
        match (quote, stops.last()) {
            (Some(quote), _) => Err(Error(format!("a closing {quote} is missing"))),
            (None, Some(stop)) => Err(Error(format!("a closing {stop} is missing"))),
            (None, None) => Ok((out, '\0')),
        }
    }

    fn value_of(&self, name: &str) -> Result<Option<String>> {
        if name.is_empty() {
            return Ok(None);
        }
        let value = (self.variable)(name);
        let bytes = value.as_ref().map_or(0, String::len);
        self.budget.spend(bytes.max(LEAST_COST))?;
        Ok(value)
    }

    /// After a `$`: the value of a plain `NAME` or `{NAME}` that is set, or else that `$`.
    fn if_set(&self, input: &mut Input) -> Result<String> {
        let mut ahead = input.clone();
        let braced = ahead.next_if_eq(&'{').is_some();
        let value = self.value_of(&name(&mut ahead))?;
        let Some(value) = value.filter(|_| !braced || ahead.next() == Some('}')) else {
            return Ok("$".into());
        };
        *input = ahead;
        Ok(value)
    }

    /// What follows a `$`.
    fn dollar(&self, input: &mut Input, quoting: Quoting, depth: usize) -> Result<String> {
        let braced = input.next_if_eq(&'{').is_some();
        let name = name(input);
        let value = self.value_of(&name)?;
        match (braced, name.is_empty()) {
            (false, true) => return Ok("$".into()),
            (false, false) => return Ok(value.unwrap_or_default()),
            (true, true) => return Err(Error("${ needs a variable's name".into())),
            (true, false) => {}
        }
        let colon = input.next_if_eq(&':').is_some();
        let value = value.filter(|value| !(colon && value.is_empty()));
        let operator = input.next().unwrap_or('\0');
        let doubled = matches!(operator, '#' | '%' | '/') && input.next_if_eq(&operator).is_some();
        let mut word = |stops: &[char]| self.until(input, quoting, stops, depth + 1);
        match (colon, operator) {
            (false, '}') => Ok(value.unwrap_or_default()),
            (_, '-') => Ok(value.unwrap_or(word(&['}'])?.0)),
            (_, '+') => Ok(value.and(Some(word(&['}'])?.0)).unwrap_or_default()),
            (_, '?') => {
                let (message, _) = word(&['}'])?;
                value.ok_or_else(|| Error(format!("{name} is not set: {message}")))
            }
            (false, '#' | '%' | '/') => {
                let (pattern, stop) = word(if operator == '/' { &['/', '}'] } else { &['}'] })?;
                let replacement = if stop == '/' {
                    word(&['}'])?.0
                } else {
                    String::new()
                };
                let value = value.unwrap_or_default();
                let edited = edit(&value, operator, doubled, &pattern, &replacement)?;
                self.budget.spend(edited.len())?;
                Ok(edited)
            }
            _ => Err(Error(format!("what follows ${{{name} is not supported"))),
        }
    }
}

fn too_long() -> Error {
    Error("it expands to more than the limit of 4 MiB".into())
}

fn name(input: &mut Input) -> String {
    std::iter::from_fn(|| input.next_if(|c| c.is_ascii_alphanumeric() || *c == '_')).collect()
}

/// The shell's `#`, `%` and `/` operators, whose patterns know `*` and `?`.
fn edit(
    value: &str,
    operator: char,
    doubled: bool,
    pattern: &str,
    replacement: &str,
) -> Result<String> {
    let any = if operator == '#' && !doubled {
        ".*?"
    } else {
        ".*"
    };
    let translate = |c: char| match c {
        '*' => any.to_owned(),
        '?' => ".".to_owned(),
        _ => regex::escape(c.encode_utf8(&mut [0; 4])),
    };
    let pattern: String = pattern.chars().map(translate).collect();
    let pattern = match (operator, doubled) {
        ('#', _) => format!("^{pattern}"),
        ('%', false) => format!("^(.*){pattern}$"),
        ('%', true) => format!("^(.*?){pattern}$"),
        _ if pattern.is_empty() => return Ok(value.to_owned()),
        _ => pattern,
    };
    let regex = RegexBuilder::new(&pattern)
        .dot_matches_new_line(true)
        .size_limit(1 << 16)
        .build();
    let regex = regex.map_err(|_| Error("the pattern is too long".into()))?;
    let limit = if operator == '/' && doubled {
        usize::MAX
    } else {
        1
    };
    let matches = regex.find_iter(value).take(limit).count();
    if matches.saturating_mul(replacement.len()) > MAX_BYTES {
        return Err(too_long());
    }
    Ok(match operator {
        '%' => regex.replace(value, "$1"),
        _ => regex.replacen(value, limit, NoExpand(replacement)),
    }
    .into_owned())
}

/// Splits at blanks that are not quoted or escaped. The words keep their quotes.
pub fn split_words(mut text: &str, escape: char) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        text = text.trim_start();
        let (mut quote, mut escaped) = (None, false);
        let end = text.find(|c: char| {
            match (quote, c) {
                _ if escaped => escaped = false,
                (Some(open), _) if open == c => quote = None,
                (Some('\''), _) => {}
                _ if c == escape => escaped = true,
                (None, '\'' | '"') => quote = Some(c),
                _ => return quote.is_none() && c.is_whitespace(),
            }
            false
        });
        let word;
        (word, text) = text.split_at(end.unwrap_or(text.len()));
        Some(word).filter(|word| !word.is_empty())
    })
}
