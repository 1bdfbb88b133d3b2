//! One command, from its input to its exit, in one request.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use futures::future::try_join;
use sandlot_core::model::{Outcome, Reason};
use sandlot_core::process::{Capture, Process, Spool};
use sandlot_core::sandbox::ExecSpec;
use sandlot_core::secrets::Source;
use sandlot_core::text::whole_characters;
use sandlot_core::{Error, ids};
use serde::{Deserialize, Serialize};

use super::body::Body;
use crate::Server;
use crate::http_error::{HttpError, HttpResult};

const DEFAULT_SECONDS: f64 = 30.0;
const MAX_OUTPUT_BYTES: usize = 1 << 20;
const STRAGGLER_TIME: Duration = Duration::from_millis(250);

#[derive(Deserialize)]
#[serde(untagged)]
enum Command {
    Script(String),
    Argv(Vec<String>),
}

#[derive(Serialize)]
pub(super) struct Finished {
    stdout: String,
    stderr: String,
    returncode: i32,
    timed_out: bool,
    truncated: bool,
    termination_reason: Option<Reason>,
}

pub(super) async fn exec(
    State(server): State<Arc<Server>>,
    mut body: Body,
) -> HttpResult<Json<Finished>> {
    let id = body.sandbox_id()?;
    let spec = spec(&mut body)?;
    let input: Option<String> = body.optional("stdin", "a string")?;
    body.finish()?;

    let sandbox = server.core.sandboxes().get(&id).await?;
    let process = sandbox.exec(spec).await.map_err(|error| match error {
        // It has begun to end.
        Error::Conflict(text) => HttpError::not_found(text),
        other => other.into(),
    })?;
    tokio::spawn(feed(process.clone(), input.unwrap_or_default()));
    let outcome = process.finished().await;
    process.mark_waited();
    let (stdout, stderr) = output(&process).await?;
    let termination_reason = match outcome {
        Outcome::Interrupted => Some(sandbox.ended().await.reason),
        _ => sandbox.status().result().map(|ending| ending.reason),
    };
    let timed_out = outcome == Outcome::TimedOut;
    Ok(Json(Finished {
        truncated: stdout.len().max(stderr.len()) > MAX_OUTPUT_BYTES,
        stdout: text(&stdout, MAX_OUTPUT_BYTES),
        stderr: text(&stderr, MAX_OUTPUT_BYTES),
        returncode: if timed_out { -1 } else { outcome.exit_code() },
        timed_out,
        termination_reason,
    }))
}

fn spec(body: &mut Body) -> HttpResult<ExecSpec> {
    let argv = match body.required("command", "a string for `sh -c`, or a list of strings")? {
        Command::Script(script) => vec!["sh".into(), "-c".into(), script],
        Command::Argv(argv) => argv,
    };
    let seconds = body.optional_if(
        "timeout",
        "a number of seconds, above 0 and at most 86400",
        |seconds: &f64| *seconds > 0.0 && *seconds <= 86_400.0,
    )?;
    let workdir = body.optional("workdir", "an absolute path")?;
    let env = body.optional("env", "an object whose values are strings")?;
    // One byte more shows that there was more.
    let capture = Capture::First(MAX_OUTPUT_BYTES as u64 + 1);
    Ok(ExecSpec {
        id: ids::new("ex").into(),
        argv,
        workdir,
        timeout: Some(Duration::from_secs_f64(seconds.unwrap_or(DEFAULT_SECONDS))),
        variables: Vec::from_iter(env.map(Source::Inline)),
        stdout: capture,
        stderr: capture,
        ..Default::default()
    })
}

async fn feed(process: Arc<Process>, input: String) {
    // A command is free to leave its input unread.
    drop(process.write_stdin(0, input.as_bytes()).await);
    process.end_stdin().await;
}

/// Of a command that has exited. What it left running may hold its streams open for ever.
async fn output(process: &Process) -> HttpResult<(Vec<u8>, Vec<u8>)> {
    let mut both = pin!(try_join(read(&process.stdout), read(&process.stderr)));
    if let Ok(output) = tokio::time::timeout(STRAGGLER_TIME, &mut both).await {
        return output;
    }
    process.cut_streams();
    both.await
}

async fn read(spool: &Arc<Spool>) -> HttpResult<Vec<u8>> {
    let (mut reader, mut bytes) = (spool.reader(0), Vec::new());
    while let Some(chunk) = reader.next().await? {
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

/// At most `limit` of the bytes, cut between characters.
fn text(bytes: &[u8], limit: usize) -> String {
    let kept = match bytes.len() > limit {
        true => whole_characters(&bytes[..limit]).0,
        false => bytes,
    };
    String::from_utf8_lossy(kept).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_never_splits_a_character() {
        let whole = "aé€😀z";
        for limit in 0..=whole.len() + 4 {
            assert_eq!(
                text(whole.as_bytes(), limit),
                whole[..whole.floor_char_boundary(limit)]
            );
        }
        assert_eq!(text(&[0x80; 9], 5), "\u{fffd}".repeat(5));
    }
}
