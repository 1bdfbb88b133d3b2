//! Containers beside the main one. They share its network and limits, and have their own files.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use sandlot_net::Egress;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::container::{Blueprint, Container};
use super::create::identity_variables;
use super::{ContainerSpec, Ending, Live, Reason, Sandbox};
use crate::process::{Outcome, Process};
use crate::{Error, Result, ids};

const MAX_RUNNING: usize = 64;
const MAX_LISTED: usize = 1000;

pub struct Sidecar {
    pub id: String,
    pub name: String,
    container: Mutex<Weak<Container>>,
    stop: CancellationToken,
    result: watch::Sender<Option<Ending>>,
}

impl Sidecar {
    pub fn result(&self) -> Option<Ending> {
        self.result.borrow().clone()
    }

    pub async fn ended(&self) {
        drop(self.result.subscribe().wait_for(Option::is_some).await);
    }

    pub async fn terminate(&self) {
        self.stop.cancel();
        self.ended().await;
    }
}

fn reserve(sidecars: &mut Vec<Arc<Sidecar>>, name: String) -> Result<Arc<Sidecar>> {
    let running = || sidecars.iter().filter(|sidecar| sidecar.result().is_none());
    if running().any(|sidecar| sidecar.name == name) {
        return Err(Error::AlreadyExists(format!(
            "A container named '{name}' already exists in this Sandbox."
        )));
    }
    if running().count() >= MAX_RUNNING || sidecars.len() >= MAX_LISTED {
        return Err(Error::Exhausted(format!(
            "A Sandbox runs at most {MAX_RUNNING} sidecars at once, and {MAX_LISTED} in its life."
        )));
    }
    let sidecar = Arc::new(Sidecar {
        id: ids::new("ctr"),
        name,
        container: Mutex::default(),
        stop: CancellationToken::new(),
        result: watch::Sender::default(),
    });
    sidecars.push(sidecar.clone());
    Ok(sidecar)
}

impl Sandbox {
    /// Not cancel-safe.
    pub async fn add_sidecar(
        self: &Arc<Self>,
        name: String,
        spec: ContainerSpec,
    ) -> Result<Arc<Sidecar>> {
        ids::check_name("container", &name)?;
        if name == "main" {
            return Err(Error::Invalid(
                "The name 'main' is reserved for the Sandbox's own container.".into(),
            ));
        }
        let egress = if self.definition.block_network {
            Egress::Blocked
        } else {
            Egress::Open
        };
        let network = self.core.network.settings(&egress, false).await?;
        let mut blueprint = Blueprint::draw(&self.core, spec, network).await?;
        blueprint
            .env
            .extend(identity_variables(&self.id, &blueprint.image.id));
        let (follower, live) = self.join_live().await?;
        let sidecar = reserve(&mut self.data.lock().sidecars, name)?;
        let runtime = live
            .runtime
            .add_container(
                blueprint.runtime_spec(),
                sandlot_runtime::SidecarNetwork::Shared,
            )
            .await
            .inspect_err(|error| {
                sidecar
                    .result
                    .send_replace(Some(Ending::new(Reason::StartFailed).because(error)));
            })?;
        let container = Container::new(runtime, blueprint, Some(sidecar.name.clone()));
        *sidecar.container.lock() = Arc::downgrade(&container);
        let started = container.start().await;
        let (sandbox, followed) = (self.clone(), sidecar.clone());
        tokio::spawn(async move {
            let mut ending = match started {
                Ok(spawned) => {
                    sandbox
                        .follow_sidecar(&live, &followed, &container, spawned)
                        .await
                }
                Err(complaint) => Ending::new(Reason::StartFailed).because(complaint),
            };
            container.runtime.kill().await;
            sandbox.commit_volumes(&container, &mut ending).await;
            followed.result.send_replace(Some(ending));
            drop(follower);
        });
        Ok(sidecar)
    }

    async fn follow_sidecar(
        self: &Arc<Self>,
        live: &Live,
        sidecar: &Sidecar,
        container: &Container,
        spawned: Option<sandlot_runtime::Process>,
    ) -> Ending {
        let main = Process::new(sidecar.id.clone(), &[], None, Default::default());
        let exited = async {
            match spawned {
                Some(spawned) => {
                    let origin = Some((sidecar.id.clone(), sidecar.name.clone()));
                    self.outcome_of(live, self.follow_main(&main, spawned, origin).await)
                }
                None => {
                    container.runtime.gone().await;
                    Outcome::Interrupted
                }
            }
        };
        let committing = async {
            container
                .blueprint
                .volumes
                .commit_in_background(&container.runtime)
                .await;
            std::future::pending().await
        };
        tokio::select! {
            () = sidecar.stop.cancelled() => Ending::new(Reason::UserTerminated),
            outcome = exited => match outcome {
                Outcome::Interrupted => Ending::new(Reason::UserTerminated),
                outcome => Ending::exit(outcome.exit_code()),
            },
            never = committing => never,
        }
    }

    /// Oldest first.
    pub fn sidecars(&self) -> Vec<Arc<Sidecar>> {
        self.data.lock().sidecars.clone()
    }

    pub fn sidecar(&self, id: &str) -> Result<Arc<Sidecar>> {
        let found = self
            .data
            .lock()
            .sidecars
            .iter()
            .find(|sidecar| sidecar.id == id)
            .cloned();
        found.ok_or_else(|| {
            Error::NotFound(format!(
                "Container with ID '{id:.80}' not found in Sandbox {}.",
                self.id
            ))
        })
    }

    /// An empty id is the main container.
    pub(super) fn container(&self, live: &Live, id: &str) -> Result<Arc<Container>> {
        if id.is_empty() {
            return Ok(live.main.clone());
        }
        let sidecar = self.sidecar(id)?;
        let running = sidecar
            .container
            .lock()
            .upgrade()
            .filter(|_| sidecar.result().is_none());
        running
            .ok_or_else(|| Error::Conflict(format!("Container '{}' is not running.", sidecar.name)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sandbox_has_a_thousand_sidecars_in_its_life() {
        let mut sidecars = Vec::new();
        for _ in 0..1000 {
            let sidecar = reserve(&mut sidecars, "side".into()).unwrap();
            sidecar.result.send_replace(Some(Ending::exit(0)));
        }
        let refused = reserve(&mut sidecars, "side".into());
        assert!(
            matches!(refused, Err(Error::Exhausted(text)) if text.contains("1000 in its life"))
        );
    }
}
