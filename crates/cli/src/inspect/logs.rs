//! `sandlot logs`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::num::NonZeroU64;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use anyhow::bail;
use sandlot_core::model::{Source, Stream};
use sandlot_core::output::{self, KeptOutput, Piece};
use sandlot_core::record::{ProcessRecord, Record};
use sandlot_core::records::Records;
use sandlot_core::report::words;
use sandlot_core::text::TextPieces;
use sandlot_proto::control::{GetOutputResponse, SandboxRequest};

use super::locate::{Located, Target};

const PAGE_BYTES: usize = 1 << 20;
const BETWEEN_POLLS: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Print only this command's output, as it is: its stdout to stdout, its stderr to stderr
    #[arg(long, value_name = "N")]
    exec: Option<NonZeroU64>,
    /// Go on printing until the sandbox ends, or with --exec the command
    #[arg(long, short)]
    follow: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let located = args.target.locate().await?;
    let mut printer = Printer {
        is_raw: args.exec.is_some(),
        has_colours: io::stdout().is_terminal(),
        ..Printer::default()
    };
    loop {
        let (record, kept) = fetch(&located).await?;
        let has_ended = record.status.result().is_some();
        let is_over = match args.exec.map(NonZeroU64::get) {
            None => {
                let on_record = record.processes().filter(|it| !it.1.argv.is_empty());
                let mut all: BTreeMap<_, _> =
                    kept.sources().into_iter().map(|it| (it, None)).collect();
                all.extend(on_record.map(|(source, process)| (source, Some(process))));
                for (source, process) in all {
                    printer.print(&kept, &source, process).await?;
                }
                has_ended
            }
            Some(number) => {
                let count = record.history.command_count;
                if number > count && (has_ended || !args.follow) {
                    bail!(
                        "{} has run {}, so it has no number {number}; `sandlot logs {0}` shows all of them",
                        record.id,
                        words::count(count as usize, "command")
                    );
                }
                printer.print(&kept, &Source::Command(number), None).await?;
                let command = record.commands().find(|it| it.number == Some(number));
                has_ended || (number <= count && command.is_none_or(|it| it.outcome.is_some()))
            }
        };
        // The last of a command's output can arrive just after its exit.
        if !args.follow || has_ended || std::mem::replace(&mut printer.was_over, is_over) {
            return Ok(printer.end_line()?);
        }
        tokio::time::sleep(BETWEEN_POLLS).await;
    }
}

async fn fetch(located: &Located) -> anyhow::Result<(Record, KeptOutput)> {
    let (home, id) = (&located.home, &located.record.id);
    let mut failure = None;
    if let Some(daemon) = &located.daemon {
        let sandbox_id = id.to_string();
        match daemon
            .call("GetOutput", SandboxRequest { sandbox_id })
            .await
        {
            Ok(GetOutputResponse { record, folder }) => {
                let record = serde_json::from_slice(&record)?;
                let kept =
                    KeptOutput::open(OsString::from_vec(folder.into()).into(), &record).await?;
                return Ok((record, kept));
            }
            // It may have stopped since, and left its records in the home.
            Err(error) => failure = Some(error),
        }
    }
    let stored = match Records::open(home).await? {
        Some(records) => records.get(id).await.ok(),
        None => None,
    };
    let Some(record) = stored else {
        let gone =
            format!("the record of {id} is gone, as happens when a daemon with --fresh stops");
        return Err(failure.map_or(anyhow::anyhow!("{gone}"), |cause| cause.context(gone)));
    };
    let kept = KeptOutput::open(output::folder(home, id), &record).await?;
    Ok((record, kept))
}

/// Prints what it has not printed yet.
#[derive(Default)]
struct Printer {
    /// Without headings, and with the bytes as they are.
    is_raw: bool,
    has_colours: bool,
    streams: BTreeMap<(Source, Stream), (u64, TextPieces)>,
    /// Whose heading was printed last.
    current: Option<Source>,
    is_within_line: bool,
    was_over: bool,
}

impl Printer {
    async fn print(
        &mut self,
        kept: &KeptOutput,
        source: &Source,
        process: Option<&ProcessRecord>,
    ) -> anyhow::Result<()> {
        for stream in [Stream::Stdout, Stream::Stderr] {
            let key = (source.clone(), stream);
            if !self.streams.contains_key(&key) {
                self.heading(source, process)?;
            }
            let (mut offset, mut decoder) = self.streams.remove(&key).unwrap_or_default();
            while offset < kept.length(source, stream) {
                let page = kept.read(source, stream, offset, PAGE_BYTES).await?;
                if std::mem::replace(&mut offset, page.next) == page.next {
                    break;
                }
                self.heading(source, process)?;
                for piece in page.pieces {
                    let bytes = match piece {
                        Piece::Bytes { bytes, .. } => bytes,
                        Piece::Dropped(bytes) => format!("\n{}\n", words::dropped(bytes)).into(),
                    };
                    self.write(stream, &bytes, &mut decoder)?;
                }
            }
            self.streams.insert(key, (offset, decoder));
        }
        Ok(io::stdout().flush()?)
    }

    fn write(&mut self, stream: Stream, bytes: &[u8], decoder: &mut TextPieces) -> io::Result<()> {
        match stream {
            Stream::Stdout if self.is_raw => io::stdout().write_all(bytes),
            Stream::Stderr if self.is_raw => io::stderr().write_all(bytes),
            _ => {
                let text = words::for_terminal(&decoder.push(bytes).0, self.has_colours);
                self.is_within_line = text
                    .chars()
                    .last()
                    .map_or(self.is_within_line, |it| it != '\n');
                io::stdout().write_all(text.as_bytes())
            }
        }
    }

    fn heading(&mut self, source: &Source, process: Option<&ProcessRecord>) -> io::Result<()> {
        if self.is_raw || self.current.replace(source.clone()).as_ref() == Some(source) {
            return Ok(());
        }
        self.end_line()?;
        let name = match source {
            Source::Main => "main".to_owned(),
            Source::Sidecar(_) => "sidecar".to_owned(),
            Source::Command(number) => format!("exec {number}"),
        };
        let about = process.map(|it| {
            format!(
                " ({}): {}",
                words::outcome(it),
                words::brief(&words::command(it), 200)
            )
        });
        writeln!(io::stdout(), "==> {name}{}", about.unwrap_or_default())
    }

    /// Also ends any colour that the output left on.
    fn end_line(&mut self) -> io::Result<()> {
        let reset = if self.has_colours && !self.is_raw {
            "\x1b[0m"
        } else {
            ""
        };
        let newline = if std::mem::take(&mut self.is_within_line) {
            "\n"
        } else {
            ""
        };
        write!(io::stdout(), "{reset}{newline}")
    }
}
