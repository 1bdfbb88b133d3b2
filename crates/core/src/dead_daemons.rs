//! Frees what killed daemons have left: their cgroups, and their sandboxes' files.

use std::path::Path;

use sandlot_home::DaemonDir;
use sandlot_runtime::TreeJobs;
use tokio::task::spawn_blocking;

use crate::{Error, Result};

/// Call it before writing anything to the home, since those files may be what fills its disk. It
/// needs no free space itself, and only warns of a failure. Says whether a daemon had died.
pub async fn clear_dead_daemons(home: &Path) -> bool {
    let cleared = clear(home).await;
    cleared.unwrap_or_else(|error| {
        tracing::warn!("clearing up after a dead daemon: {error}");
        true
    })
}

async fn clear(home: &Path) -> Result<bool> {
    let home = home.to_owned();
    let claim = move || match sandlot_home::check(&home) {
        Ok(()) => DaemonDir::claim_dead(&home),
        Err(_) => Ok(Vec::new()),
    };
    let dead = spawn_blocking(claim).await?;
    let dead = dead.map_err(Error::during("listing the home's daemons"))?;
    if dead.is_empty() {
        return Ok(false);
    }
    let (jobs, mut outcome) = (TreeJobs::start().await?, Ok(()));
    for dir in dead {
        outcome = outcome.and(remove(&jobs, dir).await);
    }
    jobs.stop().await;
    outcome.map(|()| true)
}

async fn remove(jobs: &TreeJobs, dir: DaemonDir) -> Result<()> {
    jobs.clear_dead(&dir.id, &dir.runtime_scratch()).await?;
    let step = format!("removing {}", dir.path.display());
    for path in dir.contents().map_err(Error::during(&step))? {
        jobs.remove(&path).await?;
    }
    let removed = spawn_blocking(move || dir.remove()).await?;
    removed.map_err(Error::during(step))
}
