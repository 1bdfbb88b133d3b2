//! The file of fault rules.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::time::Duration;

use bytesize::ByteSize;
use glob::Pattern;
use serde::de::{DeserializeOwned, Error as _, IntoDeserializer};
use serde::{Deserialize, Deserializer, Serialize};

use super::Target;
use crate::model::{CORES, Reason};
use crate::{Code, Error, Result};

pub const MAX_FILE_BYTES: usize = 1 << 20;

/// An SDK operation, whichever RPC carries it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Create,
    Exec,
    Wait,
    Terminate,
    Filesystem,
    ImageBuild,
    Snapshot,
    Volume,
    Dict,
    Queue,
}

impl Operation {
    /// As a rule spells it.
    pub fn name(self) -> String {
        serde_json::json!(self)
            .as_str()
            .unwrap_or_default()
            .to_owned()
    }
}

/// Limits that a rule puts on a sandbox.
#[derive(Debug, Default, Clone, Copy, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Imposed {
    #[serde(deserialize_with = "size")]
    pub memory: Option<u64>,
    pub cpu: Option<f64>,
    #[serde(deserialize_with = "duration")]
    pub timeout: Option<Duration>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Match {
    app: Option<Glob>,
    name: Option<Glob>,
    tags: BTreeMap<String, Glob>,
    /// Counts the sandboxes that users have created since the rule was loaded.
    sandbox: Option<NonZeroU64>,
}

impl Match {
    /// `earlier` is how many sandboxes there had been when the rule was loaded.
    pub fn holds(&self, target: &Target, earlier: u64) -> bool {
        let number = target.number.and_then(|number| number.checked_sub(earlier));
        let fits =
            |glob: &Glob, text: Option<&String>| text.is_some_and(|text| glob.0.matches(text));
        self.sandbox
            .is_none_or(|wanted| number == Some(wanted.get()))
            && self.app.iter().all(|glob| fits(glob, target.app.as_ref()))
            && self
                .name
                .iter()
                .all(|glob| fits(glob, target.labels.name.as_ref()))
            && self
                .tags
                .iter()
                .all(|(tag, glob)| fits(glob, target.labels.tags.get(tag)))
    }
}

#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Glob(pub Pattern);

impl TryFrom<String> for Glob {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Pattern::new(&text)
            .map(Self)
            .map_err(|error| format!("{}; use *, ? and [a-z]", error.msg))
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Rule {
    #[serde(rename = "match")]
    pub matching: Match,
    #[serde(deserialize_with = "word")]
    pub terminate: Option<Reason>,
    #[serde(deserialize_with = "duration")]
    pub after: Option<Duration>,
    pub at_exec: Option<NonZeroU64>,
    pub on_command: Option<Glob>,
    pub at_exit: bool,
    pub limits: Option<Imposed>,
    #[serde(deserialize_with = "word")]
    pub call: Option<Operation>,
    #[serde(deserialize_with = "word")]
    pub error: Option<Code>,
    #[serde(deserialize_with = "duration")]
    pub delay_start: Option<Duration>,
    #[serde(deserialize_with = "duration")]
    pub delay_terminate: Option<Duration>,
    #[serde(deserialize_with = "size")]
    pub drop_stream_after: Option<u64>,
    pub host: Option<Glob>,
    pub refuse_connection: bool,
    #[serde(deserialize_with = "duration")]
    pub delay_connection: Option<Duration>,
    #[serde(deserialize_with = "size")]
    pub cut_connection_after: Option<u64>,
    pub nth: Option<NonZeroU64>,
    pub times: Option<u64>,
    pub probability: Option<f64>,
}

impl Rule {
    pub fn waits_for_exec(&self) -> bool {
        self.at_exec.is_some() || self.on_command.is_some()
    }

    fn problem(&self) -> Option<&'static str> {
        let has_trigger = self.after.is_some() || self.at_exit || self.waits_for_exec();
        let connection_faults = [
            self.refuse_connection,
            self.delay_connection.is_some(),
            self.cut_connection_after.is_some(),
        ];
        let connection_faults = connection_faults.into_iter().filter(|given| *given).count();
        let acts = self.terminate.is_some()
            || self
                .limits
                .is_some_and(|limits| limits != Imposed::default())
            || self.call.is_some()
            || self.host.is_some()
            || self.delay_start.or(self.delay_terminate).is_some()
            || self.drop_stream_after.is_some();
        let cores = self.limits.and_then(|limits| limits.cpu);
        Some(if self.call.is_some() != self.error.is_some() {
            "`call` and `error` go together: give both"
        } else if has_trigger && self.terminate.is_none() {
            "`after`, `at_exec`, `on_command` and `at_exit` say when to `terminate`: add that key"
        } else if self.at_exec.is_some() && self.on_command.is_some() {
            "give only one of `at_exec` and `on_command`"
        } else if connection_faults != usize::from(self.host.is_some()) {
            "`host` goes with one of `refuse_connection`, `delay_connection` and `cut_connection_after`"
        } else if self.terminate.is_some_and(Reason::precedes_start)
            && (self.waits_for_exec() || self.at_exit)
        {
            "this reason keeps the sandbox from starting, so no exec can trigger it: use `after`"
        } else if self
            .probability
            .is_some_and(|chance| !(0.0..=1.0).contains(&chance))
        {
            "`probability` is a number from 0 to 1"
        } else if cores.is_some_and(|cores| !CORES.contains(&cores)) {
            "`cpu` is a number of cores, from 0.01 to 1024"
        } else if !acts {
            "this rule does nothing: add terminate, limits, call, delay_start, delay_terminate, drop_stream_after or host"
        } else {
            return None;
        })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct File<R> {
    #[serde(default)]
    pub seed: i64,
    #[serde(default)]
    pub skip_waits: bool,
    #[serde(default = "Vec::new")]
    pub rule: Vec<R>,
}

/// Each rule comes with a line of text that shows it.
pub(super) fn parse(text: &str) -> Result<File<(Rule, String)>> {
    if text.len() > MAX_FILE_BYTES {
        return Err(Error::Invalid(
            "a file of fault rules is limited to 1 MiB".into(),
        ));
    }
    let at = |offset: usize, problem: &str| {
        let line = 1 + text
            .bytes()
            .take(offset)
            .filter(|byte| *byte == b'\n')
            .count();
        Error::Invalid(format!("line {line}: {problem}"))
    };
    let refuse =
        |error: toml::de::Error| at(error.span().map_or(0, |span| span.start), error.message());
    let file: File<toml::Spanned<Rule>> = toml::from_str(text).map_err(refuse)?;
    let shown: File<toml::Value> = toml::from_str(text).map_err(refuse)?;
    let rules =
        file.rule
            .into_iter()
            .zip(shown.rule)
            .map(|(rule, shown)| match rule.get_ref().problem() {
                Some(problem) => Err(at(rule.span().start, problem)),
                None => Ok((rule.into_inner(), shown.to_string())),
            });
    Ok(File {
        seed: file.seed,
        skip_waits: file.skip_waits,
        rule: rules.collect::<Result<_>>()?,
    })
}

fn word<'de, D: Deserializer<'de>, T: DeserializeOwned>(input: D) -> Result<Option<T>, D::Error> {
    T::deserialize(
        String::deserialize(input)?
            .to_ascii_lowercase()
            .into_deserializer(),
    )
    .map(Some)
}

fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    let text = String::deserialize(input).ok();
    let parsed = text.and_then(|text| humantime::parse_duration(&text.to_ascii_lowercase()).ok());
    parsed
        .map(Some)
        .ok_or_else(|| D::Error::custom("write a duration such as \"500ms\", \"30s\" or \"1h\""))
}

fn size<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    // A bare number would be bytes here and MiB in the SDK, so it is refused.
    let text = String::deserialize(input)
        .ok()
        .filter(|text| text.contains(char::is_alphabetic));
    match text.and_then(|text| text.parse().ok()) {
        Some(ByteSize(bytes)) if bytes > 0 => Ok(Some(bytes)),
        _ => Err(D::Error::custom(
            "write a size above zero, such as \"4KiB\" or \"256MiB\"",
        )),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_file_saved_on_windows_reads_like_a_clean_one() {
        let text = "\u{feff}seed = 7\r\n\r\n[[rule]]\r\nterminate = \"Preempted\"\r\nafter = \"2S\"\r\n\
                    limits = { memory = \"1mib\", cpu = 1 }\r\n";
        let File {
            seed, rule: rules, ..
        } = parse(text).unwrap();
        let rule = &rules[0].0;
        assert_eq!(
            (seed, rule.terminate, rule.after),
            (7, Some(Reason::Preempted), Some(Duration::from_secs(2)))
        );
        assert_eq!(
            rule.limits,
            Some(Imposed {
                memory: Some(1 << 20),
                cpu: Some(1.0),
                timeout: None
            })
        );
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (body, expected) in [
            (
                "termnate = \"preempted\"",
                "line 3: unknown field `termnate`",
            ),
            ("terminate = \"oom\"", "line 3: unknown variant `oom`"),
            ("delay_start = 5", "line 3: write a duration"),
            ("limits = { memory = 256 }", "line 3: write a size"),
            ("limits = { cpu = 0.009 }", "line 2: `cpu`"),
            ("limits = { cpu = 1025 }", "line 2: `cpu`"),
            ("call = \"exec\"", "line 2: `call` and `error`"),
            ("after = \"1s\"", "line 2: `after`"),
            (
                "delay_start = \"1s\"\nprobability = nan",
                "line 2: `probability`",
            ),
            (
                "terminate = \"start_failed\"\nat_exec = 1",
                "line 2: this reason",
            ),
            ("host = \"a\"", "line 2: `host`"),
            ("refuse_connection = true", "line 2: `host`"),
            ("delay_start = \"1s\"\nnth = 0", "line 4: invalid value"),
            ("", "line 2: this rule does nothing"),
        ] {
            let refusal = parse(&format!("seed = 1\n[[rule]]\n{body}\n"))
                .err()
                .unwrap()
                .to_string();
            assert!(refusal.starts_with(expected), "{refusal}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_value_is_taken_or_refused_with_a_line(
            key in "after|at_exec|on_command|delay_start|drop_stream_after|times|probability|match|limits",
            value in r#""[0-9a-zA-Z*\[. -]{0,24}"|-?[0-9]{1,22}|\{\}|\PC{0,8}"#,
        ) {
            match parse(&format!("[[rule]]\nterminate = \"timeout\"\n{key} = {value}")) {
                Ok(file) => prop_assert_eq!(file.rule.len(), 1),
                Err(error) => prop_assert!(error.to_string().starts_with("line ")),
            }
        }
    }
}
