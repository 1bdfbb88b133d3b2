//! Carries out a Dockerfile's stages, one instruction after the other.

use std::collections::BTreeMap;

use sandlot_dockerfile::{Expander, Instruction, Keyword, Quoting, first_word, split_words};
use sandlot_tree::{Dialect, Request};
use tokio::sync::OnceCell;

use super::plan::{Plan, Source, in_step};
use super::{BuildRequest, CONTEXT};
use crate::image::check_variable_count;
use crate::progress::BuildLog;
use crate::{Error, Image, Images, Layers, MountFile, Result};

/// Bounds the memory that a Dockerfile's variables take.
const MAX_VARIABLE_BYTES: usize = 8 << 20;

/// What all the stages of a build share.
pub struct Builder<'a> {
    pub images: &'a Images,
    pub request: &'a BuildRequest,
    pub log: &'a BuildLog,
    plan: &'a Plan,
    sources: &'a BTreeMap<String, Image>,
    context: OnceCell<Layers>,
    /// The stages so far, with their ARG values.
    built: Vec<Option<(Image, BTreeMap<String, String>)>>,
}

pub struct Stage<'a> {
    pub builder: &'a Builder<'a>,
    pub image: Image,
    pub arguments: BTreeMap<String, String>,
    /// Docker drops a base image's CMD when ENTRYPOINT is set.
    inherits_cmd: bool,
}

/// Builds the last stage. The result's new layers are drafts until it is committed.
pub async fn build(
    images: &Images,
    request: &BuildRequest,
    plan: &Plan,
    sources: &BTreeMap<String, Image>,
    log: &BuildLog,
) -> Result<Image> {
    let mut builder = Builder {
        images,
        request,
        log,
        plan,
        sources,
        context: OnceCell::new(),
        built: Vec::new(),
    };
    for (stage, base) in plan.dockerfile.stages.iter().zip(&plan.bases) {
        let built = match base {
            Some(base) => Some(builder.stage(stage, base).await?),
            None => None,
        };
        builder.built.push(built);
    }
    let mut image = builder.image(&Source::Stage(builder.built.len() - 1));
    image.stand_ins = sources
        .values()
        .flat_map(|source| source.stand_ins.clone())
        .collect();
    image.stand_ins.sort();
    image.stand_ins.dedup();
    image.scope = sources.values().find_map(|source| source.scope.clone());
    Ok(image)
}

impl Builder<'_> {
    async fn stage(
        &self,
        stage: &sandlot_dockerfile::Stage,
        base: &Source,
    ) -> Result<(Image, BTreeMap<String, String>)> {
        self.log.line(&format!("=> {}", stage.from.text));
        let mut state = Stage {
            builder: self,
            image: self.image(base),
            arguments: match base {
                Source::Stage(index) => self.built[*index]
                    .clone()
                    .map(|built| built.1)
                    .unwrap_or_default(),
                _ => BTreeMap::new(),
            },
            // The SDK's chained calls read as the lines of one Dockerfile.
            inherits_cmd: !matches!(base, Source::Image(name) if self.request.bases.contains_key(name)),
        };
        for step in &stage.steps {
            state
                .step(step)
                .await
                .map_err(|error| in_step(step, error))?;
            state.image.held = self.images.flatten(state.image.held).await?;
        }
        Ok((state.image, state.arguments))
    }

    fn image(&self, source: &Source) -> Image {
        let image = match source {
            Source::Scratch => None,
            Source::Stage(index) => self.built[*index].as_ref().map(|built| &built.0),
            Source::Image(name) => self.sources.get(name),
        };
        image
            .cloned()
            .unwrap_or_else(|| Image::unrecorded(Layers::default()))
    }

    /// The files of the stage or image that `--from` names, or else those of the context.
    pub async fn files_from(&self, name: Option<&str>) -> Result<Layers> {
        match name {
            Some(name) => Ok(self.image(&self.plan.source(name, self.built.len())?).held),
            None => self
                .context
                .get_or_try_init(|| self.open_context())
                .await
                .cloned(),
        }
    }

    async fn open_context(&self) -> Result<Layers> {
        let (mut context, mut mounts) = match self.sources.get(CONTEXT) {
            Some(stand_in) => (stand_in.held.clone(), Vec::new()),
            None => (
                Layers::default(),
                Vec::from_iter(self.request.context_mount.clone()),
            ),
        };
        let mut files = Vec::new();
        for (path, data) in &self.request.context_files {
            files.push(MountFile {
                path: path.clone(),
                hash: self.images.put_file(data.clone()).await?,
                mode: 0o644,
            });
        }
        if !files.is_empty() {
            mounts.push(self.images.create_mount(files).await?);
        }
        context.extend(&self.images.mounts_over(&context, &mounts).await?);
        Ok(context)
    }
}

impl Stage<'_> {
    async fn step(&mut self, step: &Instruction) -> Result<()> {
        let log = self.builder.log;
        log.line(&format!("=> {}", step.text));
        match step.keyword {
            Keyword::Run => self.run(step).await?,
            Keyword::Copy | Keyword::Add => self.copy(step).await?,
            Keyword::Workdir => self.workdir(step).await?,
            Keyword::Arg => self.argument(step)?,
            Keyword::Env => self.env(step)?,
            Keyword::Cmd => {
                self.image.config.cmd = self.command(step);
                self.inherits_cmd = false;
            }
            Keyword::Entrypoint => {
                self.image.config.entrypoint = self.command(step);
                if self.inherits_cmd {
                    self.image.config.cmd.clear();
                }
            }
            Keyword::Shell => {
                let shell = step.json().filter(|shell| !shell.is_empty());
                let example = r#"SHELL takes a JSON list, such as ["/bin/bash", "-c"]"#;
                self.image.config.shell = shell.ok_or_else(|| Error::Invalid(example.into()))?;
            }
            Keyword::User => log.line("Skipped: on Modal, everything runs as root."),
            Keyword::Skipped | Keyword::From => {
                log.line("Skipped: Modal's builder does not implement this instruction.");
            }
        }
        Ok(())
    }

    fn check_variables(&self) -> Result<()> {
        let env = &self.image.config.env;
        check_variable_count(env.len() + self.arguments.len())?;
        let variables = env.iter().map(|(name, value)| (name, value));
        let bytes: usize = variables
            .chain(&self.arguments)
            .map(|(name, value)| name.len() + value.len())
            .sum();
        match bytes > MAX_VARIABLE_BYTES {
            true => Err(Error::Invalid(
                "the variables pass the limit of 8 MiB".into(),
            )),
            false => Ok(()),
        }
    }

    /// Warns that a build which passes here may fail there.
    pub fn beyond_modal(&self, what: &str) {
        self.builder
            .log
            .line(&format!("Note: Modal's builder does not support {what}."));
    }

    pub fn expand_as(&self, text: &str, quoting: Quoting) -> Result<String> {
        let expander = Expander {
            escape: self.escape(),
            budget: &self.builder.plan.budget,
            variable: &|name| {
                let argument = || self.arguments.get(name).map(String::as_str);
                self.image
                    .config
                    .variable(name)
                    .or_else(argument)
                    .map(str::to_owned)
            },
        };
        Ok(expander.expand(text, quoting)?)
    }

    pub fn expand(&self, word: &str) -> Result<String> {
        self.expand_as(word, Quoting::Word)
    }

    pub fn escape(&self) -> char {
        self.builder.plan.dockerfile.escape
    }

    /// A path from the working directory. One that names a directory keeps a trailing slash.
    pub fn absolute(&self, path: &str) -> String {
        let workdir = self
            .image
            .config
            .workdir
            .as_deref()
            .filter(|_| !path.starts_with('/'));
        let mut parts = Vec::new();
        for part in workdir.unwrap_or("").split('/').chain(path.split('/')) {
            match part {
                "" | "." => {}
                ".." => _ = parts.pop(),
                name => parts.push(name),
            }
        }
        if matches!(path.rsplit('/').next(), Some("" | "." | "..")) {
            parts.push("");
        }
        format!("/{}", parts.join("/"))
    }

    pub fn in_shell(&self, command: String) -> Vec<String> {
        match &self.image.config.shell[..] {
            [] => vec!["/bin/sh".into(), "-c".into(), command],
            shell => [shell, &[command]].concat(),
        }
    }

    fn command(&self, step: &Instruction) -> Vec<String> {
        match step.json() {
            Some(argv) => argv,
            None if step.arguments.is_empty() => Vec::new(),
            None => self.in_shell(step.arguments.clone()),
        }
    }

    fn argument(&mut self, step: &Instruction) -> Result<()> {
        for word in split_words(&step.arguments, self.escape()) {
            let (name, default) = match word.split_once('=') {
                Some((name, default)) => (name, Some(self.expand(default)?)),
                None => (word, self.builder.plan.globals.get(word).cloned()),
            };
            if let Some(value) = self
                .builder
                .request
                .build_args
                .get(name)
                .cloned()
                .or(default)
            {
                self.arguments.insert(name.to_owned(), value);
            }
        }
        self.check_variables()
    }

    fn env(&mut self, step: &Instruction) -> Result<()> {
        let pairs = match first_word(&step.arguments) {
            (name, value) if !name.contains('=') && !value.is_empty() => Some(vec![(name, value)]),
            _ => split_words(&step.arguments, self.escape())
                .map(|w| w.split_once('='))
                .collect(),
        };
        let malformed =
            || Error::Invalid("write ENV NAME=VALUE, and quote a value with spaces".into());
        let pairs = pairs.ok_or_else(malformed)?;
        check_variable_count(pairs.len())?;
        // Every value sees the variables as they were before this line.
        let mut expanded = Vec::new();
        for (name, value) in pairs {
            let (name, value) = (
                self.expand(name)?,
                self.expand_as(value, Quoting::EnvValue)?,
            );
            if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
                return Err(malformed());
            }
            expanded.push((name, value));
        }
        if has_operator(&step.arguments) {
            self.beyond_modal("forms such as ${NAME:-default} in ENV");
        }
        for (name, value) in expanded {
            self.image.config.set_variable(name, value);
        }
        self.check_variables()
    }

    async fn workdir(&mut self, step: &Instruction) -> Result<()> {
        let mut workdir = self.absolute(&self.expand(&step.arguments)?);
        workdir.truncate(workdir.trim_end_matches('/').len().max(1));
        let create = |target| Request::Unpack {
            target,
            dialect: Dialect::Native,
            under: workdir.clone(),
        };
        self.builder
            .images
            .push_job(&mut self.image.held, create)
            .await?;
        self.image.config.workdir = Some(workdir);
        Ok(())
    }
}

/// Whether any `${...}` holds more than a name.
fn has_operator(text: &str) -> bool {
    let in_name = |c: char| c.is_alphanumeric() || c == '_';
    let mut braced = text.split("${").skip(1);
    braced.any(|rest| !rest.trim_start_matches(in_name).starts_with('}'))
}
