//! Finding functions and calling them.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use sandlot_builder::{BuildRequest, FunctionStep};

use super::build_step::FunctionRunner;
use super::calls::Calls;
use super::definitions::Definitions;
use super::deployments::gone;
use super::{
    Arguments, Call, Deployments, Function, Origin, Payload, ProxyTokens, Route, Scaling, Sdk,
    Starter, Stats,
};
use crate::Result;
use crate::apps::Apps;
use crate::builds::BuildInputs;
use crate::model::{Ending, Reason};
use crate::store::Store;

/// How long a generator's values wait for a caller that is not reading them.
const WAIT_FOR_READER: Duration = Duration::from_secs(60);

pub struct Functions {
    apps: Arc<Apps>,
    deployments: Arc<Deployments>,
    proxy_tokens: ProxyTokens,
    starter: Arc<Starter>,
    calls: Arc<Mutex<Calls>>,
}

impl Functions {
    /// `state` is the folder of the store.
    pub(crate) fn new(store: Store, state: &Path, apps: Arc<Apps>, starter: Starter) -> Self {
        let starter = Arc::new(starter);
        let definitions = Definitions::new(store.clone(), starter.secrets.clone());
        let locks = state.join("schedules");
        Self {
            deployments: Arc::new(Deployments::new(
                apps.clone(),
                definitions,
                starter.clone(),
                locks,
            )),
            apps,
            proxy_tokens: ProxyTokens::new(store),
            starter,
            calls: Arc::default(),
        }
    }

    pub fn deployments(&self) -> &Arc<Deployments> {
        &self.deployments
    }

    pub fn proxy_tokens(&self) -> &ProxyTokens {
        &self.proxy_tokens
    }

    pub fn sdk(&self) -> &Sdk {
        &self.starter.sdk
    }

    /// The definition that is in effect.
    pub async fn get(&self, id: &str) -> Result<Arc<Function>> {
        Ok(self.deployments.pool(id).await?.function())
    }

    pub async fn named(&self, environment: &str, app: &str, name: &str) -> Result<Arc<Function>> {
        let app = self.apps.named(environment, app).await?;
        Ok(self.deployments.pool_named(&app, name).await?.function())
    }

    /// The function behind a web endpoint.
    pub async fn at(&self, route: &Route) -> Result<Arc<Function>> {
        let app = self.apps.running(&route.app_id).await?;
        let pool = self.deployments.pool_named(&app, &route.function_name);
        Ok(pool.await?.function())
    }

    /// The variant with these parameters, and with these options over any that it has.
    pub fn bind(
        &self,
        function: &Function,
        parameters: Bytes,
        options: Option<Bytes>,
    ) -> Result<Arc<Function>> {
        let mut binding = function.binding.clone();
        if !parameters.is_empty() {
            binding.parameters = parameters;
        }
        binding.options.extend(options);
        let pool = self.deployments.pools.bind(function.base_id(), binding)?;
        Ok(pool.ok_or_else(|| gone(&function.id))?.function())
    }

    /// Makes a build run this function as its one step. `key` stands for its code and arguments.
    pub async fn add_to_build(
        &self,
        function_id: &str,
        (key, arguments): (String, Arguments),
        request: &mut BuildRequest,
        inputs: &mut BuildInputs,
    ) -> Result<()> {
        let function = Arc::new(self.deployments.for_build(function_id).await?);
        let template = &function.settings.template;
        request.dockerfile = "FROM base".into();
        request.bases = [("base".into(), template.image_id.clone())].into();
        // They become part of the build's key, and the secrets are masked in its log.
        inputs.secret_ids.clone_from(&template.secret_ids);
        inputs.volumes.clone_from(&template.volumes);
        request.function = Some(FunctionStep {
            name: function.name().to_owned(),
            key,
            runner: Arc::new(FunctionRunner {
                starter: self.starter.clone(),
                function,
                arguments,
                parent: inputs.parent.clone(),
            }),
        });
        Ok(())
    }

    pub async fn stats(&self, id: &str) -> Result<Stats> {
        let pool = self.deployments.pool(id).await?;
        Ok(pool.change(|scheduler, _| scheduler.stats()))
    }

    /// The change lasts until the app is deployed again, or the daemon stops.
    pub async fn rescale(&self, id: &str, change: impl FnOnce(&mut Scaling)) -> Result<Scaling> {
        let pool = self.deployments.pool(id).await?;
        Ok(pool.change(|scheduler, now| {
            scheduler.rescale(change, now);
            scheduler.stats().scaling
        }))
    }

    /// Starts a call with its first inputs, and returns their ids too.
    pub async fn start_call(
        &self,
        function_id: &str,
        origin: Origin,
        inputs: Vec<Arguments>,
    ) -> Result<(Arc<Call>, Vec<String>)> {
        let pool = self.deployments.pool(function_id).await?;
        let (call, ids) = pool.call(origin, inputs)?;
        self.calls.lock().add(&call);
        Ok((call, ids))
    }

    /// Only its caller and its container know of this call.
    pub fn start_web_request(&self, function: &Function, scope: Arguments) -> Result<Arc<Call>> {
        let pool = self.deployments.pools.get(&function.id);
        let origin = Origin {
            is_web_request: true,
            ..Origin::default()
        };
        let pool = pool.ok_or_else(|| gone(&function.id))?;
        Ok(pool.call(origin, vec![scope])?.0)
    }

    /// Its client has gone. A container that has it already is left to finish.
    pub fn abandon_web_request(&self, call: &Call) {
        call.data_out.discard();
        let pool = self.deployments.pools.get(&call.function_id);
        if let Some(pool) = pool.filter(|_| call.unfinished() > 0) {
            pool.change(|scheduler, _| scheduler.dequeue(|input| input.call.id == call.id, ""));
        }
    }

    pub fn call(&self, id: &str) -> Result<Arc<Call>> {
        self.calls.lock().get(id)
    }

    pub async fn add_inputs(&self, call_id: &str, inputs: Vec<Arguments>) -> Result<Vec<String>> {
        let call = self.call(call_id)?;
        let pool = self.deployments.pool(&call.function_id).await?;
        pool.change(|scheduler, now| scheduler.admit(&call, inputs, now))
    }

    /// Reads what a generator yields.
    pub fn reader(&self, call_id: &str, seen: u64) -> Result<Reader> {
        let call = self.call(call_id)?;
        let calls = self.calls.clone();
        Ok(Reader {
            _active: call.readers.clone(),
            call,
            seen,
            calls,
        })
    }

    /// Drops a call's outputs. Inputs that have not finished still run.
    pub fn forget_call(&self, call: &Arc<Call>) {
        // A generator's caller asks for its end and its values at once, in either order.
        match call.data_out.has_unread() && !call.has_reader() {
            true => forget_unless_read(self.calls.clone(), call),
            false => self.calls.lock().remove(&call.id),
        }
    }

    pub async fn cancel_call(&self, call_id: &str, end_containers: bool) -> Result<()> {
        let call = self.call(call_id)?;
        let Some(pool) = self.deployments.pools.get(&call.function_id) else {
            return Ok(());
        };
        let to_end = pool.change(|scheduler, now| {
            let why = "Function call was cancelled by user.";
            let mut running = scheduler.cancel(|input| input.call.id == call.id, why, now);
            running.retain(|_| end_containers);
            for id in &running {
                scheduler
                    .worker(id)
                    .into_iter()
                    .for_each(|each| each.retire(now));
            }
            running
        });
        call.data_out.discard();
        for id in to_end {
            let ending = Ending::new(Reason::UserTerminated).because("its call was cancelled");
            self.starter.sandboxes.get(&id).await?.end(ending);
        }
        Ok(())
    }
}

/// A caller's place among the values of a generator.
pub struct Reader {
    call: Arc<Call>,
    seen: u64,
    calls: Arc<Mutex<Calls>>,
    _active: Arc<()>,
}

impl Reader {
    pub async fn next(&mut self) -> Result<Payload> {
        let value = self.call.data_out.read(self.seen).await?;
        self.seen += 1;
        Ok(value)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        forget_unless_read(self.calls.clone(), &self.call);
    }
}

/// A generator whose caller has gone then runs to its end, and its values are dropped.
fn forget_unless_read(calls: Arc<Mutex<Calls>>, call: &Arc<Call>) {
    let call = Arc::downgrade(call);
    tokio::spawn(async move {
        tokio::time::sleep(WAIT_FOR_READER).await;
        if let Some(call) = call.upgrade().filter(|call| !call.has_reader()) {
            call.data_out.discard();
            calls.lock().remove(&call.id);
        }
    });
}
