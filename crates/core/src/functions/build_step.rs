//! `Image.run_function`: a build step that runs one call of a function, and keeps its files.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use sandlot_builder::{Step, StepEnd, StepResults, StepRunner};
use sandlot_net::Egress;

use super::pool::Pool;
use super::{Arguments, Function, Outcome, Starter};
use crate::Result;
use crate::model::{LIFETIME_SECONDS, Parent, Role};
use crate::steps::run_sandbox;

pub(super) struct FunctionRunner {
    pub starter: Arc<Starter>,
    pub function: Arc<Function>,
    pub arguments: Arguments,
    /// The function's container that asked for the build, if one did.
    pub parent: Option<Parent>,
}

impl StepRunner for FunctionRunner {
    /// The step's files are those of the function's own image, so nothing else of it is needed.
    fn run<'a>(
        &'a self,
        _: Step,
        results: &'a StepResults,
    ) -> BoxFuture<'a, sandlot_content::Result<StepEnd>> {
        let end = self.call(results);
        end.map(|end| end.map_err(sandlot_content::Error::failed))
            .boxed()
    }
}

impl FunctionRunner {
    async fn call(&self, results: &StepResults) -> Result<StepEnd> {
        let (function, starter) = (self.function.clone(), self.starter.clone());
        let (container, call) = Pool::for_one_call(function, starter, self.arguments.clone())?;
        let _stops_serving = container.ended.clone().drop_guard();
        let egress = match self.parent {
            Some(_) => Egress::RestrictedBuild,
            None => Egress::Build,
        };
        let mut spec = self.starter.spec(&container, egress).await?;
        // Bytecode of the SDK and of the function's source would otherwise end up in the layer.
        spec.container.command.insert(1, "-B".into());
        let shortest = Duration::from_secs(*LIFETIME_SECONDS.start());
        spec.timeout = Some(self.function.settings.limits.timeout.max(shortest));
        (spec.role, spec.parent) = (Role::BuildStep, self.parent.clone());
        let end = run_sandbox(&self.starter.sandboxes, spec, results).await?;
        // The entrypoint exits with 0 after an exception too.
        Ok(match (end, call.outcome().now_or_never()) {
            (StepEnd::Succeeded, Some(Outcome::Returned(_))) => StepEnd::Succeeded,
            (_, Some(Outcome::Raised(_))) => StepEnd::Failed("it raised an exception".into()),
            (StepEnd::Succeeded, _) => StepEnd::Failed("it exited before it returned".into()),
            (failed, _) => failed,
        })
    }
}
