//! Reads a Dockerfile into stages and instructions. Nothing here touches the disk or the network.

mod expand;
mod lines;

pub use expand::{Budget, Expander, Quoting, split_words};
pub use lines::Heredoc;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What is wrong with the text, in words for its author.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    fn during(self, place: impl std::fmt::Display) -> Self {
        Self(format!("{place}: {self}"))
    }
}

/// The largest Dockerfile, and the most that one word of it expands to.
pub const MAX_BYTES: usize = 4 << 20;
/// A heredoc counts as one too.
const MAX_INSTRUCTIONS: usize = 10_000;

#[derive(Clone, Debug)]
pub struct Dockerfile {
    /// The character that continues a line and escapes the next one.
    pub escape: char,
    /// The ARG lines before the first FROM.
    pub globals: Vec<Instruction>,
    pub stages: Vec<Stage>,
}

#[derive(Clone, Debug)]
pub struct Stage {
    pub from: Instruction,
    pub steps: Vec<Instruction>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Instruction {
    pub keyword: Keyword,
    /// The `--name=value` words before the arguments, with variables not yet expanded.
    pub flags: Vec<(String, String)>,
    pub arguments: String,
    pub heredocs: Vec<Heredoc>,
    /// Whether a string of its JSON list spans lines.
    pub continues_json_string: bool,
    /// The instruction as it was written, on one line.
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keyword {
    Add,
    Arg,
    Cmd,
    Copy,
    Entrypoint,
    Env,
    From,
    Run,
    Shell,
    User,
    Workdir,
    /// One that Modal's builder does not implement, and that leaves the files as they are.
    Skipped,
}

impl Keyword {
    fn parse(word: &str) -> Option<Self> {
        Some(match word.to_ascii_uppercase().as_str() {
            "ADD" => Self::Add,
            "ARG" => Self::Arg,
            "CMD" => Self::Cmd,
            "COPY" => Self::Copy,
            "ENTRYPOINT" => Self::Entrypoint,
            "ENV" => Self::Env,
            "FROM" => Self::From,
            "RUN" => Self::Run,
            "SHELL" => Self::Shell,
            "USER" => Self::User,
            "WORKDIR" => Self::Workdir,
            "EXPOSE" | "HEALTHCHECK" | "LABEL" | "MAINTAINER" | "ONBUILD" | "STOPSIGNAL"
            | "VOLUME" => Self::Skipped,
            _ => return None,
        })
    }

    fn flags(self) -> &'static [&'static str] {
        match self {
            Self::Add => &["checksum", "chmod", "chown", "exclude", "link", "unpack"],
            Self::Copy => &["chmod", "chown", "exclude", "from", "link", "parents"],
            Self::From => &["platform"],
            Self::Run => &["mount", "network"],
            _ => &[],
        }
    }
}

pub fn parse(text: &str) -> Result<Dockerfile> {
    if text.len() > MAX_BYTES {
        return Err(Error(
            "the Dockerfile is larger than the limit of 4 MiB".into(),
        ));
    }
    let mut lines = lines::Lines::new(text)?;
    let mut dockerfile = Dockerfile {
        escape: lines.escape,
        globals: Vec::new(),
        stages: Vec::new(),
    };
    let mut count = 0;
    while let Some(line) = lines.next_instruction() {
        let number = line.number;
        let added = instruction(line, &mut lines).and_then(|step| {
            count += 1 + step.heredocs.len();
            if count > MAX_INSTRUCTIONS {
                return Err(Error(format!(
                    "there are more than the limit of {MAX_INSTRUCTIONS} instructions"
                )));
            }
            dockerfile.add(step)
        });
        added.map_err(|error| error.during(format_args!("line {number} of the Dockerfile")))?;
    }
    match dockerfile.stages.is_empty() {
        true => Err(Error("the Dockerfile has no FROM line".into())),
        false => Ok(dockerfile),
    }
}

impl Dockerfile {
    pub fn instructions(&self) -> impl Iterator<Item = &Instruction> {
        let stages = self.stages.iter();
        (self.globals.iter()).chain(stages.flat_map(|it| [&it.from].into_iter().chain(&it.steps)))
    }

    fn add(&mut self, step: Instruction) -> Result<()> {
        match (step.keyword, self.stages.last_mut()) {
            (Keyword::From, _) => self.stages.push(Stage {
                from: step,
                steps: Vec::new(),
            }),
            (_, Some(stage)) => stage.steps.push(step),
            (Keyword::Arg, None) => self.globals.push(step),
            (_, None) => return Err(Error("only ARG may come before FROM".into())),
        }
        Ok(())
    }
}

fn instruction(line: lines::Joined, lines: &mut lines::Lines) -> Result<Instruction> {
    let text = &line.text;
    let (word, mut rest) = first_word(text);
    if text.contains('\0') {
        return Err(Error("it holds a NUL; save the file as UTF-8 text".into()));
    }
    if word.contains('\u{a0}') {
        return Err(Error("it has no-break spaces; use plain ones".into()));
    }
    let keyword = Keyword::parse(word).ok_or_else(|| {
        Error(format!(
            "{:?} is not an instruction; a command of several lines needs a backslash at the \
             end of each but the last",
            shorten(word)
        ))
    })?;
    let mut flags = Vec::new();
    while !keyword.flags().is_empty() && rest.starts_with("--") {
        let flag = split_words(rest, lines.escape).next().unwrap_or(rest);
        rest = rest[flag.len()..].trim_start();
        let (name, value) = flag[2..].split_once('=').unwrap_or((&flag[2..], "true"));
        let name = name.to_ascii_lowercase();
        if !keyword.flags().contains(&name.as_str()) {
            return Err(Error(format!(
                "{word} has no option {:?} here; its options are --{}",
                shorten(flag),
                keyword.flags().join(", --")
            )));
        }
        flags.push((name, value.to_owned()));
    }
    if rest.is_empty() && !matches!(keyword, Keyword::Cmd | Keyword::Entrypoint | Keyword::Run) {
        return Err(Error(format!("{word} needs an argument")));
    }
    let takes_heredocs = matches!(keyword, Keyword::Add | Keyword::Copy | Keyword::Run)
        || word.eq_ignore_ascii_case("ONBUILD");
    let heredocs = match takes_heredocs && json_list(rest).is_none() {
        true => lines.heredocs(rest)?,
        false => Vec::new(),
    };
    Ok(Instruction {
        keyword,
        flags,
        arguments: rest.to_owned(),
        heredocs,
        continues_json_string: line.breaks_a_string() && json_list(rest).is_some(),
        text: line.text,
    })
}

impl Instruction {
    /// The arguments, if they are written as a JSON list of strings.
    pub fn json(&self) -> Option<Vec<String>> {
        json_list(&self.arguments)
    }

    pub fn flag_values(&self, name: &'static str) -> impl Iterator<Item = &str> {
        self.flags
            .iter()
            .filter(move |flag| flag.0 == name)
            .map(|flag| &*flag.1)
    }

    pub fn flag(&self, name: &'static str) -> Option<&str> {
        self.flag_values(name).last()
    }
}

fn json_list(text: &str) -> Option<Vec<String>> {
    serde_json::from_str(text).ok()
}

pub fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once([' ', '\t']).unwrap_or((text, ""));
    (word, rest.trim_start())
}

/// The start of a text, for a message.
pub fn shorten(text: &str) -> String {
    match text.char_indices().nth(100) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

#[cfg(test)]
mod tests;
