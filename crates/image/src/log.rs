//! What long work tells its watchers: a log for the client, and a few lines on the daemon's stderr.

use std::io::Write;
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::sync::watch;

use crate::ImageConfig;

/// Past this, the older half of a log is dropped.
const MAX_LOG_BYTES: usize = 4 << 20;
const MAX_UPDATE_BYTES: usize = 256 << 10;
const MAX_LINE_BYTES: u64 = 4096;
const TAIL_LINES: usize = 20;
const TAIL_BYTES: usize = 4096;

/// Draws only when stderr is a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// How a build ended: the image's settings, or why it failed.
pub type Outcome = Result<ImageConfig, String>;

#[derive(Clone, Default)]
pub struct BuildLog(Arc<watch::Sender<State>>);

/// Is given each piece of a log as it is written.
pub type Echo = Arc<dyn Fn(&str) + Send + Sync>;

#[derive(Default)]
struct State {
    text: String,
    /// How many bytes came before `text`.
    dropped: usize,
    outcome: Option<Outcome>,
    ended: Option<SystemTime>,
    echo: Option<Echo>,
}

pub struct LogUpdate {
    pub text: String,
    /// The position to read from next.
    pub next: usize,
    /// Set once the build has ended and all its text has been read.
    pub outcome: Option<Outcome>,
}

impl BuildLog {
    pub fn new(echo: Option<Echo>) -> Self {
        Self(Arc::new(watch::Sender::new(State {
            echo,
            ..State::default()
        })))
    }

    /// Waits until there is text past `position`, or the build has ended.
    pub async fn read(&self, position: usize) -> LogUpdate {
        let has_news = |s: &State| s.dropped + s.text.len() > position || s.outcome.is_some();
        _ = self.0.subscribe().wait_for(has_news).await;
        let state = self.0.borrow();
        let start = state
            .text
            .floor_char_boundary(position.saturating_sub(state.dropped));
        let end = state.text.floor_char_boundary(start + MAX_UPDATE_BYTES);
        let gap = match state.dropped.saturating_sub(position) {
            0 => String::new(),
            bytes => format!("[{bytes} bytes of this log were dropped]\n"),
        };
        LogUpdate {
            text: gap + &state.text[start..end],
            next: state.dropped + end,
            outcome: state.outcome.clone().filter(|_| end == state.text.len()),
        }
    }

    pub fn ended(&self) -> Option<SystemTime> {
        self.0.borrow().ended
    }

    pub fn has_ended(&self) -> bool {
        self.ended().is_some()
    }

    pub fn end(&self, outcome: Outcome) {
        self.0.send_modify(|state| {
            state.outcome = Some(outcome);
            state.ended = Some(SystemTime::now());
        });
    }

    pub fn line(&self, line: &str) {
        self.append(&format!("{line}\n"));
    }

    /// Also tells stderr, for work that takes a while.
    pub fn announce(&self, line: &str) {
        self.line(line);
        tell_stderr(line);
    }

    /// Logs a process's output until it ends, each line as `show` gives it. A long line goes in
    /// parts, and `show` sees any `overlap` bytes of it in one piece. Returns the last lines, for an
    /// error message.
    pub async fn follow(
        &self,
        output: impl AsyncRead + Unpin,
        show: impl Fn(&str) -> String,
        overlap: usize,
    ) -> String {
        let mut output = BufReader::new(output);
        let (mut line, mut end) = (Vec::new(), String::new());
        let mut log = |text: &str| {
            self.append(text);
            end.push_str(text);
            end.drain(..end.ceil_char_boundary(end.len().saturating_sub(TAIL_BYTES)));
        };
        while let Ok(1..) = (&mut output)
            .take(MAX_LINE_BYTES + overlap as u64)
            .read_until(b'\n', &mut line)
            .await
        {
            let half_character = line
                .utf8_chunks()
                .last()
                .map_or(0, |end| end.invalid().len());
            let undecoded = line.split_off(line.len() - half_character);
            let held = if line.ends_with(b"\n") { 0 } else { overlap };
            let text = show(&String::from_utf8_lossy(&line));
            let (done, rest) =
                text.split_at(text.floor_char_boundary(text.len().saturating_sub(held)));
            log(done);
            line = [rest.as_bytes(), &undecoded].concat();
        }
        log(&show(&String::from_utf8_lossy(&line)));
        last_lines(&end)
    }

    fn append(&self, text: &str) {
        self.0.send_modify(|state| {
            if let Some(echo) = &state.echo {
                echo(text);
            }
            state.text.push_str(text);
            if state.text.len() > MAX_LOG_BYTES {
                let cut = state
                    .text
                    .floor_char_boundary(state.text.len() - MAX_LOG_BYTES / 2);
                state.text.drain(..cut);
                state.dropped += cut;
            }
        });
    }
}

fn last_lines(text: &str) -> String {
    let lines: Vec<_> = text.lines().collect();
    let last = lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n");
    last.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), " ")
}

pub fn tell_stderr(line: &str) {
    let plain = line.replace(char::is_control, " ");
    _ = BARS.suspend(|| writeln!(std::io::stderr(), "sandlot: {plain}"));
}

pub fn download_bar(label: String, bytes: u64) -> ProgressBar {
    let template = "  {msg} {bar:30} {bytes}/{total_bytes} {bytes_per_sec}";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = BARS.add(ProgressBar::new(bytes)).with_style(style);
    bar.with_message(label)
        .with_finish(ProgressFinish::AndClear)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_secret_is_hidden_wherever_a_long_line_is_cut() {
        let secret = "sécrèt";
        for before in MAX_LINE_BYTES as usize - 20..MAX_LINE_BYTES as usize + 20 {
            let (log, start) = (BuildLog::default(), ".".repeat(before));
            let output = format!("{start}{secret}{start}é");
            let show = |line: &str| line.replace(secret, "***");
            log.follow(output.as_bytes(), show, secret.len()).await;
            assert_eq!(log.read(0).await.text, format!("{start}***{start}é"));
        }
    }

    #[tokio::test]
    async fn a_long_log_drops_its_start_and_says_so() {
        let log = BuildLog::default();
        for _ in 0..3 {
            log.line(&"é".repeat(1 << 20));
        }
        log.line("the end");
        log.end(Err("failed".into()));
        let mut update = log.read(0).await;
        assert!(update.text.contains("bytes of this log were dropped"));
        while update.outcome.is_none() {
            update = log.read(update.next).await;
        }
        assert!(update.text.ends_with("the end\n"));
        assert!(log.0.borrow().text.len() <= MAX_LOG_BYTES);
    }
}
