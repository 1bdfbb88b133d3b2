//! Which failures of a request are tried again, and for how long.

use std::time::Duration;

use sandlot_content::{Error, with_causes};

const RETRY_DELAYS_MS: [u64; 3] = [100, 500, 2000];
/// The most that one request waits in all for a server that names a time to come back.
const MAX_PATIENCE: Duration = Duration::from_secs(60);

pub enum Failure {
    /// The connection was refused, or the name is unknown.
    Unreachable(String),
    /// Tried once more, since one packet may have been lost.
    TimedOut(String),
    /// Broken off, or a server's error: worth another try, and silence if it lasts.
    Broken(String),
    /// The server asks for patience, perhaps for a stated time.
    Busy(String, Option<Duration>),
    /// It sent other bytes than it promised.
    Corrupt(String),
    Final(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        use Failure::*;
        match failure {
            Unreachable(why) | TimedOut(why) | Broken(why) | Busy(why, _) | Corrupt(why) => {
                Self::Failed(why)
            }
            Final(error) => error,
        }
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        let (is_timeout, is_connect) = (error.is_timeout(), error.is_connect());
        let host = error
            .url()
            .and_then(|url| url.host_str())
            .map(|host| format!("{host}: "));
        // A blob's URL may hold a signature.
        let text = host.unwrap_or_default() + &with_causes(&error.without_url());
        match (is_timeout, is_connect) {
            (true, _) => Self::TimedOut(text),
            (_, true) => Self::Unreachable(text),
            _ => Self::Broken(text),
        }
    }
}

/// What one request has used of its tries.
#[derive(Default)]
pub struct Retries {
    tries: usize,
    has_timed_out: bool,
    waited: Duration,
}

impl Retries {
    /// Waits for the next try, or gives the failure back if there is none.
    pub async fn after(&mut self, failure: Failure) -> Result<(), Failure> {
        let Some(delay) = RETRY_DELAYS_MS
            .get(self.tries)
            .copied()
            .map(Duration::from_millis)
        else {
            return Err(failure);
        };
        let delay = match &failure {
            Failure::TimedOut(_) if !std::mem::replace(&mut self.has_timed_out, true) => delay,
            Failure::Busy(_, Some(asked)) if *asked <= MAX_PATIENCE.saturating_sub(self.waited) => {
                delay.max(*asked)
            }
            Failure::Busy(_, None) | Failure::Broken(_) | Failure::Corrupt(_) => delay,
            _ => return Err(failure),
        };
        (self.tries, self.waited) = (self.tries + 1, self.waited + delay);
        tokio::time::sleep(delay).await;
        Ok(())
    }
}

pub async fn with_retries<T, F: Future<Output = Result<T, Failure>>>(
    request: impl Fn() -> F,
) -> Result<T, Failure> {
    let mut retries = Retries::default();
    loop {
        match request().await {
            Err(failure) => retries.after(failure).await?,
            answer => return answer,
        }
    }
}
