//! Asks registries for images, once for all who want the same one, and remembers which are silent.

mod client;
mod credentials;
mod endpoint;
mod failure;
mod http;
mod pull;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sandlot_content::{Error, ErrorKind, Result};

pub use credentials::Credentials;
pub use http::USER_AGENT;
pub use pull::Remote;

use crate::reference::DOCKER_HUB;
use crate::{Record, Reference, key_of};
use client::Client;
use credentials::Login;
use endpoint::Endpoint;
use failure::Failure;
use http::Http;

/// After a wait this long for nothing, a registry is left alone for [`QUIET_TIME`].
const SLOW_SILENCE: Duration = Duration::from_secs(1);
const QUIET_TIME: Duration = Duration::from_secs(60);
/// How long a manifest also serves those who found the store without it just before its pull ended.
const REUSE_TIME: Duration = Duration::from_secs(5);

/// The last answer for one name and login, and when it came. It is locked during a look-up.
type LastAnswer = Arc<tokio::sync::Mutex<Option<(Instant, Answer)>>>;

pub struct Registries {
    /// Asked in place of Docker Hub.
    mirror: Option<Endpoint>,
    http: Arc<Http>,
    answers: Mutex<HashMap<String, LastAnswer>>,
    /// Since when each host has been silent, and why.
    silent: Mutex<HashMap<String, (Instant, String)>>,
}

#[derive(Clone)]
pub enum Answer {
    Image(Arc<Remote>),
    /// It still has the stored image under that name.
    Unchanged,
    /// Why nothing answered.
    Silence(String),
    /// It asks for more patience than we have, in these words.
    Busy(String),
    Refusal(ErrorKind, String),
}

impl Registries {
    pub fn new(mirror: Option<&str>) -> Result<Self> {
        let mirror = mirror.filter(|url| !url.is_empty());
        Ok(Self {
            mirror: mirror.map(Endpoint::of_mirror).transpose()?,
            http: Arc::default(),
            answers: Mutex::default(),
            silent: Mutex::default(),
        })
    }

    /// `stored` is what the store has under this name. Without a login, Docker's is used.
    pub async fn ask(
        &self,
        reference: &Reference,
        login: Option<&Credentials>,
        stored: Option<&Record>,
    ) -> Answer {
        let asked = Instant::now();
        let known = stored
            .map(|image| image.digests.clone())
            .unwrap_or_default();
        let secret = login.map(|login| (&login.username, &login.password));
        let last = self.last_answer(key_of(&(reference.to_string(), secret, &known)));
        let mut last = last.lock().await;
        if let Some((time, answer)) = &*last {
            let is_current = |remote| Arc::strong_count(remote) > 1 || time.elapsed() < REUSE_TIME;
            if *time >= asked
                || matches!(answer, Answer::Image(it) if stored.is_none() && is_current(it))
            {
                return answer.clone();
            }
        }
        let answer = self.look_up(reference, login, &known).await;
        last.insert((Instant::now(), answer)).1.clone()
    }

    fn last_answer(&self, key: String) -> LastAnswer {
        let mut answers = self.answers.lock();
        if answers.len() == answers.capacity() {
            let is_recent = |(time, _): &(Instant, Answer)| time.elapsed() < QUIET_TIME * 60;
            answers.retain(|_, last| {
                last.try_lock()
                    .map_or(true, |it| it.as_ref().is_none_or(is_recent))
            });
        }
        answers.entry(key).or_default().clone()
    }

    async fn look_up(
        &self,
        reference: &Reference,
        login: Option<&Credentials>,
        known: &BTreeSet<String>,
    ) -> Answer {
        let endpoint = (self.mirror.clone()).filter(|_| reference.registry == DOCKER_HUB);
        let endpoint = endpoint.unwrap_or_else(|| Endpoint::of(&reference.registry));
        if let Some((since, cause)) = self.silent.lock().get(&endpoint.host)
            && since.elapsed() < QUIET_TIME
        {
            return Answer::Silence(cause.clone());
        }
        let start = Instant::now();
        let look_up = async {
            let login = match login {
                Some(login) => Some(Login::Password(login.clone())),
                None => credentials::from_docker_config(&endpoint.host).await?,
            };
            let client = Client::new(self.http.clone(), &endpoint, &reference.repository, login)?;
            if !known.is_empty()
                && (client.digest_of(&reference.version).await?)
                    .is_some_and(|it| known.contains(&it))
            {
                return Ok(Answer::Unchanged);
            }
            Ok(Answer::Image(Arc::new(
                Remote::read(client, reference).await?,
            )))
        };
        match look_up.await {
            Ok(answer) => answer,
            Err(
                Failure::Unreachable(cause) | Failure::TimedOut(cause) | Failure::Broken(cause),
            ) => {
                if start.elapsed() > SLOW_SILENCE {
                    (self.silent.lock()).insert(endpoint.host, (Instant::now(), cause.clone()));
                }
                Answer::Silence(cause)
            }
            Err(Failure::Busy(words, _)) => Answer::Busy(words),
            Err(failure) => {
                let error = Error::from(failure);
                Answer::Refusal(error.kind(), error.to_string())
            }
        }
    }
}
