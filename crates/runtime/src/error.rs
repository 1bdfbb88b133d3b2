use std::fmt::Display;
use std::io;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{step}: {cause}")]
    Io { step: String, cause: io::Error },
    /// A step that the kernel refused to an agent.
    #[error(transparent)]
    Agent(#[from] sandlot_agent::Failure),
    #[error(transparent)]
    Tree(#[from] sandlot_tree::Failure),
    /// Something that this host cannot do as it is set up.
    #[error("{problem}. {fix}")]
    Host { problem: String, fix: String },
    #[error("{0}")]
    Invalid(String),
    /// A request that no back end of this daemon serves.
    #[error("{0}")]
    Unsupported(String),
    #[error("{0} is in use: close the files in it, and move working directories out of it")]
    Busy(String),
    #[error("nothing is mounted at {0}")]
    NotMounted(String),
    #[error("the container has ended")]
    Gone,
}

impl Error {
    pub(crate) fn host(problem: impl Display, fix: impl Display) -> Self {
        Self::Host {
            problem: problem.to_string(),
            fix: fix.to_string(),
        }
    }
}

pub(crate) trait Step<T> {
    /// Names what was being done, should it have failed.
    fn step(self, step: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: impl Display) -> Result<T> {
        self.map_err(|error| {
            let (step, cause) = (step.to_string(), error.into());
            match crate::remedy::for_cause(&cause) {
                Some(fix) => Error::host(format_args!("{step}: {cause}"), fix),
                None => Error::Io { step, cause },
            }
        })
    }
}

/// Runs file work off the async threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let done = tokio::task::spawn_blocking(work).await;
    done.step("waiting for a worker thread")?
}
