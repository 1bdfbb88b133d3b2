//! Judges a run with a fault against the runs without one.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::ValueEnum;
use sandlot_core::report::words;
use serde::Serialize;

use super::runner::Run;
use super::worker::STDOUT;

/// Outputs are compared in pieces of at most this length.
const LONGEST_LINE: u64 = 64 << 10;

/// The worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Outcome {
    Hung,
    Leaked,
    Changed,
    Failed,
    Survived,
    NotFired,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(
            self.to_possible_value()
                .unwrap_or_else(|| "".into())
                .get_name(),
        )
    }
}

/// What the runs without a fault have in common.
pub struct Clean {
    /// `None` if they printed different things.
    stdout: Option<PathBuf>,
    leaks: usize,
}

impl Clean {
    pub fn of(first: &Run, second: &Run) -> io::Result<Self> {
        let stdout = first.folder.join(STDOUT);
        let is_same = first_difference(&stdout, &second.folder.join(STDOUT))?.is_none();
        Ok(Self {
            stdout: is_same.then_some(stdout),
            leaks: first.result.trace.leaks().max(second.result.trace.leaks()),
        })
    }

    pub fn judges_output(&self) -> bool {
        self.stdout.is_some()
    }

    /// The first outcome that applies, and what happened in words.
    pub fn judge(&self, run: &Run, timeout: Duration) -> io::Result<(Outcome, String)> {
        let leaks = run.result.trace.leaks().saturating_sub(self.leaks);
        Ok(match (run.result.has_fired, run.result.exit_code) {
            (false, _) => (Outcome::NotFired, "never reached the fault".into()),
            (_, None) => (
                Outcome::Hung,
                format!("did not end in {}", words::span(timeout.as_secs_f64())),
            ),
            (_, Some(code)) if leaks > 0 => {
                let sandboxes = if leaks == 1 {
                    "a sandbox".into()
                } else {
                    format!("{leaks} sandboxes")
                };
                (
                    Outcome::Leaked,
                    format!("exited with {code}, and left {sandboxes} running"),
                )
            }
            (_, Some(0)) => {
                let difference = self
                    .stdout
                    .as_ref()
                    .map(|it| first_difference(it, &run.folder.join(STDOUT)));
                match difference.transpose()?.flatten() {
                    Some([clean, got]) => (
                        Outcome::Changed,
                        format!("exited with 0, and printed {got} in place of {clean}"),
                    ),
                    None => (Outcome::Survived, "gave the clean run's result".into()),
                }
            }
            (_, Some(code)) => (
                Outcome::Failed,
                format!("exited with {code}, and cleaned up"),
            ),
        })
    }
}

/// The first lines of two files that differ, as words.
fn first_difference(a: &Path, b: &Path) -> io::Result<Option<[String; 2]>> {
    let mut readers = [
        BufReader::new(File::open(a)?),
        BufReader::new(File::open(b)?),
    ];
    loop {
        let mut lines = [Vec::new(), Vec::new()];
        for (reader, line) in readers.iter_mut().zip(&mut lines) {
            reader.take(LONGEST_LINE).read_until(b'\n', line)?;
        }
        if lines[0] != lines[1] {
            return Ok(Some(lines.map(|line| {
                match String::from_utf8_lossy(&line) {
                    text if text.is_empty() => "nothing".into(),
                    text => format!("`{}`", words::brief(text.trim_end(), 60)),
                }
            })));
        } else if lines[0].is_empty() {
            return Ok(None);
        }
    }
}
