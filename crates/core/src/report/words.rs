//! Figures and users' text, as the terminal and the dashboard show them.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use crate::model::Outcome;
use crate::record::{Attempt, ProcessRecord, Record, Waiting};

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string().replace(".0 ", " ")
}

/// Stands in the place of output that is not kept.
pub fn dropped(bytes: u64) -> String {
    format!("[sandlot: {bytes} bytes dropped here]")
}

/// A sandbox's peak memory. Without a cgroup there is none to show.
pub fn peak_memory(record: &Record) -> String {
    match record.history.usage.peak_memory_bytes {
        0 if record.status.started_at.is_some() && !record.definition.is_measured => {
            "not measured".into()
        }
        bytes => size(bytes),
    }
}

/// To two units at most.
pub fn span(seconds: f64) -> String {
    let pair = |large: u64, unit: &str, small: u64, lesser: &str| match small {
        0 => format!("{large}{unit}"),
        _ => format!("{large}{unit} {small}{lesser}"),
    };
    match seconds.round() as u64 {
        _ if seconds < 0.9995 => format!("{}ms", (seconds * 1e3).round() as u64),
        ..60 => format!("{}s", (seconds * 10.0).round() / 10.0),
        whole @ ..3600 => pair(whole / 60, "m", whole % 60, "s"),
        whole @ ..172_800 => pair(whole / 3600, "h", whole / 60 % 60, "m"),
        whole => pair(whole / 86_400, "d", whole / 3600 % 24, "h"),
    }
}

pub fn date(unix_time: f64) -> String {
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs((unix_time as u32).into());
    let text = humantime::format_rfc3339_seconds(time).to_string();
    text.replace('T', " ").replace('Z', " UTC")
}

pub fn cores(cores: f64) -> String {
    let rounded = (cores * 1e3).round() / 1e3;
    format!("{rounded} core{}", if rounded == 1.0 { "" } else { "s" })
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// On one line, with nothing that a terminal would obey or that reorders what follows it.
pub fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        let steers = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || steers {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// `visible`, in at most `most` characters.
pub fn brief(text: &str, most: usize) -> String {
    let shown = visible(text);
    if shown.chars().nth(most).is_none() {
        return shown;
    }
    shown.chars().take(most - 1).chain(['…']).collect()
}

/// A program's output, with its lines and tabs, and nothing else that a terminal would obey but
/// for its colours, if those are wanted.
pub fn for_terminal(output: &str, keep_colours: bool) -> String {
    let (mut shown, mut rest) = (String::with_capacity(output.len()), output);
    while let Some(character) = rest.chars().next() {
        let colour = rest.strip_prefix("\x1b[").and_then(|code| {
            code.trim_start_matches(|it| matches!(it, '0'..='9' | ';' | ':'))
                .strip_prefix('m')
        });
        let (taken, after) =
            rest.split_at(colour.map_or(character.len_utf8(), |it| rest.len() - it.len()));
        match character {
            _ if colour.is_some() => shown.push_str(if keep_colours { taken } else { "" }),
            '\r' if after.starts_with('\n') => {}
            // A progress bar's states each get a line, so that none can hide another.
            '\r' => shown.push('\n'),
            '\n' | '\t' | ' '..='~' => shown.push(character),
            _ => shown.push_str(&visible(taken)),
        }
        rest = after;
    }
    shown
}

/// The recorded end of a stream, line by line.
pub fn lines(output: &str) -> Vec<String> {
    let line = |line: &str| visible(&line.replace('\t', "    "));
    for_terminal(output, false)
        .trim_end()
        .lines()
        .map(line)
        .collect()
}

pub fn command(process: &ProcessRecord) -> String {
    // shlex alone would quote every `--option=value`.
    let is_plain = |it: char| it.is_alphanumeric() || "%+,-./:=@_".contains(it);
    let words = process
        .argv
        .iter()
        .map(|word| match shlex::try_quote(word) {
            Ok(quoted) if word.is_empty() || !word.chars().all(is_plain) => quoted,
            _ => word.into(),
        });
    let line = words.collect::<Vec<_>>().join(" ");
    match &process.container {
        Some(sidecar) => format!("[{sidecar}] {line}"),
        None => line,
    }
}

/// The start of its command, for the middle of a sentence.
pub fn quoted(process: &ProcessRecord) -> String {
    format!("`{}`", brief(&command(process), 50))
}

pub fn outcome(process: &ProcessRecord) -> String {
    match process.outcome {
        None => "running".into(),
        Some(Outcome::Code(code)) => format!("exit {code}"),
        Some(Outcome::Signal(signal)) => format!("exit {} (signal {signal})", 128 + signal),
        Some(Outcome::TimedOut) => "timed out".into(),
        Some(Outcome::Interrupted) => "cut off".into(),
    }
}

/// What one of a command's processes waits for.
pub fn waiting(record: &Record, waiting: &Waiting) -> String {
    match waiting {
        Waiting::Stdin => "waits for stdin, which is still open".into(),
        Waiting::Connection(address) => {
            format!("waits for its connection to {}", peer(record, address))
        }
        Waiting::Pipe(pid) => format!("waits for a pipe that process {pid} holds open"),
        Waiting::Client(port) => format!("waits for a client on port {port}"),
        Waiting::Reader => "waits for room in a full pipe".into(),
        Waiting::Child => "waits for a child".into(),
        Waiting::Timer => "sleeps".into(),
        Waiting::Lock => "waits for a lock or another thread".into(),
        Waiting::Disk => "waits for the disk".into(),
        Waiting::Stopped => "is stopped by a signal".into(),
        Waiting::Cpu if record.is_throttled() => "runs, held back by the CPU limit".into(),
        Waiting::Cpu => "runs".into(),
    }
}

/// An address, with the name that the sandbox looked up to get it.
pub fn peer(record: &Record, address: &SocketAddr) -> String {
    let (host, attempts) = (address.ip().to_string(), &record.history.connections);
    let found = attempts
        .iter()
        .find(|it| it.host == host && it.port == address.port());
    found.map_or_else(|| address.to_string(), destination)
}

pub fn destination(attempt: &Attempt) -> String {
    let mut text = attempt.host.clone();
    if attempt.port != 0 {
        text = format!("{text}:{}", attempt.port);
    }
    if let Some(name) = &attempt.name {
        text = format!("{text} ({name})");
    }
    match &attempt.sidecar {
        Some(sidecar) => format!("{text} from sidecar {sidecar}"),
        None => text,
    }
}

/// The termination reason once there is one, and the state until then.
pub fn state(record: &Record) -> String {
    match record.status.result() {
        Some(ending) if ending.injected => format!("{} (injected)", ending.reason),
        Some(ending) => ending.reason.to_string(),
        None => record.status.phase.name().into(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_span_never_rounds_into_the_wrong_unit() {
        assert_eq!(
            [
                -1.0, 0.0421, 0.9999, 1.26, 59.97, 300.0, 3599.7, 86_400.0, 200_000.0
            ]
            .map(span),
            [
                "0ms", "42ms", "1s", "1.3s", "1m", "5m", "1h", "24h", "2d 7h"
            ]
        );
    }

    #[test]
    fn escapes_are_spelt_out_and_other_scripts_are_kept() {
        assert_eq!(
            visible("\x1b[2Jé\n日本\u{202e}"),
            r"\u{1b}[2Jé\n日本\u{202e}"
        );
    }

    #[test]
    fn output_keeps_its_lines_and_perhaps_its_colours_but_no_other_escape() {
        let output = "\x1b[1;31mred\x1b[m\r\n10%\r20%\t\x1b[2J\x1b]0;é\x07";
        let rest = "\n10%\n20%\t\\u{1b}[2J\\u{1b}]0;é\\u{7}";
        assert_eq!(for_terminal(output, false), format!("red{rest}"));
        assert_eq!(
            for_terminal(output, true),
            format!("\x1b[1;31mred\x1b[m{rest}")
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn brief_text_is_short_and_inert(text: Vec<char>, most in 1..40usize) {
            let shown = brief(&String::from_iter(text), most);
            prop_assert!(shown.chars().count() <= most && !shown.contains(char::is_control));
        }
    }
}
