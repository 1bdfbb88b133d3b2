//! The findings and the JSON report that `sandlot run` gives once its command has ended.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::builder::BoolishValueParser;
use sandlot_core::report::{Finding, FindingKind, SandboxReport, findings, words};
use sandlot_server::{Daemon, Spend};
use serde::Serialize;

const FORMAT_VERSION: u32 = 1;

#[derive(clap::Args)]
#[command(next_help_heading = "Report")]
pub struct Options {
    /// Write what each sandbox did to this JSON file, however the command ends
    #[arg(long, env = "SANDLOT_REPORT", value_name = "FILE")]
    report: Option<PathBuf>,
    /// Turn exit code 0 into 1 if the command leaves a sandbox running
    #[arg(long, env = "SANDLOT_FAIL_ON_LEAK", value_parser = BoolishValueParser::new())]
    fail_on_leak: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    version: u32,
    exit_code: u8,
    sandboxes: Vec<SandboxReport<'a>>,
    findings: &'a [Finding<'a>],
    #[serde(skip_serializing_if = "Option::is_none")]
    gateway: Option<Spend>,
}

impl Options {
    pub fn writing_to(path: PathBuf) -> Self {
        Self {
            report: Some(path),
            fail_on_leak: false,
        }
    }

    pub fn fails_on_leak(&self) -> bool {
        self.fail_on_leak
    }

    /// Takes another run's report for this one's.
    pub fn copy_from(&self, other: &Path) -> anyhow::Result<()> {
        let copy = |out: &mut dyn Write| io::copy(&mut File::open(other)?, out).map(drop);
        self.report.iter().try_for_each(|path| write(path, copy))
    }

    /// Fails now, and not after a long run, if the report cannot be written. An earlier run's
    /// report is emptied, so that it is never taken for this one's.
    pub fn prepare(&self) -> anyhow::Result<()> {
        self.report
            .iter()
            .try_for_each(|path| write(path, |_| Ok(())))
    }

    /// Ends the sandboxes and reports on them. It gives the code to exit with.
    pub async fn conclude(&self, daemon: &Daemon, exit_code: u8) -> anyhow::Result<u8> {
        let core = daemon.core();
        core.end_sandboxes().await;
        let mut records = core.sandboxes().own_records().await?;
        records.reverse();
        let findings: Vec<_> = records.iter().flat_map(findings).collect();
        summarise(&findings);
        if let Some(path) = &self.report {
            let report = Report {
                version: FORMAT_VERSION,
                exit_code,
                sandboxes: records.iter().map(SandboxReport::from).collect(),
                findings: &findings,
                gateway: daemon.gateway_spend(),
            };
            write(path, |out| {
                serde_json::to_writer_pretty(&mut *out, &report)?;
                writeln!(out)
            })?;
        }
        let has_leaked = findings.iter().any(|it| it.kind == FindingKind::Leaked);
        if self.fail_on_leak && has_leaked && exit_code == 0 {
            tracing::error!("the command left a sandbox running, and --fail-on-leak is set");
            return Ok(1);
        }
        Ok(exit_code)
    }
}

fn write(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    let written = File::create(path).map(BufWriter::new).and_then(|mut out| {
        fill(&mut out)?;
        out.flush()
    });
    written.with_context(|| format!("cannot write the report to {}", path.display()))
}

/// Logs a line for each kind of finding, with its first case.
fn summarise(findings: &[Finding]) {
    // The user was warned of each stand-in when it was first used.
    let is_news = |finding: &&Finding| finding.kind != FindingKind::StandInImage;
    let mut findings: Vec<_> = findings.iter().filter(is_news).collect();
    findings.sort_by_key(|finding| finding.kind);
    for kind in findings.chunk_by(|a, b| a.kind == b.kind) {
        let (first, sandboxes) = match kind {
            [only] => (only, only.sandbox_id.to_owned()),
            [first, rest @ ..] => (
                first,
                format!("{} and {} more", first.sandbox_id, rest.len()),
            ),
            [] => continue,
        };
        tracing::info!(
            "{} in {sandboxes}: {}",
            first.kind,
            words::visible(&first.message)
        );
    }
}
