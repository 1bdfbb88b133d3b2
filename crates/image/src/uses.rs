//! When images were last used, kept as the times of empty files so that a use writes no database.
//!
//! A daemon also has such a file for each image that it has handed to a client, and for each series
//! of snapshots that may still grow. Those end with the daemon. Every call blocks.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use sandlot_content::{Context, Result, ensure, list};

use crate::paths::StorePaths;

/// How long after its last use an image stays that a running daemon has handed out.
const HANDED_OUT_LIFETIME: Duration = Duration::from_secs(24 * 3600);
const HANDED_OUT: &str = "handed-out";
const SERIES: &str = "series";

pub struct Uses {
    used: PathBuf,
    own: PathBuf,
}

impl Uses {
    pub fn new(paths: &StorePaths, daemon_id: &str) -> Self {
        Self {
            used: paths.root.join("used"),
            own: paths.scratch_of(daemon_id),
        }
    }

    pub fn hand_out(&self, id: &str) {
        touch_or_create(&self.own.join(HANDED_OUT), id);
    }

    pub fn note_use(&self, id: &str, is_cache: bool) {
        _ = touch(&self.own.join(HANDED_OUT).join(id));
        if is_cache {
            touch_or_create(&self.used, id);
        }
    }

    /// In seconds since 1970.
    pub fn last_use(&self, id: &str) -> Option<u64> {
        let time = fs::metadata(self.used.join(id)).ok()?.modified().ok()?;
        Some(time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs())
    }

    pub fn forget(&self, id: &str) {
        _ = fs::remove_file(self.used.join(id));
    }

    pub fn open_series(&self, id: &str) -> Result<OpenSeries> {
        let path = ensure(&self.own.join(SERIES))?.join(id);
        File::create(&path).cannot("start a series of snapshots")?;
        Ok(OpenSeries(path))
    }
}

/// While this lives, a series keeps all of its layers for as long as any of its snapshots exists.
pub struct OpenSeries(PathBuf);

impl Drop for OpenSeries {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}

/// What the home's running daemons hold.
#[derive(Default)]
pub struct Holds {
    pub daemons: HashSet<String>,
    pub images: HashSet<String>,
    pub series: HashSet<String>,
}

impl Holds {
    pub fn read(paths: &StorePaths) -> Result<Self> {
        let daemons = sandlot_home::live_daemons(&paths.home).cannot("list the home's daemons")?;
        let mut holds = Self::default();
        for daemon in &daemons {
            let scratch = paths.scratch_of(daemon);
            let folder = scratch.join(HANDED_OUT);
            let is_recent = |id: &String| !is_idle(&folder.join(id), HANDED_OUT_LIFETIME);
            (holds.images).extend(list(&folder)?.into_iter().filter(is_recent));
            holds.series.extend(list(&scratch.join(SERIES))?);
        }
        Ok(Self { daemons, ..holds })
    }

    pub fn release(&self, paths: &StorePaths, image_id: &str) {
        for daemon in &self.daemons {
            _ = fs::remove_file(paths.scratch_of(daemon).join(HANDED_OUT).join(image_id));
        }
    }
}

pub fn is_idle(path: &Path, time: Duration) -> bool {
    let modified = fs::metadata(path).and_then(|metadata| metadata.modified());
    modified.is_ok_and(|modified| modified.elapsed().is_ok_and(|idle| idle >= time))
}

pub fn touch(path: &Path) -> std::io::Result<()> {
    File::open(path)?.set_modified(SystemTime::now())
}

/// A full disk must not keep a stored image from being used.
fn touch_or_create(folder: &Path, name: &str) {
    let path = folder.join(name);
    if touch(&path).is_err() && ensure(folder).is_ok() {
        _ = File::create(path);
    }
}
