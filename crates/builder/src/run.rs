//! RUN: one container for each step, whose upper directory becomes the layer.

use std::collections::BTreeMap;

use sandlot_content::{Error, Result};
use sandlot_dockerfile::{Instruction, first_word, shorten};
use sandlot_image::{Image, Layers, tell_stderr};
use sandlot_tree::{CopySpec, Request};

use crate::copy::{CONTEXT_NOTE, in_context, read_start};
use crate::plan::mount_option;
use crate::stage::Stage;
use crate::{FunctionStep, Step, StepEnd, StepMount, StepResults, StepRunner};

/// Where a heredoc that starts with `#!` is put.
const SCRIPT_PATH: &str = "/.sandlot-script";
/// Build arguments that need no ARG line, in upper or lower case.
const PROXY_ARGUMENTS: [&str; 5] = [
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "FTP_PROXY",
    "NO_PROXY",
    "ALL_PROXY",
];

pub async fn run(stage: &mut Stage<'_>, instruction: &Instruction) -> Result<()> {
    let mut step = new_step(stage, shorten(&instruction.text));
    step.has_network = match instruction.flag("network") {
        None | Some("default") => true,
        Some("none") => false,
        Some(other) => {
            return Err(Error::Unsupported(format!(
                "--network={other} is not supported; use default or none"
            )));
        }
    };
    let mut mounted = Vec::new();
    for options in instruction.flag_values("mount") {
        mounted.push(mount(stage, options, &mut step).await?);
    }
    step.argv = argv(stage, instruction, &mut step)?;
    let runner = stage.stages.build.runner.clone();
    perform(stage, step, &*runner).await
}

pub async fn run_function(stage: &mut Stage<'_>, function: &FunctionStep) -> Result<()> {
    let title = format!("run_function({})", shorten(&function.name));
    stage.stages.log.line(&format!("=> {title}"));
    let step = new_step(stage, title.clone());
    let performed = perform(stage, step, &*function.runner).await;
    performed.map_err(|error| error.during(format_args!("`{title}` failed")))
}

fn new_step(stage: &Stage, title: String) -> Step {
    let (request, image) = (&stage.stages.build.request, &stage.image);
    let is_proxy = |name: &str| (PROXY_ARGUMENTS.iter()).any(|it| it.eq_ignore_ascii_case(name));
    let mut env = BTreeMap::from([("HOME".to_owned(), "/root".to_owned())]);
    env.extend(
        request
            .build_args
            .clone()
            .into_iter()
            .filter(|pair| is_proxy(&pair.0)),
    );
    env.extend(image.arguments.clone());
    env.extend(image.config.env.clone());
    env.extend(request.secrets.clone());
    Step {
        image_id: stage.stages.image_id.to_owned(),
        title,
        author: request.author,
        image: Image::unrecorded(image.layers.clone(), image.config.clone()),
        extra_layers: Vec::new(),
        mounts: Vec::new(),
        files: Vec::new(),
        argv: Vec::new(),
        env,
        workdir: image.config.workdir.clone().unwrap_or("/".into()),
        has_network: true,
    }
}

async fn perform(stage: &mut Stage<'_>, step: Step, runner: &dyn StepRunner) -> Result<()> {
    let (build, log) = (stage.stages.build, stage.stages.log);
    let results = StepResults {
        log: log.clone(),
        mask: build.request.mask.clone(),
        longest_secret: build
            .request
            .secrets
            .values()
            .map(String::len)
            .max()
            .unwrap_or(0),
        store: stage.stages.store().clone(),
        layers: stage.image.layers.clone().into(),
        tail: Default::default(),
    };
    tell_stderr(&format!("building: {}", step.title));
    let StepEnd::Failed(cause) = runner.run(step, &results).await? else {
        stage.image.layers = results.layers.into_inner();
        return Ok(());
    };
    let offline = match build.services.config.offline && !build.services.network.is_replaying() {
        true => " (with --offline, build steps have no network)",
        false => "",
    };
    Err(Error::Failed(match results.tail.into_inner() {
        tail if tail.is_empty() => format!("{cause}{offline}, with no output"),
        tail => format!("{cause}{offline}. Its last output:\n{tail}"),
    }))
}

fn argv(stage: &Stage, instruction: &Instruction, step: &mut Step) -> Result<Vec<String>> {
    if let Some(argv) = instruction.json() {
        return match argv.is_empty() {
            true => Err(Error::Invalid("RUN needs a command".into())),
            false => Ok(argv),
        };
    }
    let mut command = instruction.arguments.clone();
    match &instruction.heredocs[..] {
        [script] if script.marker == (0..command.len()) => command.clone_from(&script.body),
        heredocs => command.extend(heredocs.iter().map(|h| format!("\n{}{}", h.body, h.name))),
    }
    let shebang = command
        .strip_prefix("#!")
        .and_then(|rest| rest.lines().next());
    let Some((interpreter, option)) = shebang.map(|line| first_word(line.trim())) else {
        return Ok(stage.in_shell(command));
    };
    step.files
        .push((SCRIPT_PATH.into(), command.clone().into()));
    let argv = [interpreter, option, SCRIPT_PATH].into_iter();
    Ok(argv
        .filter(|word| !word.is_empty())
        .map(str::to_owned)
        .collect())
}

/// Adds one `--mount` to the step. The layers that it returns must outlive the step.
async fn mount(stage: &Stage<'_>, options: &str, step: &mut Step) -> Result<Layers> {
    let option = |names| {
        mount_option(options, names)
            .map(|it| stage.expand(it))
            .transpose()
    };
    let number = |name, radix, default| {
        let Some(text) = option(name)? else {
            return Ok(default);
        };
        u32::from_str_radix(&text, radix).map_err(|_| {
            Error::Invalid(format!(
                "--mount takes a number for {}, not {text:.50?}",
                name[0]
            ))
        })
    };
    let kind = option(&["type"])?
        .unwrap_or("bind".into())
        .to_ascii_lowercase();
    if !["bind", "cache", "tmpfs"].contains(&&*kind) {
        return Err(Error::Unsupported(format!(
            "--mount=type={kind} is not supported; pass secrets= to the image's method, and \
             read them as variables"
        )));
    }
    let target = option(&["target", "dst", "destination"])?;
    let target = target.ok_or_else(|| Error::Invalid("--mount needs a target".into()))?;
    let target = stage.absolute(&target).trim_end_matches('/').to_owned();
    if target.is_empty() {
        return Err(Error::Invalid(
            "--mount cannot cover /; set a WORKDIR first".into(),
        ));
    }
    let (store, from) = (stage.stages.store(), mount_option(options, &["from"]));
    let mut layers = Layers::default();
    if kind == "bind" || (kind == "cache" && from.is_some()) {
        if from.is_none() {
            stage.stages.log.line(&format!("Note: {CONTEXT_NOTE}."));
        }
        let files = stage.stages.files_from(from).await?;
        let source = option(&["source", "src"])?.unwrap_or("/".into());
        let is_file = read_start(store, &files, &source, 0).await?.is_some();
        let spec = CopySpec {
            from: files.paths.clone(),
            sources: vec![source],
            destination: if is_file { target.clone() } else { "/".into() },
            ..CopySpec::default()
        };
        if is_file {
            // A layer under the upper shows the file, and stays out of the result.
            layers.extend(&stage.image.layers);
        }
        let below = layers.paths.len();
        let copied = store
            .push_job(&mut layers, |target| Request::Copy { spec, target })
            .await;
        copied.map_err(|error| {
            if from.is_none() {
                in_context(error)
            } else {
                error
            }
        })?;
        if is_file {
            step.extra_layers.extend_from_slice(&layers.paths[below..]);
            return Ok(layers);
        }
    } else {
        let owner = (
            number(&["uid"], 10, 0)?.into(),
            number(&["gid"], 10, 0)?.into(),
        );
        let mode = number(&["mode"], 8, if kind == "tmpfs" { 0o1777 } else { 0o755 })? & 0o7777;
        let empty = |target| Request::Empty {
            owner,
            mode,
            target,
        };
        store.push_job(&mut layers, empty).await?;
    }
    step.mounts.push(StepMount {
        target,
        layers: layers.paths.clone(),
    });
    Ok(layers)
}
