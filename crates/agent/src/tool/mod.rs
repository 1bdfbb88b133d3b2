//! The filesystem tool, which the SDKs run in a container for each `sb.filesystem` call.
//!
//! It takes one JSON argument. On failure, stderr holds one JSON object and nothing else.

mod entry;
mod error;
mod files;
mod watch;

use std::ffi::OsStr;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use serde::{Deserialize, Serialize};

pub use error::Error;
use error::{Kind, Result};

/// SDKs may add keys, so unknown ones are allowed.
#[derive(Debug, PartialEq, Deserialize)]
pub enum Command {
    ReadFile {
        path: AbsolutePath,
    },
    WriteFile {
        path: AbsolutePath,
    },
    ListFiles {
        path: AbsolutePath,
    },
    Stat {
        path: AbsolutePath,
    },
    MakeDirectory {
        path: AbsolutePath,
        #[serde(default)]
        parents: bool,
    },
    Remove {
        path: AbsolutePath,
        #[serde(default)]
        recursive: bool,
    },
    Watch {
        path: AbsolutePath,
        #[serde(default)]
        recursive: bool,
        filter: Option<Vec<String>>,
        timeout_secs: Option<f64>,
    },
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct AbsolutePath(PathBuf);

impl TryFrom<String> for AbsolutePath {
    type Error = &'static str;

    fn try_from(path: String) -> std::result::Result<Self, Self::Error> {
        match path.starts_with('/') && !path.contains('\0') {
            true => Ok(Self(path.into())),
            false => Err("a path must start with / and hold no NUL"),
        }
    }
}

/// Reads the tool's argument, whoever wrote it.
pub fn parse(argument: &[u8]) -> Result<Command> {
    serde_json::from_slice(argument)
        .map_err(|error| Error::new(Kind::Other, format!("invalid command: {error}")))
}

pub fn run(argument: &OsStr) -> ExitCode {
    match parse(argument.as_encoded_bytes()).and_then(perform) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = print_line(io::stderr(), &error);
            ExitCode::FAILURE
        }
    }
}

fn perform(command: Command) -> Result<()> {
    match command {
        Command::ReadFile { path } => files::read(&path.0),
        Command::WriteFile { path } => files::write(&path.0),
        Command::ListFiles { path } => print_line(io::stdout(), &entry::list(&path.0)?),
        Command::Stat { path } => print_line(io::stdout(), &entry::stat(&path.0)?),
        Command::MakeDirectory { path, parents } => files::make_directory(&path.0, parents),
        Command::Remove { path, recursive } => files::remove(&path.0, recursive),
        Command::Watch {
            path,
            recursive,
            filter,
            timeout_secs,
        } => watch::run(&path.0, recursive, filter, timeout_secs),
    }
}

fn print_line(mut out: impl Write, value: &impl Serialize) -> Result<()> {
    let mut line = serde_json::to_vec(value).map_err(io::Error::from)?;
    line.push(b'\n');
    Ok(out.write_all(&line)?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_command_may_lack_options_and_have_new_keys() {
        let path = AbsolutePath("/a".into());
        let recursive = false;
        let parsed = parse(br#"{"Remove": {"path": "/a", "later": 1}}"#);
        assert_eq!(parsed.unwrap(), Command::Remove { path, recursive });
        for bad in ["", "{}", r#"{"Format": {}}"#, r#"{"Stat": {"path": 1}}"#] {
            assert!(parse(bad.as_bytes()).is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn just_the_absolute_paths_are_taken(path in "[/a.\\x00\"\\n é]{0,6}") {
            let parsed = parse(json!({"Stat": {"path": path}}).to_string().as_bytes());
            prop_assert_eq!(parsed.is_ok(), path.starts_with('/') && !path.contains('\0'));
        }
    }
}
