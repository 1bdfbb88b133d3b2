//! The forms of instructions that build here and fail in Modal's builder.

use sandlot_dockerfile::{Instruction, Keyword, split_words};
use sandlot_parity::Difference;

use crate::copy::is_url;

/// Also gives the form's name, for the build's log.
pub fn of(step: &Instruction, escape: char) -> Option<(Difference, &'static str)> {
    let words = || split_words(&step.arguments, escape);
    let is_empty_default =
        |word: &str| word.split_once('=').is_some_and(|parts| parts.1.is_empty());
    Some(match step.keyword {
        _ if step.continues_json_string => (
            Difference::ContinuedJsonString,
            "a JSON string of several lines",
        ),
        Keyword::Arg if words().any(is_empty_default) => {
            (Difference::EmptyArg, "ARG with `=` and no value")
        }
        Keyword::Run if step.arguments.is_empty() => (Difference::EmptyRun, "RUN with no command"),
        Keyword::Copy if step.flag("from").is_some_and(has_tag_and_digest) => (
            Difference::CopyFromDigest,
            "COPY --from with both a tag and a digest",
        ),
        Keyword::Env if words().any(has_operator) => (
            Difference::BuilderLacks,
            "forms such as ${NAME:-default} in ENV",
        ),
        Keyword::Add => {
            let paths = step
                .json()
                .unwrap_or_else(|| words().map(str::to_owned).collect());
            // A variable may stand for a URL.
            let may_be_url = |path: &str| is_url(path) || path.starts_with('$');
            match &paths[..] {
                [source, _] if may_be_url(source.trim_start_matches(['"', '\''])) => return None,
                _ => (Difference::BuilderLacks, "ADD of anything but one URL"),
            }
        }
        _ => return None,
    })
}

fn has_tag_and_digest(image: &str) -> bool {
    let name = image
        .split_once('@')
        .and_then(|(name, _)| name.rsplit('/').next());
    name.is_some_and(|name| name.contains(':'))
}

/// Whether any `${...}` holds more than a name.
fn has_operator(text: &str) -> bool {
    let in_name = |c: char| c.is_alphanumeric() || c == '_';
    let mut braced = text.split("${").skip(1);
    braced.any(|rest| !rest.trim_start_matches(in_name).starts_with('}'))
}
