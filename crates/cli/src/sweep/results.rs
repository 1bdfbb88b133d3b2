//! The folder that a sweep fills, and the table that it prints.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::{CommandFactory, parser::ValueSource};
use serde::Serialize;

use super::outcome::Outcome;
use super::worker::{REPORT, STDERR, STDOUT};

const FORMAT_VERSION: u32 = 1;
const SUMMARY: &str = "sweep.json";

#[derive(Serialize)]
pub struct Row {
    pub fault: String,
    /// Relative to the folder.
    pub file: String,
    pub outcome: Outcome,
    pub detail: String,
}

pub struct Folder(PathBuf);

impl Folder {
    /// Removes the cases that an earlier sweep has listed there, and nothing else.
    pub fn prepare(path: &Path) -> anyhow::Result<Self> {
        fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))?;
        let folder = Self(path.to_owned());
        let earlier = fs::read(folder.path(SUMMARY)).unwrap_or_default();
        let earlier: serde_json::Value = serde_json::from_slice(&earlier).unwrap_or_default();
        let cases = earlier["cases"].as_array().into_iter().flatten();
        for name in cases.filter_map(|case| case["file"].as_str()?.strip_suffix(".toml")) {
            if name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
                let kept = [STDOUT, STDERR, REPORT].map(|file| format!("{name}/{file}"));
                for file in kept.iter().chain([&format!("{name}.toml")]) {
                    _ = fs::remove_file(folder.path(file));
                }
                _ = fs::remove_dir(folder.path(name));
            }
        }
        folder.write_summary(&mut []).map(|()| folder)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn write(&self, name: &str, text: &str) -> anyhow::Result<PathBuf> {
        let path = self.path(name);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }

    /// Also sorts the rows, the worst first.
    pub fn write_summary(&self, rows: &mut [Row]) -> anyhow::Result<()> {
        rows.sort_by(|a, b| (a.outcome, &a.file).cmp(&(b.outcome, &b.file)));
        let summary = serde_json::json!({"version": FORMAT_VERSION, "cases": rows});
        self.write(SUMMARY, &format!("{summary:#}\n")).map(drop)
    }

    pub fn table(&self, rows: &[Row], command: &[OsString]) -> String {
        let options = daemon_options();
        let mut table = String::new();
        for row in rows {
            table += &format!("{:9}  {}\n", row.outcome, row.fault);
            if row.outcome < Outcome::Survived {
                let faults = ["--faults".into(), self.path(&row.file).into(), "--".into()];
                let words = options.iter().chain(&faults).chain(command);
                let words: Vec<_> = words.map(|word| quoted(&word.to_string_lossy())).collect();
                table += &format!(
                    "{0:9}  {1}\n{0:9}  sandlot run {2}\n",
                    "",
                    row.detail,
                    words.join(" ")
                );
            }
        }
        let groups = rows.chunk_by(|a, b| a.outcome == b.outcome);
        let counts: Vec<_> = groups
            .map(|group| format!("{} {}", group.len(), group[0].outcome))
            .collect();
        let counts = if counts.is_empty() {
            "No cases".into()
        } else {
            counts.join(", ")
        };
        format!(
            "{table}\n{counts}. Outputs and reports are in {}.\n",
            self.0.display()
        )
    }
}

fn quoted(word: &str) -> String {
    match word
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "-_./=:,".contains(c))
        && !word.is_empty()
    {
        true => word.to_owned(),
        false => shlex::try_quote(word).unwrap_or_default().into_owned(),
    }
}

/// The options on the sweep's command line that a replay needs too.
fn daemon_options() -> Vec<OsString> {
    let command = crate::options::without_empty_variables(crate::Command::command());
    let run = command.find_subcommand("run").cloned().unwrap_or_default();
    let matches = command.try_get_matches().unwrap_or_default();
    let Some((_, given)) = matches.subcommand() else {
        return Vec::new();
    };
    let mut options = Vec::new();
    for option in run.get_arguments() {
        let (id, name) = (
            option.get_id().as_str(),
            option.get_long().unwrap_or_default(),
        );
        if ["", "faults", "report"].contains(&name)
            || given.value_source(id) != Some(ValueSource::CommandLine)
        {
            continue;
        }
        for value in given.get_raw(id).into_iter().flatten() {
            options.push(format!("--{name}").into());
            options.extend(option.get_action().takes_values().then(|| value.to_owned()));
        }
    }
    options
}
