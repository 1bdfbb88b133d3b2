//! Carries out a Dockerfile's stages, one instruction after the other.

use std::collections::BTreeMap;

use sandlot_content::{Error, MountFile, Result};
use sandlot_dockerfile::{Expander, Instruction, Keyword, Quoting, first_word, split_words};
use sandlot_image::{BuildLog, Image, ImageConfig, LayerStore, Layers, check_variable_count};
use sandlot_tree::{Dialect, Request};
use tokio::sync::OnceCell;

use crate::build::{Build, CONTEXT};
use crate::plan::{Source, in_step};
use crate::{Author, copy, differences, run};

/// Bounds the memory that a Dockerfile's variables take.
const MAX_VARIABLE_BYTES: usize = 8 << 20;

/// What a stage has made so far. Its new layers are drafts until it is committed.
#[derive(Clone)]
pub struct Built {
    pub layers: Layers,
    pub config: ImageConfig,
    /// The values of its ARG lines.
    pub arguments: BTreeMap<String, String>,
    /// The image that its chain of builds starts from.
    pub root: Option<String>,
}

impl From<&Image> for Built {
    fn from(image: &Image) -> Self {
        Self {
            layers: image.held.clone(),
            config: image.config.clone(),
            arguments: BTreeMap::new(),
            root: image.root(),
        }
    }
}

/// What all the stages of a build share.
pub struct Stages<'a> {
    pub build: &'a Build,
    pub image_id: &'a str,
    pub log: &'a BuildLog,
    sources: &'a BTreeMap<String, Image>,
    context: OnceCell<Layers>,
    /// The stages so far. One that the last does not need is `None`.
    built: Vec<Option<Built>>,
}

impl<'a> Stages<'a> {
    pub fn new(
        build: &'a Build,
        image_id: &'a str,
        sources: &'a BTreeMap<String, Image>,
        log: &'a BuildLog,
    ) -> Self {
        Self {
            build,
            image_id,
            log,
            sources,
            context: OnceCell::new(),
            built: Vec::new(),
        }
    }

    pub fn store(&self) -> &'a LayerStore {
        self.build.services.images.layers()
    }

    /// Builds the last stage, and then runs the request's function.
    pub async fn build(mut self) -> Result<Built> {
        let plan = &self.build.plan;
        for (stage, base) in plan.dockerfile.stages.iter().zip(&plan.bases) {
            let built = match base {
                Some(base) => Some(self.stage(stage, base).await?),
                None => None,
            };
            self.built.push(built);
        }
        let mut last = self.start_from(&Source::Stage(self.built.len() - 1));
        if let Some(function) = &self.build.request.function {
            run::run_function(&mut last, function).await?;
        }
        Ok(last.image)
    }

    async fn stage(&self, stage: &sandlot_dockerfile::Stage, base: &Source) -> Result<Built> {
        self.log.line(&format!("=> {}", stage.from.text));
        let mut state = self.start_from(base);
        for step in &stage.steps {
            (state.step(step).await).map_err(|error| in_step(step, error))?;
            state.image.layers = self.store().flatten(state.image.layers).await?;
        }
        Ok(state.image)
    }

    fn start_from(&self, source: &Source) -> Stage<'_> {
        let image = match source {
            Source::Scratch => None,
            Source::Stage(index) => self.built[*index].clone(),
            Source::Image(name) => self.sources.get(name).map(Built::from),
        };
        let config = ImageConfig::default().with_default_path();
        let bases = &self.build.request.bases;
        Stage {
            stages: self,
            image: image
                .unwrap_or_else(|| Built::from(&Image::unrecorded(Layers::default(), config))),
            // The SDK's chained calls read as the lines of one Dockerfile.
            inherits_cmd: !matches!(source, Source::Image(name) if bases.contains_key(name)),
        }
    }

    /// The files of the stage or image that `--from` names, or else those of the context.
    pub async fn files_from(&self, name: Option<&str>) -> Result<Layers> {
        let Some(name) = name else {
            return self
                .context
                .get_or_try_init(|| self.open_context())
                .await
                .cloned();
        };
        Ok(self
            .start_from(&self.build.plan.source(name, self.built.len())?)
            .image
            .layers)
    }

    async fn open_context(&self) -> Result<Layers> {
        let (images, request) = (&self.build.services.images, &self.build.request);
        let (mut context, mut mounts) = match self.sources.get(CONTEXT) {
            Some(stand_in) => (stand_in.held.clone(), Vec::new()),
            None => (
                Layers::default(),
                Vec::from_iter(request.context_mount.clone()),
            ),
        };
        let (content, mut files) = (images.catalog().content(), Vec::new());
        for (path, data) in &request.context_files {
            files.push(MountFile {
                path: path.clone(),
                hash: content.uploads.put_file(data.clone()).await?,
                mode: 0o644,
            });
        }
        if !files.is_empty() {
            mounts.push(content.mounts.create(files).await?);
        }
        context.extend(&images.mount_layers(&context, &mounts).await?);
        Ok(context)
    }
}

pub struct Stage<'a> {
    pub stages: &'a Stages<'a>,
    pub image: Built,
    /// Docker drops a base image's CMD when ENTRYPOINT is set.
    inherits_cmd: bool,
}

impl Stage<'_> {
    async fn step(&mut self, step: &Instruction) -> Result<()> {
        let log = self.stages.log;
        log.line(&format!("=> {}", step.text));
        if let Some((_, form)) = differences::of(step, self.escape())
            && self.stages.build.request.author == Author::User
        {
            log.line(&format!("Note: Modal's builder does not support {form}."));
        }
        match step.keyword {
            Keyword::Run => run::run(self, step).await?,
            Keyword::Copy | Keyword::Add => copy::copy(self, step).await?,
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
        check_variable_count(env.len() + self.image.arguments.len())?;
        let variables = env.iter().map(|(name, value)| (name, value));
        let bytes: usize = variables
            .chain(&self.image.arguments)
            .map(|(name, value)| name.len() + value.len())
            .sum();
        match bytes > MAX_VARIABLE_BYTES {
            true => Err(Error::Invalid(
                "the variables pass the limit of 8 MiB".into(),
            )),
            false => Ok(()),
        }
    }

    pub fn expand_as(&self, text: &str, quoting: Quoting) -> Result<String> {
        let expander = Expander {
            escape: self.escape(),
            budget: &self.stages.build.plan.budget,
            variable: &|name| {
                let argument = || self.image.arguments.get(name).map(String::as_str);
                self.image
                    .config
                    .variable(name)
                    .or_else(argument)
                    .map(str::to_owned)
            },
        };
        expander.expand(text, quoting).map_err(Error::invalid)
    }

    pub fn expand(&self, word: &str) -> Result<String> {
        self.expand_as(word, Quoting::Word)
    }

    pub fn escape(&self) -> char {
        self.stages.build.plan.dockerfile.escape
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
                None => (word, self.stages.build.plan.globals.get(word).cloned()),
            };
            if let Some(value) = self
                .stages
                .build
                .request
                .build_args
                .get(name)
                .cloned()
                .or(default)
            {
                self.image.arguments.insert(name.to_owned(), value);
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
        self.stages
            .store()
            .push_job(&mut self.image.layers, create)
            .await?;
        self.image.config.workdir = Some(workdir);
        Ok(())
    }
}
