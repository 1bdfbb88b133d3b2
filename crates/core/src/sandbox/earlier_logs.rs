//! What the main processes of earlier daemons' sandboxes printed, as entries of an app's log.

use std::sync::Arc;

use super::Context;
use crate::Result;
use crate::logs::{Entry, Origin};
use crate::model::{Source, Stream};
use crate::output::{self, KeptOutput, Piece};
use crate::record::Record;
use crate::records::RecordFilter;
use crate::report::words;
use crate::text::TextPieces;

const MOST_SANDBOXES: u32 = 100;
/// Older sandboxes are left out once there is this much.
const ENOUGH_BYTES: usize = 8 << 20;

/// Oldest first. They have no numbers, since they come before all of this daemon's.
pub(super) async fn entries(context: &Context, filter: RecordFilter) -> Result<Vec<Arc<Entry>>> {
    let filter = RecordFilter {
        other_daemons_than: Some(context.daemon.clone()),
        limit: Some(MOST_SANDBOXES),
        ..filter
    };
    let (mut entries, mut bytes) = (Vec::new(), 0);
    for record in context.records.list(filter).await?.records {
        let own = of_sandbox(context, &record).await?;
        bytes += own.iter().map(|entry| entry.text.len()).sum::<usize>();
        entries.extend(own.into_iter().map(Arc::new));
        if bytes >= ENOUGH_BYTES {
            break;
        }
    }
    entries.sort_by(|a, b| a.at.total_cmp(&b.at));
    Ok(entries)
}

async fn of_sandbox(context: &Context, record: &Record) -> Result<Vec<Entry>> {
    let origin = Arc::new(Origin {
        app_id: record.definition.app_id.clone(),
        sandbox_id: record.id.to_string(),
        function_id: record.definition.role.function_id().cloned(),
        sidecar: None,
    });
    let folder = output::folder(context.records.folder(), &record.id);
    let (kept, mut entries) = (KeptOutput::open(folder, record).await?, Vec::new());
    for stream in [Stream::Stdout, Stream::Stderr] {
        let (mut decoder, mut last_at) = (TextPieces::default(), record.created_at);
        for piece in kept
            .read(&Source::Main, stream, 0, usize::MAX)
            .await?
            .pieces
        {
            let text = match piece {
                Piece::Dropped(bytes) => format!("\n{}\n", words::dropped(bytes)),
                Piece::Bytes { bytes, at } => {
                    // A client asks for no time after the sandbox's end.
                    last_at = at.min(record.main.finished_at.unwrap_or(at));
                    decoder.push(&bytes).0
                }
            };
            entries.push(Entry {
                number: 0,
                at: last_at,
                origin: origin.clone(),
                stream,
                text,
            });
        }
    }
    entries.retain(|entry| !entry.text.is_empty());
    Ok(entries)
}
