//! Runs the steps of a build, each as a sandbox with the role of a build step.

use futures::FutureExt;
use futures::future::BoxFuture;
use sandlot_builder::{Author, Step, StepEnd, StepResults, StepRunner};
use sandlot_image::ImageConfig;
use sandlot_net::Egress;
use sandlot_runtime::Mount;
use tokio::sync::oneshot;

use crate::ids::{AppId, SandboxId};
use crate::model::{Ending, Outcome, Parent, Reason, Role};
use crate::process::Tap;
use crate::sandbox::{ContainerSpec, Sandbox, SandboxSpec, Sandboxes, StepHooks};
use crate::secrets::Source;
use crate::volumes::VolumeMount;
use crate::{Error, Result};

/// The runner of one build.
pub(crate) struct Steps {
    pub sandboxes: Sandboxes,
    /// Empty for a build of sandlot's own.
    pub app_id: AppId,
    /// A step has their values already. They are named again so that its record masks them.
    pub secret_ids: Vec<String>,
    pub volumes: Vec<VolumeMount>,
    /// The function's container that asked for the build. Its steps are then as untrusted as it is.
    pub parent: Option<Parent>,
}

impl StepRunner for Steps {
    fn run<'a>(
        &'a self,
        step: Step,
        results: &'a StepResults,
    ) -> BoxFuture<'a, sandlot_content::Result<StepEnd>> {
        let end = run_sandbox(&self.sandboxes, self.spec(step), results);
        end.map(|end| end.map_err(sandlot_content::Error::failed))
            .boxed()
    }
}

impl Steps {
    fn spec(&self, mut step: Step) -> SandboxSpec {
        let is_users = step.author == Author::User;
        let parent = self.parent.clone().filter(|_| is_users);
        let mounts = step.mounts.into_iter().map(|mount| Mount {
            target: mount.target,
            layers: mount.layers,
            ..Mount::default()
        });
        // The step has all of its variables, and its whole command.
        step.image.id = step.image_id;
        step.image.config = ImageConfig {
            env: step.env.into_iter().collect(),
            ..ImageConfig::default()
        };
        let secrets = self.secret_ids.iter().filter(|_| is_users);
        SandboxSpec {
            id: SandboxId::ulid(),
            app_id: self.app_id.clone(),
            role: Role::BuildStep,
            egress: match &parent {
                _ if !step.has_network => Egress::Blocked,
                Some(_) => Egress::RestrictedBuild,
                None => Egress::Build,
            },
            parent,
            container: ContainerSpec {
                image: Some(step.image),
                extra_layers: step.extra_layers,
                mounts: mounts.collect(),
                files: step.files,
                volumes: if is_users {
                    self.volumes.clone()
                } else {
                    Vec::new()
                },
                command: step.argv,
                workdir: Some(step.workdir),
                variables: secrets.cloned().map(Source::Secret).collect(),
                ..ContainerSpec::default()
            },
            ..SandboxSpec::default()
        }
    }
}

/// Logs the output of the sandbox's main process, and keeps its changes if that succeeds.
pub(crate) async fn run_sandbox(
    sandboxes: &Sandboxes,
    mut spec: SandboxSpec,
    results: &StepResults,
) -> Result<StepEnd> {
    let ((taps, output), (changes, changed)) = (Tap::pipes(), oneshot::channel());
    spec.step = Some(StepHooks { taps, changes });
    let sandboxes = sandboxes.clone();
    // In a task, so that a build which is stopped meanwhile leaves no step behind.
    let create = async move { Ok::<_, Error>(EndOnDrop(sandboxes.create(spec).await?.sandbox)) };
    let step = tokio::spawn(create).await??;
    let (ending, ..) = tokio::join!(
        step.0.ended(),
        step.0.main.end_stdin(),
        results.log_output(output),
    );
    let detail = ending.detail.as_deref();
    let why = match (ending.reason, step.0.main.outcome(), detail) {
        (Reason::Exited, _, None) => {
            let changes = changed
                .await
                .map_err(Error::during("keeping the step's files"))?;
            results.keep_changes(changes.folder.clone()).await?;
            return Ok(StepEnd::Succeeded);
        }
        (Reason::StartFailed, _, Some(detail)) => return Err(Error::Failed(detail.to_owned())),
        (Reason::Exited, _, Some(detail)) => detail.to_owned(),
        (Reason::Failed, Some(Outcome::Signal(signal)), _) => {
            format!("killed by signal {signal}")
        }
        (Reason::Failed, ..) => format!("exit code {}", ending.exit_code),
        (reason, ..) => format!("its container ended with {reason}"),
    };
    Ok(StepEnd::Failed(
        match step.0.record().history.usage.pids_refused {
            0 => why,
            _ => format!("{why}, after it had met the limit on processes (--pids-limit)"),
        },
    ))
}

struct EndOnDrop(std::sync::Arc<Sandbox>);

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        (self.0).end(Ending::new(Reason::UserTerminated).because("nobody waited for its build"));
    }
}
