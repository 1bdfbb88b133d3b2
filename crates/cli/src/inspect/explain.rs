//! `sandlot explain`.

use std::io::{self, Write};

use sandlot_core::model::{Outcome, Source};
use sandlot_core::record::{LargeProcess, ProcessRecord, Record, TreeEntry, Waiting};
use sandlot_core::report::words::{self, brief, cores, size, span, visible};
use sandlot_core::report::{SandboxReport, advice};
use sandlot_proto::control::{SandboxRequest, StoredRecord};

use super::locate::{Located, Target};
use super::{chart, table};

/// `--json` has the rest.
const MOST_COMMANDS: u64 = 20;
const MOST_DENIALS: usize = 10;
const OUTPUT_LINES: usize = 5;
const LINE_LENGTH: usize = 160;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Print the sandbox as the run report has it
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let Located {
        mut record, daemon, ..
    } = args.target.locate().await?;
    if let Some(daemon) = daemon.filter(|_| record.status.result().is_none()) {
        let sandbox_id = record.id.to_string();
        let StoredRecord { json } = daemon
            .call("Inspect", SandboxRequest { sandbox_id })
            .await?;
        record = serde_json::from_slice(&json)?;
    }
    let text = match args.json {
        true => serde_json::to_string_pretty(&SandboxReport::from(&record))?,
        false => lines(&record).join("\n"),
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}

fn lines(record: &Record) -> Vec<String> {
    let name = record.labels.name.as_ref().map(|name| format!(" ({name})"));
    let id = &record.id;
    let name = name.unwrap_or_default();
    let app = &record.definition.app_name;
    let mut lines = vec![
        visible(&format!("{id}{name} in app {app}")),
        visible(&record.cause()),
        String::new(),
    ];
    lines.extend(table::lines(&facts(record)));
    for (title, body) in [
        ("Commands", commands(record)),
        ("Largest processes", largest(record)),
        ("Denied connections", denials(record)),
        ("Not recorded", not_recorded(record)),
        ("What to change", advice(record)),
        ("To look closer", next_commands(record)),
    ] {
        if !body.is_empty() {
            lines.extend([String::new(), title.to_owned()]);
            lines.extend(body.iter().map(|line| format!("  {}", visible(line))));
        }
    }
    lines
}

fn next_commands(record: &Record) -> Vec<String> {
    let has_files = record.status.result().is_none() || record.history.files_were_kept;
    let has_output = record
        .processes()
        .any(|(_, it)| it.stdout.bytes + it.stderr.bytes > 0);
    let commands = [
        ("logs", has_output),
        ("shell", has_files),
        ("diff", has_files),
    ]
    .into_iter();
    let useful = commands.filter(|(_, is_useful)| *is_useful && record.has_failed());
    let mut lines: Vec<_> = useful
        .map(|(command, _)| format!("sandlot {command} {}", record.id))
        .collect();
    let is_at_fault =
        |it: &&ProcessRecord| it.ran_out_of_memory || it.outcome.is_some_and(Outcome::is_failure);
    let at_fault = record
        .commands()
        .rfind(is_at_fault)
        .filter(|it| it.stdout.bytes + it.stderr.bytes > 0);
    if let Some(number) = at_fault.and_then(|it| it.number) {
        lines[0] += &format!(" --exec {number}");
    }
    lines
}

fn facts(record: &Record) -> Vec<[String; 2]> {
    let mut rows = Vec::new();
    let mut add = |label: &str, values: Vec<String>| {
        let labels = [label].into_iter().chain(std::iter::repeat(""));
        rows.extend(
            labels
                .zip(values)
                .map(|(label, value)| [label.into(), visible(&value)]),
        );
    };
    let (ending, history) = (record.status.result(), &record.history);
    let duration = span(record.duration());
    match ending {
        Some(ending) => {
            let (reason, code) = (ending.reason, ending.exit_code);
            add(
                "Ended",
                vec![format!("{reason}, exit code {code}, after {duration}")],
            );
            add("Killed", ending.victim.iter().cloned().collect());
        }
        None => add(
            "State",
            vec![format!("{}, {duration} old", words::state(record))],
        ),
    }
    let injected = ending
        .filter(|ending| ending.injected)
        .map(|_| "this ending".to_owned());
    add(
        "Injected",
        injected
            .into_iter()
            .chain(history.injected.clone())
            .collect(),
    );
    add("Timeouts", timeouts(record).into_iter().collect());
    if record.status.started_at.is_some() {
        add("Memory", memory(record));
        add("CPU", vec![cpu(record)]);
    }
    if history.usage.pids_refused > 0 {
        let forks = words::count(history.usage.pids_refused as usize, "fork");
        add("Processes", vec![format!("{forks} refused at the limit")]);
    }
    add("Stand-in", record.definition.stand_ins.clone());
    rows
}

fn timeouts(record: &Record) -> Option<String> {
    let lifetime = format!("lifetime {}", span(record.definition.timeout?));
    Some(match record.definition.idle_timeout {
        Some(idle) => format!("{lifetime}, idle {}", span(idle)),
        None => lifetime,
    })
}

fn memory(record: &Record) -> Vec<String> {
    let (resources, history) = (&record.definition.resources, &record.history);
    let figures = [
        ("peak", Some(history.usage.peak_memory_bytes)),
        ("request", Some(resources.memory_reserved())),
        ("limit", resources.memory_limit),
    ];
    let most = figures
        .iter()
        .filter_map(|(_, bytes)| *bytes)
        .max()
        .unwrap_or(0);
    let mut rows = Vec::from(figures.map(|(label, bytes)| match bytes {
        Some(0) if label == "peak" => [label.into(), words::peak_memory(record), String::new()],
        Some(bytes) => [label.into(), size(bytes), chart::bar(bytes, most)],
        None => [label.into(), "none".into(), String::new()],
    }));
    let sparkline = chart::sparkline(&history.samples, most);
    rows.extend(sparkline.map(|line| ["over time".into(), String::new(), line]));
    table::lines(&rows).collect()
}

fn cpu(record: &Record) -> String {
    let (resources, usage) = (&record.definition.resources, record.history.usage);
    format!(
        "used {}, throttled {}; request {}, limit {}",
        span(usage.cpu_seconds),
        span(usage.throttled_seconds),
        cores(resources.cpu_reserved()),
        resources.cpu_limit.map_or("none".into(), cores)
    )
}

fn commands(record: &Record) -> Vec<String> {
    let latest = record.history.command_count.saturating_sub(MOST_COMMANDS);
    // One that hangs or was killed matters, however many have come after it.
    let is_notable = |it: &ProcessRecord| it.ran_out_of_memory || !it.tree.is_empty();
    let is_shown = |(source, process): &(Source, &ProcessRecord)| match source {
        Source::Command(number) => *number > latest || is_notable(process),
        _ => !process.argv.is_empty(),
    };
    let shown: Vec<_> = record.processes().filter(is_shown).collect();
    let row = |(source, process): &(Source, &ProcessRecord)| {
        let since = span(process.received_at - record.created_at);
        let when = match source {
            Source::Main => "main".into(),
            Source::Sidecar(_) => "sidecar".into(),
            Source::Command(_) => format!("+{since}"),
        };
        let command = brief(&words::command(process), LINE_LENGTH);
        [when, words::outcome(process), command]
    };
    let rows: Vec<_> = shown.iter().map(row).collect();
    let mut lines = Vec::new();
    let listed = shown.iter().filter(|(_, it)| it.number.is_some()).count();
    if let hidden @ 1.. = record.history.command_count.saturating_sub(listed as u64) {
        lines.push(format!("({hidden} earlier execs are not shown)"));
    }
    for ((_, process), line) in shown.iter().zip(table::lines(&rows)) {
        lines.push(line);
        lines.extend(
            process
                .ran_out_of_memory
                .then(|| "  this one ran out of memory".into()),
        );
        lines.extend(last_lines(process));
        lines.extend(tree(record, process));
    }
    lines
}

/// The end of its stderr, and of its stdout where the cause may be there.
fn last_lines(process: &ProcessRecord) -> Vec<String> {
    let with_stdout = match process.outcome {
        // Test runners report on stdout, and a terminal has no stderr.
        Some(Outcome::Code(1..)) => process.stderr.bytes == 0,
        Some(Outcome::Code(_)) => process.has_held_stream(),
        _ => true,
    };
    let streams = process
        .streams()
        .into_iter()
        .skip(usize::from(!with_stdout));
    let lines = streams.flat_map(|(stream, output)| {
        let lines = words::lines(&output.end);
        let earlier = lines.len().saturating_sub(OUTPUT_LINES);
        let last = lines.into_iter().skip(earlier);
        last.map(move |line| format!("  {stream} | {}", brief(&line, LINE_LENGTH)))
    });
    lines.collect()
}

fn tree(record: &Record, process: &ProcessRecord) -> Vec<String> {
    let is_asleep = matches!(&process.tree[..], [only] if only.waiting == Some(Waiting::Timer));
    if process.number.is_none() && is_asleep {
        return Vec::new();
    }
    let row = |entry: &TreeEntry| {
        let indent = "  ".repeat(entry.depth.min(10));
        let waiting = entry.waiting.as_ref().map(|it| words::waiting(record, it));
        [
            format!("  process {}", entry.pid),
            format!("{indent}{}", brief(&entry.command, 60)),
            waiting.unwrap_or_default(),
        ]
    };
    let held = process
        .has_held_stream()
        .then(|| "  a background child held its output open".into());
    let rows: Vec<_> = process.tree.iter().map(row).collect();
    held.into_iter().chain(table::lines(&rows)).collect()
}

fn largest(record: &Record) -> Vec<String> {
    let row = |process: &LargeProcess| {
        let about = if process.is_estimate { "about " } else { "" };
        [
            format!("{about}{}", size(process.memory_bytes)),
            process
                .exec
                .map_or("main".into(), |number| format!("exec {number}")),
            brief(&process.command, LINE_LENGTH),
        ]
    };
    let rows: Vec<_> = record.history.largest.iter().map(row).collect();
    match record.status.result() {
        Some(ending) if !ending.reason.is_for_memory() => Vec::new(),
        _ => table::lines(&rows).collect(),
    }
}

fn not_recorded(record: &Record) -> Vec<String> {
    let mut gaps = record.not_recorded();
    let mut lines: Vec<_> = gaps.by_ref().take(MOST_DENIALS).map(String::from).collect();
    match gaps.count() {
        0 => {}
        more => lines.push(format!("({more} more are not shown)")),
    }
    lines
}

fn denials(record: &Record) -> Vec<String> {
    let mut denials = record.denials();
    let rows = denials.by_ref().take(MOST_DENIALS).map(|attempt| {
        let attempts = words::count(attempt.count as usize, "attempt");
        [
            visible(&words::destination(attempt)),
            attempts,
            attempt.rule.clone(),
        ]
    });
    let mut lines: Vec<_> = table::lines(&rows.collect::<Vec<_>>()).collect();
    match denials.count() {
        0 => {}
        more => lines.push(format!("({more} more are not shown)")),
    }
    lines
}
