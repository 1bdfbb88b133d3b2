//! Functions and classes: their definitions, their calls, and a pool of containers for each.

mod api;
mod build_step;
mod calls;
mod container;
mod definition;
mod definitions;
mod deployments;
mod endpoints;
mod function;
mod payload;
mod pool;
mod pools;
mod proxy_tokens;
mod schedule;
mod scheduled_calls;
mod scheduler;
mod sdk;
mod service;
mod settings;
mod starter;
mod stream;

pub use self::api::Api;
pub use self::calls::{Arguments, Call, Input, Origin, Outcome, Output, Wanted};
pub use self::container::Container;
pub use self::definition::Definition;
pub use self::deployments::Deployments;
pub use self::endpoints::{Endpoint, Route};
pub use self::function::{Binding, Function, Layout, Published};
pub use self::payload::Payload;
pub use self::proxy_tokens::ProxyTokens;
pub use self::schedule::Schedule;
pub use self::scheduler::Stats;
pub use self::sdk::{Sdk, release_mount};
pub use self::service::{Functions, Reader};
pub use self::settings::{
    Limits, MAX_CONTAINERS, Retries, Scaling, Settings, Template, WebSettings,
};
pub(crate) use self::starter::Starter;
pub use self::stream::Stream;
