//! Starts the processes of a sweep's runs.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail};
use sandlot_core::report::words;
use tokio::process::Command;
use tokio_util::task::TaskTracker;

use super::worker::{self, Order, RunResult};

const SHOWN_BYTES: i64 = 2000;

pub struct Run {
    pub folder: PathBuf,
    pub result: RunResult,
}

impl Run {
    /// The end of its stderr, on lines of its own.
    pub fn last_errors(&self) -> io::Result<String> {
        let (mut file, mut end) = (File::open(self.folder.join(worker::STDERR))?, Vec::new());
        _ = file.seek(SeekFrom::End(-SHOWN_BYTES));
        file.read_to_end(&mut end)?;
        let lines = words::lines(&String::from_utf8_lossy(&end));
        Ok(lines.iter().map(|line| format!("\n  {line}")).collect())
    }
}

#[derive(Default)]
pub struct Runner(TaskTracker);

impl Runner {
    /// If the future is dropped, the run ends its command and cleans up.
    pub async fn run(
        &self,
        folder: PathBuf,
        faults: Option<PathBuf>,
        timeout: Option<Duration>,
    ) -> anyhow::Result<Run> {
        let writing = || format!("cannot write to {}", folder.display());
        fs::create_dir_all(&folder).with_context(writing)?;
        let create = |name| File::create(folder.join(name)).with_context(writing);
        let (stdout, stderr, _) = (
            create(worker::STDOUT)?,
            create(worker::STDERR)?,
            create(worker::RESULT)?,
        );
        let order = Order {
            folder: folder.clone(),
            faults,
            timeout,
        };
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(std::env::args_os().skip(1))
            .env(worker::ORDER, serde_json::to_string(&order)?);
        // Ctrl-C reaches only the sweep, whose end of this pipe then closes, as it does on a kill.
        command
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(stdout)
            .stderr(stderr);
        let mut child = command.spawn().context("starting a run")?;
        let _keeps_it_running = child.stdin.take();
        self.0.spawn(async move { child.wait().await }).await??;

        let result = fs::read(folder.join(worker::RESULT)).with_context(writing)?;
        _ = fs::remove_file(folder.join(worker::RESULT));
        let result = serde_json::from_slice(&result).ok();
        let (has_result, result) = (result.is_some(), result.unwrap_or_default());
        let run = Run { folder, result };
        if !has_result {
            bail!("a run's daemon failed{}", run.last_errors()?);
        }
        Ok(run)
    }

    pub async fn wait_for_all(&self) {
        self.0.close();
        self.0.wait().await;
    }
}
