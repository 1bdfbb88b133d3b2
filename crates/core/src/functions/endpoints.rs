//! The addresses of web endpoints. Each stays open while its app has that function.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use sandlot_net::Network;
use tokio_util::sync::CancellationToken;

use super::{Api, WebSettings};
use crate::apps::App;
use crate::store::Object;
use crate::{Error, Result};

/// Each takes a descriptor of the daemon.
const MAX_ENDPOINTS: usize = 1000;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Route {
    pub app_id: String,
    pub function_name: String,
    /// Of the class. Empty for a plain function.
    pub method: String,
}

pub struct Endpoint {
    pub route: Route,
    pub closed: CancellationToken,
    /// It decides the usual address.
    label: String,
    address: Mutex<Address>,
}

struct Address {
    url: String,
    is_usual: bool,
}

impl Endpoint {
    pub fn url(&self) -> String {
        self.address.lock().url.clone()
    }
}

pub(super) struct Endpoints {
    network: Network,
    api: Arc<dyn Api>,
    stopping: CancellationToken,
    open: tokio::sync::Mutex<HashMap<(Route, String), Arc<Endpoint>>>,
}

impl Endpoints {
    pub fn new(network: Network, api: Arc<dyn Api>, stopping: CancellationToken) -> Self {
        Self {
            network,
            api,
            stopping,
            open: Default::default(),
        }
    }

    /// Those of one function, by method. One that is open already is used again.
    pub async fn open(
        &self,
        app: &Object<App>,
        function_name: &str,
        web: &BTreeMap<String, WebSettings>,
    ) -> Result<BTreeMap<String, Arc<Endpoint>>> {
        let mut endpoints = BTreeMap::new();
        for (method, settings) in web {
            let route = Route {
                app_id: app.id.clone(),
                function_name: function_name.to_owned(),
                method: method.clone(),
            };
            let label = label(app, &route, settings);
            endpoints.insert(method.clone(), self.open_one(route, label).await?);
        }
        Ok(endpoints)
    }

    async fn open_one(&self, route: Route, label: String) -> Result<Arc<Endpoint>> {
        let (mut open, key) = (self.open.lock().await, (route.clone(), label.clone()));
        if let Some(endpoint) = open.get(&key) {
            return Ok(endpoint.clone());
        }
        if open.len() >= MAX_ENDPOINTS {
            return Err(Error::Exhausted(format!(
                "A sandlot daemon serves at most {MAX_ENDPOINTS} web endpoints. Stop an app that has some."
            )));
        }
        let listener = self.network.listen_for_endpoint(&label).await?;
        let endpoint = Arc::new(Endpoint {
            route,
            closed: self.stopping.child_token(),
            label,
            address: Mutex::new(Address {
                url: listener.url(),
                is_usual: listener.is_at_usual_address(),
            }),
        });
        self.api.serve_endpoint(listener, endpoint.clone());
        open.insert(key, endpoint.clone());
        Ok(endpoint)
    }

    /// Closes the app's endpoints, but for those in `kept`.
    pub async fn close(&self, app_id: &str, kept: &[&Arc<Endpoint>]) {
        self.open.lock().await.retain(|_, endpoint| {
            let is_kept = endpoint.route.app_id != app_id
                || kept.iter().any(|each| Arc::ptr_eq(each, endpoint));
            if !is_kept {
                endpoint.closed.cancel();
            }
            is_kept
        });
    }

    /// Also listens at each usual address that another daemon had and has given up.
    pub async fn take_usual_addresses(&self) {
        for endpoint in self.open.lock().await.values() {
            if !endpoint.address.lock().is_usual
                && let Ok(listener) = self.network.listen_for_endpoint(&endpoint.label).await
                && listener.is_at_usual_address()
            {
                let url = listener.url();
                *endpoint.address.lock() = Address {
                    url,
                    is_usual: true,
                };
                self.api.serve_endpoint(listener, endpoint.clone());
            }
        }
    }
}

/// Like the first part of the host name that Modal would give it.
fn label(app: &Object<App>, route: &Route, settings: &WebSettings) -> String {
    let function = route.function_name.trim_end_matches(".*");
    let mut words = match &settings.label {
        Some(label) => vec![&**label],
        None => vec![app.title(), function, &route.method],
    };
    if !app.body.is_for_deployment() {
        words.push(settings.dev_suffix.as_deref().unwrap_or("dev"));
    }
    words.retain(|word| !word.is_empty());
    let label = format!("{}--{}", app.environment, words.join("-"));
    label.replace(|c: char| !c.is_ascii_alphanumeric(), "-")
}
