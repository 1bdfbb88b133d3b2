//! `sandlot explain`.

use std::io::{self, Write};

use sandlot_core::model::Outcome;
use sandlot_core::record::{ProcessRecord, Record};
use sandlot_core::report::{SandboxReport, advice};
use sandlot_core::report::words::{self, brief, cores, size, span, visible};

use super::locate::Target;
use super::{chart, table};

/// `--json` has the rest.
const MOST_COMMANDS: usize = 20;
const MOST_DENIALS: usize = 10;
const STDERR_LINES: usize = 5;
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
    let record = args.target.locate().await?.record;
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
        ("Denied connections", denials(record)),
        ("What to change", advice(record)),
    ] {
        if !body.is_empty() {
            lines.extend([String::new(), title.to_owned()]);
            lines.extend(body.iter().map(|line| format!("  {}", visible(line))));
        }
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
    let execs: Vec<_> = record.commands().collect();
    let hidden = execs.len().saturating_sub(MOST_COMMANDS);
    let main = Some(&record.main).filter(|main| !main.argv.is_empty());
    let shown: Vec<_> = main
        .into_iter()
        .chain(execs[hidden..].iter().copied())
        .collect();
    let row = |process: &&ProcessRecord| {
        let when = if std::ptr::eq(*process, &record.main) {
            "main".into()
        } else {
            format!("+{}", span(process.received_at - record.created_at))
        };
        [
            when,
            words::outcome(process),
            brief(&words::command(process), LINE_LENGTH),
        ]
    };
    let rows: Vec<_> = shown.iter().map(row).collect();
    let mut lines = Vec::new();
    if hidden > 0 {
        let earlier = hidden as u64 + record.execs_omitted();
        lines.push(format!("({earlier} earlier execs are not shown)"));
    }
    for (process, line) in shown.iter().zip(table::lines(&rows)) {
        lines.push(line);
        lines.extend(last_words(process));
    }
    lines
}

fn last_words(process: &ProcessRecord) -> Vec<String> {
    // Test runners report on stdout, and a terminal has no stderr.
    let has_failed = matches!(process.outcome, Some(Outcome::Code(1..)));
    let (name, output) = if has_failed && process.stderr.bytes == 0 {
        ("stdout", &process.stdout)
    } else {
        ("stderr", &process.stderr)
    };
    let lines = words::lines(&output.end);
    let last = &lines[lines.len().saturating_sub(STDERR_LINES)..];
    let show = |line: &String| format!("  {name} | {}", brief(line, LINE_LENGTH));
    last.iter().map(show).collect()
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
