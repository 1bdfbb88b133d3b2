//! RUN: one sandbox for each step, whose upper directory becomes the layer.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use futures::future::BoxFuture;
use sandlot_dockerfile::{Instruction, first_word, shorten};
use sandlot_net::{Attachment, Egress};
use sandlot_runtime::{
    Container, ContainerSpec, Exit, Limits, Mount, ProcessSpec, Sandbox, SandboxSpec, SpawnError,
};
use sandlot_tree::{CopySpec, Request};
use tokio::net::unix::pipe;

use super::plan::mount_option;
use super::stage::Stage;
use crate::error::Context;
use crate::{Error, Layers, Result, random_key};

/// Where a heredoc that starts with `#!` is put.
const SCRIPT_PATH: &str = "/.sandlot-script";

/// The volumes of a build. Their contents are no part of the image or of its cache key.
pub trait StepVolumes: Send + Sync {
    /// Says which volumes they are, and where they go.
    fn key(&self) -> String;
    fn mount(&self) -> BoxFuture<'_, Result<Box<dyn StepMounts>>>;
}

/// The volumes as one step has them.
pub trait StepMounts: Send + Sync {
    fn mounts(&self) -> Vec<Mount>;
    fn commit<'a>(&'a self, container: &'a Container) -> BoxFuture<'a, Result<()>>;
}

impl Stage<'_> {
    pub(super) async fn run(&mut self, step: &Instruction) -> Result<()> {
        let shared = &self.builder.images.0;
        let egress = match step.flag("network") {
            None | Some("default") => Egress::Build,
            Some("none") => Egress::Blocked,
            Some(other) => {
                return Err(Error::Unsupported(format!(
                    "--network={other} is not supported; use default or none"
                )));
            }
        };
        let network = shared.network.settings(&egress, false).await?;
        let mut container = ContainerSpec {
            layers: self.image.held.paths.clone(),
            hostname: "modal".into(),
            files: network.files.into_iter().collect(),
            ..ContainerSpec::default()
        };
        let mut bound = Vec::new();
        for mount in step.flag_values("mount") {
            bound.push(self.mount(mount, &mut container).await?);
        }
        let volumes = match &self.builder.request.volumes {
            Some(volumes) => Some(volumes.mount().await?),
            None => None,
        };
        container
            .mounts
            .extend(volumes.iter().flat_map(|volumes| volumes.mounts()));
        let mut env = BTreeMap::from([("HOME".to_owned(), "/root".to_owned())]);
        env.extend(network.env);
        env.extend(self.arguments.clone());
        env.extend(self.image.config.env.clone());
        env.extend(self.builder.request.secrets.clone());
        let process = ProcessSpec {
            argv: self.argv(step, &mut container)?,
            env: env.into_iter().collect(),
            workdir: self.image.config.workdir.clone().unwrap_or("/".into()),
            create_workdir: true,
            ..ProcessSpec::default()
        };

        crate::progress::tell_stderr(&format!("building: {}", shorten(&step.text)));
        let sandbox = shared.runtime.create_sandbox(SandboxSpec {
            backend: sandlot_runtime::Backend::Container,
            name: format!("build-{}", random_key()),
            limits: Limits::default(),
            container,
        });
        let sandbox = sandbox.await?;
        let mut result = self.run_in(&sandbox, egress, process).await;
        if let Some(volumes) = &volumes {
            result = result.and(volumes.commit(sandbox.main()).await);
        }
        sandbox.destroy().await;
        result
    }

    async fn run_in(&mut self, sandbox: &Sandbox, egress: Egress, spec: ProcessSpec) -> Result<()> {
        let (images, log) = (self.builder.images, self.builder.log);
        let (sockets, source) = (
            sandbox.main().take_sockets()?,
            Arc::new(sandbox.main().clone()),
        );
        let attachment = Attachment {
            egress,
            ..Attachment::default()
        };
        let _network = images.0.network.attach(sockets, source, attachment).await?;
        let (program, start) = (spec.argv[0].clone(), log.position());
        let process = sandbox
            .main()
            .spawn(spec)
            .await
            .map_err(|error| match error {
                SpawnError::NotFound => {
                    Error::Failed(format!("the image has no executable {program:?}"))
                }
                other => Error::Failed(format!("cannot start {program:?}: {other}")),
            })?;
        drop(process.stdin);
        let end = async {
            let exit = process.handle.wait().await;
            // What the command left running would hold its output open.
            sandbox.kill().await;
            Ok(exit)
        };
        let (exit, ..) = tokio::try_join!(
            end,
            self.log_output(Some(process.stdout)),
            self.log_output(process.stderr)
        )?;
        let cause = match exit {
            Exit::Code(0) => {
                let upper = sandbox.main().changes();
                let adopt = |target| Request::Adopt { upper, target };
                return images.push_job(&mut self.image.held, adopt).await;
            }
            Exit::Code(code) => format!("exit code {code}"),
            Exit::Signal(signal) => format!("killed by signal {signal}"),
            Exit::ContainerGone => "its container ended".to_owned(),
        };
        let offline = match images.0.config.offline {
            true => " (with --offline, build steps have no network)",
            false => "",
        };
        Err(Error::Failed(match log.tail(start) {
            tail if tail.is_empty() => format!("{cause}{offline}, with no output"),
            tail => format!("{cause}{offline}. Its last output:\n{tail}"),
        }))
    }

    async fn log_output(&self, output: Option<OwnedFd>) -> Result<()> {
        if let Some(output) = output {
            let output = pipe::Receiver::from_owned_fd(output).cannot("read the output")?;
            let mask = self.builder.request.mask.as_ref();
            let show = |line: &str| mask.map_or_else(|| line.to_owned(), |mask| mask(line));
            let longest = self.builder.request.secrets.values().map(String::len).max();
            (self.builder.log)
                .follow(output, show, longest.unwrap_or(0))
                .await;
        }
        Ok(())
    }

    fn argv(&self, step: &Instruction, container: &mut ContainerSpec) -> Result<Vec<String>> {
        if let Some(argv) = step.json() {
            return match argv.is_empty() {
                true => Err(Error::Invalid("RUN needs a command".into())),
                false => Ok(argv),
            };
        }
        let mut command = step.arguments.clone();
        match &step.heredocs[..] {
            [script] if script.marker == (0..command.len()) => command.clone_from(&script.body),
            heredocs => command.extend(heredocs.iter().map(|h| format!("\n{}{}", h.body, h.name))),
        }
        let shebang = command
            .strip_prefix("#!")
            .and_then(|rest| rest.lines().next());
        let Some((interpreter, option)) = shebang.map(|line| first_word(line.trim())) else {
            return Ok(self.in_shell(command));
        };
        container
            .files
            .push((SCRIPT_PATH.into(), command.clone().into()));
        let argv = [interpreter, option, SCRIPT_PATH].into_iter();
        Ok(argv
            .filter(|word| !word.is_empty())
            .map(str::to_owned)
            .collect())
    }

    /// Adds one `--mount` to the container. The layers that it returns must outlive the step.
    async fn mount(&self, options: &str, container: &mut ContainerSpec) -> Result<Layers> {
        let images = self.builder.images;
        let option = |names| {
            mount_option(options, names)
                .map(|value| self.expand(value))
                .transpose()
        };
        let kind = option(&["type"])?.unwrap_or("bind".into());
        if !["bind", "cache", "tmpfs"].contains(&&*kind) {
            return Err(Error::Unsupported(format!(
                "--mount=type={kind} is not supported; pass secrets= to the image's method, and \
                 read them as variables"
            )));
        }
        let target = option(&["target", "dst", "destination"])?;
        let target = target.ok_or_else(|| Error::Invalid("--mount needs a target".into()))?;
        let target = self.absolute(&target).trim_end_matches('/').to_owned();
        if target.is_empty() {
            return Err(Error::Invalid(
                "--mount cannot cover /; set a WORKDIR first".into(),
            ));
        }
        let mut layers = Layers::default();
        if kind == "bind" {
            let from = self
                .builder
                .files_from(mount_option(options, &["from"]))
                .await?;
            let source = option(&["source", "src"])?.unwrap_or("/".into());
            let is_file = self.read_start(&from, &source, 0).await?.is_some();
            let spec = CopySpec {
                from: from.paths.clone(),
                sources: vec![source],
                destination: if is_file { target.clone() } else { "/".into() },
                ..CopySpec::default()
            };
            if is_file {
                // A layer under the upper shows the file, and stays out of the result.
                layers.extend(&self.image.held);
            }
            let below = layers.paths.len();
            images
                .push_job(&mut layers, |target| Request::Copy { spec, target })
                .await?;
            if is_file {
                container
                    .extra_layers
                    .extend_from_slice(&layers.paths[below..]);
                return Ok(layers);
            }
        }
        container.mounts.push(Mount {
            target,
            layers: layers.paths.clone(),
            read_only: false,
            guarded: false,
            refuse_hard_links: false,
        });
        Ok(layers)
    }
}
