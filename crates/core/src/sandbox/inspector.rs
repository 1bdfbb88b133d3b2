//! `sandlot shell`, `cp` and `diff`: the operator's look inside a sandbox, running or ended.
//!
//! None of it shows in the sandbox's record, or meets a fault rule.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::process::Signal;
use sandlot_net::Egress;
use sandlot_runtime::{Backend, Exit, ProcessHandle, TerminalSize};
use sandlot_tree::{Change, Request};
use tokio::io::DuplexStream;

use super::container::{Live, spawn_failure};
use super::{ContainerSpec, Context, Sandbox, SandboxSpec, Sandboxes, Terminal, until};
use crate::ids::{self, SandboxId};
use crate::kept::KeptRoot;
use crate::model::{Ending, Outcome, Reason, Role};
use crate::process::{Capture, Process, Sinks, Tap};
use crate::secrets::Values;
use crate::{Error, Keep, Result};

const DEFAULT_SHELL: [&str; 3] = [
    "sh",
    "-c",
    "command -v bash >/dev/null && exec bash; exec sh",
];

pub struct Inspector {
    context: Arc<Context>,
    sandboxes: Sandboxes,
    shells: Mutex<HashMap<String, Weak<Shell>>>,
}

enum Root {
    Running(Arc<Live>),
    Kept(Box<KeptRoot>),
}

/// A running sandbox with the files that were asked for.
struct Visit {
    sandbox: Arc<Sandbox>,
    live: Arc<Live>,
    /// Set if the sandbox was made for this visit, and ends with it.
    kept: Option<Box<KeptRoot>>,
}

impl Visit {
    /// The sandbox does not count as idle meanwhile.
    fn begin(sandbox: Arc<Sandbox>, live: Arc<Live>, kept: Option<Box<KeptRoot>>) -> Self {
        sandbox.activity.exec_began();
        Self {
            sandbox,
            live,
            kept,
        }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.sandbox.activity.exec_ended();
        if let Some(kept) = self.kept.take() {
            let sandbox = self.sandbox.clone();
            sandbox.end(Ending::new(Reason::UserTerminated));
            tokio::spawn(async move {
                sandbox.ended().await;
                drop(kept);
            });
        }
    }
}

/// Dropping it hangs up on its processes.
pub struct Shell {
    pub id: String,
    pub process: Process,
    handle: ProcessHandle,
    visit: Visit,
}

pub struct OpenedShell {
    pub shell: Arc<Shell>,
    /// What its user should know of where it runs.
    pub notice: Option<String>,
    /// Its stdout and stderr. It is held up while they are not read.
    pub output: [DuplexStream; 2],
}

impl Shell {
    /// Waits for the exit code. The output then ends with what has been written.
    pub async fn wait(&self) -> i32 {
        let outcome = match self.handle.wait().await {
            Exit::Code(code) => Outcome::Code(code),
            Exit::Signal(signal) => Outcome::Signal(signal),
            Exit::ContainerGone => Outcome::Interrupted,
        };
        self.process.finish(outcome);
        self.process.cut_streams();
        outcome.exit_code()
    }

    pub fn resize(&self, size: TerminalSize) {
        self.process.resize_terminal(size);
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        if self.process.outcome().is_none() && self.visit.kept.is_none() {
            let handle = self.handle.clone();
            tokio::spawn(async move { handle.signal_group(Signal::HUP.as_raw()).await });
        }
    }
}

impl Inspector {
    pub(crate) fn new(context: Arc<Context>, sandboxes: Sandboxes) -> Self {
        Self {
            context,
            sandboxes,
            shells: Mutex::default(),
        }
    }

    /// Without `argv` it runs bash, or else sh.
    pub async fn open_shell(
        &self,
        id: &str,
        mut argv: Vec<String>,
        terminal: Option<Terminal>,
    ) -> Result<OpenedShell> {
        if argv.is_empty() {
            argv = DEFAULT_SHELL.map(String::from).into();
        }
        super::spec::check_command(&argv, &None)?;
        let visit = self.visit(id).await?;
        // Even the default shell is a program that the sandbox may have replaced.
        let is_gvisor = |it: &Sandbox| it.definition().runtime == Backend::Gvisor.name();
        if !is_gvisor(&visit.sandbox) && is_gvisor(&*self.sandboxes.get(id).await?) {
            return Err(Error::Unsupported(format!(
                "{id} ran under gVisor, and this daemon would run its programs in a plain container. \
                 Unset MODAL_SERVER_URL and try again, or read its files with `sandlot cp`."
            )));
        }
        let main = &visit.live.main;
        let command = main.process(argv, None, terminal.as_ref(), Values::new());
        let spawned = main.runtime.spawn(command.clone()).await;
        let spawned = spawned.map_err(|error| Error::Invalid(spawn_failure(&command, &error)))?;
        let (taps, output) = Tap::pipes();
        let sinks = Sinks {
            space: visit.sandbox.space.clone(),
            stdout: Capture::Discard,
            stderr: Capture::Discard,
            taps: Some(taps),
        };
        let (handle, shell_id) = (spawned.handle.clone(), ids::new("sh"));
        let process = Process::new(shell_id.clone().into(), &[], None, Arc::default());
        tokio::spawn(process.connect(spawned, sinks));
        let notice = visit.kept.is_some().then(|| {
            format!(
                "{id} has ended, so this is a new sandbox with its files, its workdir and its image's variables. \
                 It has no other variables, no volumes and no network, and what you change is dropped."
            )
        });
        let shell = Arc::new(Shell {
            id: shell_id,
            process,
            handle,
            visit,
        });
        let mut shells = self.shells.lock();
        shells.retain(|_, shell| shell.strong_count() > 0);
        shells.insert(shell.id.clone(), Arc::downgrade(&shell));
        Ok(OpenedShell {
            shell,
            notice,
            output,
        })
    }

    pub fn shell(&self, shell_id: &str) -> Result<Arc<Shell>> {
        let shell = self.shells.lock().get(shell_id).and_then(Weak::upgrade);
        shell.ok_or_else(|| Error::NotFound("The shell has ended.".into()))
    }

    /// Writes a file or folder to `archive`, as `sandlot_tree::pack_named` does. A relative path
    /// starts at the workdir.
    pub async fn copy_out(&self, id: &str, path: &str, archive: OwnedFd) -> Result<()> {
        let visit = self.visit(id).await?;
        let main = &visit.live.main;
        let path = std::path::Path::new(&main.config.workdir).join(path);
        let _in_use = visit.live.files_in_use.read().await;
        match main.runtime.export_named(path, archive).await {
            Err(sandlot_runtime::Error::Tree(failure)) => Err(failure.into()),
            exported => Ok(exported?),
        }
    }

    pub async fn diff(&self, id: &str) -> Result<Vec<(Change, String)>> {
        let root = self.root(&*self.sandboxes.get(id).await?).await?;
        let (lowers, upper, _in_use) = match &root {
            Root::Running(live) => {
                let config = &live.main.config;
                let lowers = [&config.image.layers[..], &config.local_files.paths].concat();
                (
                    lowers,
                    live.main.runtime.changes(),
                    Some(live.files_in_use.read().await),
                )
            }
            Root::Kept(kept) => {
                let lowers = [&kept.image.layers[..], &kept.local_files.paths].concat();
                (lowers, kept.changes.clone(), None)
            }
        };
        let jobs = self.context.runtime.tree_jobs();
        Ok(jobs
            .run(&Request::Diff { lowers, upper }, None, None)
            .await?)
    }

    async fn root(&self, sandbox: &Sandbox) -> Result<Root> {
        if let Ok(live) = sandbox.live().await {
            return Ok(Root::Running(live));
        }
        until(&sandbox.state, |state| {
            state.has_kept_its_files.then_some(())
        })
        .await;
        if let Some(kept) = self.context.kept.open(&sandbox.id).await? {
            return Ok(Root::Kept(Box::new(kept)));
        }
        let record = sandbox.record();
        let why = if record.status.started_at.is_none() && !record.history.files_were_kept {
            "it never started"
        } else if record.history.files_were_kept {
            "they have made room: kept files last for 3 days, and go sooner if there are many or the disk is low"
        } else if record.has_failed() && self.context.config.keep != Keep::None {
            "its daemon ran with --keep none, or died first"
        } else {
            "its daemon's --keep left it out. By default only failed sandboxes keep them; run again with --keep all"
        };
        Err(Error::NotFound(format!(
            "{0} has ended, and its files are gone because {why}. `sandlot logs {0}` has its output.",
            sandbox.id
        )))
    }

    async fn visit(&self, id: &str) -> Result<Visit> {
        let sandbox = self.sandboxes.get(id).await?;
        match self.root(&sandbox).await? {
            Root::Running(live) => Ok(Visit::begin(sandbox, live, None)),
            Root::Kept(kept) => {
                let spec = SandboxSpec {
                    id: SandboxId::ulid(),
                    role: Role::Shell,
                    egress: Egress::Blocked,
                    container: ContainerSpec {
                        image: Some(kept.image.clone()),
                        extra_layers: [
                            &kept.local_files.paths[..],
                            std::slice::from_ref(&kept.changes),
                        ]
                        .concat(),
                        without_main_process: true,
                        workdir: sandbox.definition().workdir.clone(),
                        ..ContainerSpec::default()
                    },
                    ..SandboxSpec::default()
                };
                // In a task, so that a caller who gives up leaves no sandbox behind.
                tokio::spawn(visit_new(self.sandboxes.clone(), spec, kept)).await?
            }
        }
    }
}

async fn visit_new(sandboxes: Sandboxes, spec: SandboxSpec, kept: Box<KeptRoot>) -> Result<Visit> {
    let sandbox = sandboxes.create(spec).await?.sandbox;
    let live = sandbox.live().await?;
    Ok(Visit::begin(sandbox, live, Some(kept)))
}
