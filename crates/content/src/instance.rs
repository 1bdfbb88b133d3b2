//! Tells which files of the home a power cut may have damaged.
//!
//! Files are not synced as they come. Each has an attribute that says either that it has been
//! synced since, or under which [`MountInstance`] it was last seen whole. Any other file has to be
//! checked before it is used.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, StatxFlags, XattrFlags};

use crate::{Context, Result};

const SEEN_WHOLE: &str = "user.sandlot.whole";
const SYNCED: &str = "synced";

/// Names one mount of the home's filesystem in one boot of the host. While that lasts, what was
/// written reads back as it was written, whether or not it has reached the disk.
#[derive(Clone, Debug)]
pub struct MountInstance(Arc<str>);

impl MountInstance {
    pub fn of(home: &Path) -> Result<Self> {
        // Linux 6.8 brought mount ids that are never reused. Older kernels give the other kind.
        const MNT_ID_UNIQUE: StatxFlags = StatxFlags::from_bits_retain(0x4000);
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id");
        let boot = boot.cannot("read this boot's id")?;
        let wanted = StatxFlags::MNT_ID | MNT_ID_UNIQUE;
        let found = rustix::fs::statx(CWD, home, AtFlags::empty(), wanted);
        let found = found.cannot(format_args!("examine {}", home.display()))?;
        Ok(Self(format!("{} {}", boot.trim(), found.stx_mnt_id).into()))
    }

    /// Whether a file or folder needs no check.
    pub fn trusts(&self, file: &File) -> bool {
        [SYNCED, &self.0].contains(&&*seen_whole(file))
    }

    /// Notes that a file or folder has just been written, or has passed a check.
    pub fn note_whole(&self, file: &File) {
        let boot = |text: &str| text.split_once(' ').map(|parts| parts.0.to_owned());
        match seen_whole(file) {
            seen if seen == SYNCED => {}
            // What an earlier boot wrote has now been read from the disk.
            seen if boot(&seen).is_some_and(|earlier| Some(earlier) != boot(&self.0)) => {
                Self::note_synced(file)
            }
            _ => mark(file, &self.0),
        }
    }

    pub fn is_synced(file: &File) -> bool {
        seen_whole(file) == SYNCED
    }

    pub fn note_synced(file: &File) {
        mark(file, SYNCED);
    }
}

fn seen_whole(file: &File) -> String {
    let mut value = [0; 128];
    let length = rustix::fs::fgetxattr(file, SEEN_WHOLE, &mut value[..]).unwrap_or(0);
    String::from_utf8_lossy(&value[..length]).into_owned()
}

/// If this fails, the file is only checked again.
fn mark(file: &File, value: &str) {
    _ = rustix::fs::fsetxattr(file, SEEN_WHOLE, value.as_bytes(), XattrFlags::empty());
}
