//! Plain functions: their definitions, their calls, and a pool of containers for each.

mod calls;
mod container;
mod definition;
mod publish;
mod schedule;
mod sdk;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use sandlot_image::Images;
use sandlot_net::Network;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

pub use self::calls::{Call, Input, Outcome, Output, Wanted};
pub use self::container::Container;
pub use self::definition::{Function, Limits, MAX_CONTAINERS, Retries};
use self::schedule::Schedule;
pub use self::sdk::release_mount;
use crate::apps::Apps;
use crate::builds::Builds;
use crate::clock::{Clock, Moment};
use crate::model::{Ending, Reason};
use crate::sandbox::{Context, SandboxSpec, Sandboxes};
use crate::secrets::Secrets;
use crate::store::{Catalog, Store};
use crate::{Error, Result};

/// What containers need from the side that knows the wire.
pub trait Api: Send + Sync {
    /// The sandbox that the function asks for, and the arguments of the SDK's entrypoint.
    fn describe<'a>(
        &'a self,
        function: &'a Function,
        task_id: &'a str,
    ) -> BoxFuture<'a, Result<(SandboxSpec, Vec<u8>)>>;
    /// Serves whoever connects as that container, until it has ended.
    fn serve(&self, listener: TcpListener, container: Container);
    /// Tells the daemon's user, once.
    fn warn(&self, text: &str);
}

pub struct Functions {
    apps: Arc<Apps>,
    secrets: Arc<Secrets>,
    images: Images,
    builds: Builds,
    network: Network,
    sandboxes: Sandboxes,
    clock: Clock,
    stopping: CancellationToken,
    /// Those of deployed apps.
    catalog: Catalog<Function>,
    /// Definitions take effect when their app is published, so a failed deploy changes nothing.
    staged: Mutex<HashMap<String, Function>>,
    pools: Mutex<HashMap<String, Arc<Pool>>>,
    calls: Mutex<calls::Calls>,
    /// The id of the image that holds what the SDK imports.
    dependencies: tokio::sync::Mutex<Option<String>>,
    api: OnceLock<Arc<dyn Api>>,
}

impl Functions {
    pub(crate) fn new(
        store: Store,
        context: &Context,
        sandboxes: Sandboxes,
        builds: Builds,
    ) -> Self {
        Self {
            apps: context.apps.clone(),
            secrets: context.secrets.clone(),
            images: context.images.clone(),
            builds,
            network: context.network.clone(),
            clock: context.clock.clone(),
            stopping: context.stopping.clone(),
            sandboxes,
            catalog: Catalog::new(store),
            staged: Mutex::default(),
            pools: Mutex::default(),
            calls: Mutex::default(),
            dependencies: tokio::sync::Mutex::default(),
            api: OnceLock::new(),
        }
    }

    /// The first one stands.
    pub fn set_api(&self, api: Arc<dyn Api>) {
        self.api.get_or_init(|| api);
    }

    fn api(&self) -> Result<&Arc<dyn Api>> {
        self.api
            .get()
            .ok_or_else(|| Error::Failed("The daemon serves no API for containers.".into()))
    }

    pub fn call(&self, id: &str) -> Result<Arc<Call>> {
        self.calls.lock().get(id)
    }

    /// Drops a call's outputs. Inputs that have not finished still run.
    pub fn forget_call(&self, id: &str) {
        self.calls.lock().remove(id);
    }

    fn pool(&self, function_id: &str) -> Option<Arc<Pool>> {
        self.pools.lock().get(function_id).cloned()
    }
}

/// One function's schedule, and the hand that carries it out.
struct Pool(Mutex<Schedule>);

impl Pool {
    fn function(&self) -> Arc<Function> {
        self.0.lock().function().clone()
    }

    fn change<T>(
        self: &Arc<Self>,
        functions: &Arc<Functions>,
        event: impl FnOnce(&mut Schedule, Moment) -> T,
    ) -> T {
        let mut schedule = self.0.lock();
        let now = functions.clock.now();
        let answer = event(&mut schedule, now);
        self.settle(functions, &mut schedule, now);
        answer
    }

    fn settle(self: &Arc<Self>, functions: &Arc<Functions>, schedule: &mut Schedule, now: Moment) {
        if functions.stopping.is_cancelled() {
            schedule.close("The sandlot daemon stopped.", now);
        }
        let orders = schedule.settle(now);
        for sandbox_id in orders.start {
            let container = Container {
                sandbox_id,
                function: schedule.function().clone(),
                ended: CancellationToken::new(),
                functions: functions.clone(),
                pool: self.clone(),
            };
            tokio::spawn(container.run());
        }
        for moment in orders.alarms {
            let (pool, functions, timer) =
                (self.clone(), functions.clone(), functions.clock.at(moment));
            tokio::spawn(async move {
                let _hold = functions.stopping.run_until_cancelled(timer.fired()).await;
                pool.settle(&functions, &mut pool.0.lock(), functions.clock.now());
            });
        }
    }
}

impl Functions {
    /// Starts a call with its first inputs, by index, and returns their ids too.
    pub async fn call_function(
        self: &Arc<Self>,
        function_id: &str,
        invocation: i32,
        from: Option<&Container>,
        inputs: Vec<(i32, Bytes)>,
    ) -> Result<(Arc<Call>, Vec<String>)> {
        let pool = self.current_pool(function_id).await?;
        let outer = from.map(|container| container.input().map_or(0, |input| input.call.depth));
        let depth = outer.map_or(0, |depth| depth.saturating_add(1));
        let call = Call::new(&pool.function(), invocation, depth);
        let ids = pool.change(self, |schedule, _| schedule.admit(&call, inputs))?;
        self.calls.lock().add(&call);
        Ok((call, ids))
    }

    pub async fn add_inputs(
        self: &Arc<Self>,
        call_id: &str,
        inputs: Vec<(i32, Bytes)>,
    ) -> Result<Vec<String>> {
        let call = self.call(call_id)?;
        let pool = self.current_pool(&call.function_id).await?;
        pool.change(self, |schedule, _| schedule.admit(&call, inputs))
    }

    pub async fn cancel_call(self: &Arc<Self>, call_id: &str, end_containers: bool) -> Result<()> {
        let call = self.call(call_id)?;
        let Some(pool) = self.pool(&call.function_id) else {
            return Ok(());
        };
        let to_end = pool.change(self, |schedule, now| {
            let mut running = schedule.cancel(
                |input| input.call.id == call.id,
                "Function call was cancelled by user.",
            );
            running.retain(|id| {
                end_containers
                    && schedule
                        .worker(id)
                        .map(|worker| worker.retire(now))
                        .is_some()
            });
            running
        });
        for id in to_end {
            let ending = Ending::new(Reason::UserTerminated).because("its call was cancelled");
            self.sandboxes.get(&id).await?.end(ending);
        }
        Ok(())
    }
}
