//! The argument of `COPY --chmod`: an octal mode, or clauses as `chmod` takes them.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Failure;

const ALL: u32 = 0o7777;
const EXECUTE: u32 = 0o111;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModeChange(Vec<Clause>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Clause {
    clears: u32,
    sets: u32,
    /// What `X` clears and sets, in a directory or a file that someone may execute.
    if_executable: (u32, u32),
}

impl FromStr for ModeChange {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self, Failure> {
        let clauses = match u32::from_str_radix(text, 8) {
            Ok(sets @ 0..=ALL) if !text.starts_with('+') => Some(vec![Clause {
                clears: ALL,
                sets,
                if_executable: (0, 0),
            }]),
            _ => (text.split(',').map(clauses).collect::<Option<Vec<_>>>()).map(|it| it.concat()),
        };
        let usage = "--chmod takes an octal mode, such as 755, or one such as u=rwX,go=rX";
        clauses.map(Self).ok_or_else(|| Failure::invalid(usage))
    }
}

/// Reads one part such as `ug+r-w`.
fn clauses(text: &str) -> Option<Vec<Clause>> {
    const OPERATORS: [char; 3] = ['+', '-', '='];
    let bits = |letters: &str, table: &[(char, u32)]| {
        let value = |letter| Some(table.iter().find(|row| row.0 == letter)?.1);
        (letters.chars()).try_fold(0, |bits, letter| Some(bits | value(letter)?))
    };
    let (who, actions) = text.split_at(text.find(OPERATORS)?);
    let users = [('u', 0o4700), ('g', 0o2070), ('o', 0o1007), ('a', ALL)];
    let who = bits(if who.is_empty() { "a" } else { who }, &users)?;
    let rights = [
        ('r', 0o444),
        ('w', 0o222),
        ('x', EXECUTE),
        ('s', 0o6000),
        ('t', 0o1000),
        ('X', 0),
    ];
    let actions = actions
        .matches(OPERATORS)
        .zip(actions.split(OPERATORS).skip(1));
    actions
        .map(|(operator, letters)| {
            let rights = bits(letters, &rights)? & who;
            let execute = u32::from(letters.contains('X')) * (EXECUTE & who);
            let (clears, sets, if_executable) = match operator {
                "+" => (0, rights, (0, execute)),
                "-" => (rights, 0, (execute, 0)),
                _ => (who, rights, (0, execute)),
            };
            Some(Clause {
                clears,
                sets,
                if_executable,
            })
        })
        .collect()
}

impl ModeChange {
    pub fn apply(&self, mode: u32, is_directory: bool) -> u32 {
        self.0.iter().fold(mode, |mode, clause| {
            let (clears, sets) = match is_directory || mode & EXECUTE != 0 {
                true => clause.if_executable,
                false => (0, 0),
            };
            mode & !(clause.clears | clears) | clause.sets | sets
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modes_change_as_under_chmod() {
        for (text, before, is_directory, after) in [
            ("0640", 0o4777, false, 0o640),
            ("+x", 0o644, false, 0o755),
            ("u=rwX,go=rX", 0o600, false, 0o644),
            ("u=rwX,go=rX", 0o700, false, 0o755),
            ("u=rwX,go=rX", 0o600, true, 0o755),
            ("go-rw+x,u+s", 0o666, false, 0o4611),
        ] {
            let change: ModeChange = text.parse().unwrap();
            assert_eq!(change.apply(before, is_directory), after, "{text}");
        }
        for text in ["", "10000", "rwx", "u+q", "z+r", "u+r,", "+7"] {
            assert!(text.parse::<ModeChange>().is_err(), "{text}");
        }
    }
}
