//! Which records to list or count.

use rusqlite::types::Value;

use crate::ids::{AppId, SandboxId};
use crate::tags::Tags;

/// It stops at a record's first match. `number IN (…)` would first gather all matches of all records.
const HAS_COMMAND: &str =
    r"EXISTS (SELECT 1 FROM record_commands WHERE record = number AND text LIKE ? ESCAPE '\')";

/// A record must meet every part that is set. Parts of a text are found in any ASCII letter case.
#[derive(Debug, Default, Clone)]
pub struct RecordFilter {
    /// A sandbox's id, its task's, or its name.
    pub sandbox: Option<String>,
    pub daemon: Option<String>,
    pub other_daemons_than: Option<String>,
    pub app_id: Option<AppId>,
    pub app_name: Option<String>,
    pub name: Option<String>,
    pub tags: Tags,
    /// The function's container that created it.
    pub parent: Option<SandboxId>,
    /// Part of the first 256 characters of its main process or of a command.
    pub command: Option<String>,
    /// Part of its id, its name, its app's name, a tag (as `NAME=VALUE`) or a command.
    pub text: Option<String>,
    /// A termination reason, or the phase of one that has not ended.
    pub state: Option<String>,
    pub running_only: bool,
    pub ended_only: bool,
    pub failed_only: bool,
    /// Those that failed, were denied a connection, or ran a function that raised.
    pub troubled_only: bool,
    /// Otherwise a build step is found only by its id.
    pub with_running_build_steps: bool,
    pub created_before: Option<f64>,
    /// The rows that a [`Survey`](super::Survey) has picked.
    pub numbers: Option<Vec<i64>>,
    pub limit: Option<u32>,
}

impl RecordFilter {
    /// Whether it asks for anything that changes while a sandbox runs, other than its end.
    pub(crate) fn reads_what_changes(&self) -> bool {
        let texts = [
            &self.sandbox,
            &self.name,
            &self.command,
            &self.text,
            &self.state,
        ];
        texts.iter().any(|text| text.is_some())
            || !self.tags.is_empty()
            || self.failed_only
            || self.troubled_only
    }

    /// Without the parts that [`Survey::resolve`](super::Survey::resolve) applies.
    pub(super) fn scope(&self) -> Self {
        Self {
            state: None,
            running_only: false,
            ended_only: false,
            failed_only: false,
            troubled_only: false,
            created_before: None,
            limit: None,
            ..self.clone()
        }
    }

    /// A condition on the table `records`, and the values of its parameters.
    pub(super) fn to_sql(&self) -> (String, Vec<Value>) {
        let (mut clause, mut values) = (String::from("TRUE"), Vec::new());
        let mut require = |condition: &str, given: &[&str]| {
            clause += &format!(" AND ({condition})");
            values.extend(given.iter().map(|text| Value::Text((*text).to_owned())));
        };
        let hides_build_steps =
            !self.with_running_build_steps && self.sandbox.is_none() && self.numbers.is_none();
        for (condition, applies) in [
            ("NOT ended", self.running_only),
            ("ended", self.ended_only),
            ("failed", self.failed_only),
            ("failed OR denied OR raised", self.troubled_only),
            ("role != 'build_step'", hides_build_steps),
            (
                "role != 'build_step' OR NOT ended",
                self.with_running_build_steps,
            ),
        ] {
            if applies {
                require(condition, &[]);
            }
        }
        for (condition, value) in [
            ("daemon = ?", self.daemon.as_deref()),
            ("daemon != ?", self.other_daemons_than.as_deref()),
            ("app_id = ?", self.app_id.as_deref()),
            ("app = ?", self.app_name.as_deref()),
            ("name = ?", self.name.as_deref()),
            ("parent_id = ?", self.parent.as_deref()),
            ("state = ?", self.state.as_deref()),
        ] {
            if let Some(value) = value {
                require(condition, &[value]);
            }
        }
        if let Some(sandbox) = &self.sandbox {
            require("id = ? OR name = ?", &[&SandboxId::parse(sandbox), sandbox]);
        }
        if let Some(numbers) = &self.numbers {
            let list = serde_json::Value::from(&numbers[..]).to_string();
            require("number IN (SELECT value FROM json_each(?))", &[&list]);
        }
        for (name, value) in &self.tags {
            require("instr(tags, ?)", &[&tag_line(name, value)]);
        }
        if let Some(part) = &self.command {
            require(HAS_COMMAND, &[&containing(part)]);
        }
        if let Some(part) = &self.text {
            let columns =
                ["id", "name", "app", "tags"].map(|it| format!(r"{it} LIKE ? ESCAPE '\'"));
            let anywhere = format!("{} OR {HAS_COMMAND}", columns.join(" OR "));
            require(&anywhere, &[containing(part).as_str(); 5]);
        }
        if let Some(before) = self.created_before {
            clause += " AND created_at < ?";
            values.push(before.into());
        }
        (clause, values)
    }
}

/// One tag, as the column `tags` holds it.
pub(super) fn tag_line(name: &str, value: &str) -> String {
    format!("\n{name}={value}\n")
}

/// A LIKE pattern in which the user's text has no wildcards. SQLite refuses a very long pattern.
fn containing(part: &str) -> String {
    let part = format!("{part:.1000}");
    let literal = part.replace('\\', r"\\").replace('%', r"\%");
    format!("%{}%", literal.replace('_', r"\_"))
}
