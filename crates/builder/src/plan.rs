//! Which stages a Dockerfile's last one needs, and which images from outside.

use std::collections::BTreeMap;

use sandlot_content::{Error, Result};
use sandlot_dockerfile::{
    Budget, Dockerfile, Expander, Instruction, Keyword, Quoting, split_words,
};
use sandlot_image::{ARCHITECTURE, check_platform};

/// Where a FROM or a `--from` takes its files.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Scratch,
    Stage(usize),
    Image(String),
}

pub struct Plan {
    pub dockerfile: Dockerfile,
    /// The ARG values that FROM lines see.
    pub globals: BTreeMap<String, String>,
    /// For each stage, its base, or `None` if the last stage does not depend on it.
    pub bases: Vec<Option<Source>>,
    /// The outside images, with the FROM of the first needed stage first.
    pub images: Vec<String>,
    /// For every expansion of the build.
    pub budget: Budget,
    stage_names: Vec<Option<String>>,
}

impl Plan {
    pub fn new(text: &str, build_args: &BTreeMap<String, String>) -> Result<Self> {
        let dockerfile = sandlot_dockerfile::parse(text).map_err(Error::invalid)?;
        let mut plan = Self {
            globals: platform_arguments(),
            bases: vec![None; dockerfile.stages.len()],
            images: Vec::new(),
            budget: Budget::default(),
            stage_names: Vec::new(),
            dockerfile,
        };
        for step in &plan.dockerfile.globals {
            for word in split_words(&step.arguments, plan.dockerfile.escape) {
                let (name, default) = word
                    .split_once('=')
                    .map_or((word, None), |(n, d)| (n, Some(d)));
                let default = default.map(|default| plan.expand(default)).transpose()?;
                if let Some(value) = build_args.get(name).cloned().or(default) {
                    plan.globals.insert(name.to_owned(), value);
                }
            }
        }
        for stage in &plan.dockerfile.stages {
            let name = match stage.from.arguments.split_whitespace().collect::<Vec<_>>()[..] {
                [_] => None,
                [_, word, name] if word.eq_ignore_ascii_case("as") => Some(name.to_lowercase()),
                _ => {
                    return Err(in_step(
                        &stage.from,
                        Error::Invalid("write FROM IMAGE [AS NAME]".into()),
                    ));
                }
            };
            plan.stage_names.push(name);
        }
        plan.trace()?;
        Ok(plan)
    }

    /// A stage can only use earlier ones, so one pass from the end finds all that are needed.
    fn trace(&mut self) -> Result<()> {
        let mut needed = vec![false; self.bases.len()];
        needed[self.bases.len() - 1] = true;
        let mut images = Vec::new();
        for (index, stage) in self.dockerfile.stages.iter().enumerate().rev() {
            if !needed[index] {
                continue;
            }
            let mut sources = Vec::new();
            for step in &stage.steps {
                for name in names_used(step) {
                    sources.push(
                        self.source(name, index)
                            .map_err(|error| in_step(step, error))?,
                    );
                }
            }
            let base = self
                .base(&stage.from, index)
                .map_err(|error| in_step(&stage.from, error))?;
            for source in sources.into_iter().chain([base.clone()]) {
                match source {
                    Source::Stage(earlier) => needed[earlier] = true,
                    Source::Image(name) => images.push(name),
                    Source::Scratch => {}
                }
            }
            self.bases[index] = Some(base);
        }
        let mut seen = std::collections::HashSet::new();
        self.images = images
            .into_iter()
            .rev()
            .filter(|name| seen.insert(name.clone()))
            .collect();
        Ok(())
    }

    fn base(&self, from: &Instruction, stage: usize) -> Result<Source> {
        if let Some(platform) = from.flag("platform") {
            check_platform(&self.expand(platform)?)?;
        }
        self.source(sandlot_dockerfile::first_word(&from.arguments).0, stage)
    }

    /// What a name means in the stage with this index.
    pub fn source(&self, name: &str, stage: usize) -> Result<Source> {
        let name = self.expand(name)?;
        let lower = Some(name.to_lowercase());
        let earlier = self.stage_names[..stage]
            .iter()
            .rposition(|known| *known == lower);
        match earlier.or(name.parse().ok()) {
            Some(index) if index < stage => Ok(Source::Stage(index)),
            Some(index) => Err(Error::Invalid(format!(
                "stage {index} does not come before this one"
            ))),
            None if name.eq_ignore_ascii_case("scratch") => Ok(Source::Scratch),
            None => Ok(Source::Image(name)),
        }
    }

    fn expand(&self, word: &str) -> Result<String> {
        let expander = Expander {
            escape: self.dockerfile.escape,
            budget: &self.budget,
            variable: &|name| self.globals.get(name).cloned(),
        };
        expander.expand(word, Quoting::Word).map_err(Error::invalid)
    }
}

/// The stages and images that a step takes files from.
fn names_used(step: &Instruction) -> Vec<&str> {
    match step.keyword {
        Keyword::Copy => step.flag("from").into_iter().collect(),
        Keyword::Run => step
            .flag_values("mount")
            .filter_map(|m| mount_option(m, &["from"]))
            .collect(),
        _ => Vec::new(),
    }
}

/// One of the comma-separated options of `RUN --mount`, under any of its names.
pub fn mount_option<'a>(mount: &'a str, names: &[&str]) -> Option<&'a str> {
    // As in CSV, quotes may enclose a whole option, and a shell's quotes all of them.
    let unquoted = |text: &'a str| {
        text.strip_prefix('"')
            .and_then(|it| it.strip_suffix('"'))
            .unwrap_or(text)
    };
    let options = unquoted(mount).split(',').map(unquoted);
    let mut options = options.filter_map(|option| option.split_once('='));
    let named = |name: &str| names.iter().any(|known| known.eq_ignore_ascii_case(name));
    options
        .rfind(|option| named(option.0))
        .map(|option| option.1)
}

pub fn in_step(step: &Instruction, error: Error) -> Error {
    let text = &step.text[..step.text.floor_char_boundary(2000)];
    error.during(format_args!(
        "`{}` failed",
        text.replace(char::is_control, " ")
    ))
}

fn platform_arguments() -> BTreeMap<String, String> {
    let platform = format!("linux/{ARCHITECTURE}");
    let values = [
        ("PLATFORM", &*platform),
        ("OS", "linux"),
        ("ARCH", ARCHITECTURE),
        ("VARIANT", ""),
    ];
    let named = |side| values.map(|(name, value)| (format!("{side}{name}"), value.to_owned()));
    ["BUILD", "TARGET"].into_iter().flat_map(named).collect()
}
