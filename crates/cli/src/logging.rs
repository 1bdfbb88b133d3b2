//! Messages for the user. They all go to stderr, since stdout belongs to results and to `run`'s command.

use std::fmt;
use std::io::{self, Write};

use anyhow::Context;
use sandlot_core::report::words;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

/// Shows our own messages from `info` up. `SANDLOT_LOG` picks others, with times and spans.
pub fn init() -> anyhow::Result<()> {
    let layer = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(false)
        .log_internal_errors(false);
    let layer = match std::env::var("SANDLOT_LOG").unwrap_or_default().as_str() {
        "" => {
            let ours = Targets::new().with_target("sandlot", Level::INFO);
            layer.event_format(Brief).with_filter(ours).boxed()
        }
        filter => {
            let chosen: Targets = filter.parse().with_context(|| {
                format!("SANDLOT_LOG={filter} is no filter; try `sandlot=debug`")
            })?;
            layer.with_filter(chosen).boxed()
        }
    };
    tracing_subscriber::registry().with(layer).init();
    Ok(())
}

/// Prints the error that ends the program, whatever the filter.
pub fn report(error: &anyhow::Error) {
    // The other crates' errors are whole sentences, which already quote their causes.
    let mut message = error.to_string();
    for cause in error.chain().skip(1).map(ToString::to_string) {
        if !message.contains(&cause) {
            message = format!("{message}: {cause}");
        }
    }
    let _ = writeln!(
        io::stderr(),
        "sandlot: error: {}",
        escape_controls(&message)
    );
}

/// A message may quote a name that an archive or a sandbox chose, which no terminal must obey.
fn escape_controls(message: &str) -> String {
    words::lines(message).join("\n")
}

struct Brief;

impl<S, N> FormatEvent<S, N> for Brief
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        line.write_str(match *event.metadata().level() {
            Level::ERROR => "sandlot: error: ",
            Level::WARN => "sandlot: warning: ",
            _ => "sandlot: ",
        })?;
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        writeln!(line, "{}", escape_controls(&message))
    }
}
