//! Volumes.

use sandlot_runtime::{Container, Mount};

use crate::{Error, Result};

#[derive(Debug, Clone)]
pub struct VolumeMount {
    pub volume_id: String,
    pub path: String,
    pub read_only: bool,
    pub sub_path: Option<String>,
}

pub struct Volumes;

impl Volumes {
    pub(crate) async fn mount(&self, mounts: &[VolumeMount]) -> Result<Mounted> {
        match mounts {
            [] => Ok(Mounted),
            _ => Err(Error::Unsupported(
                "sandlot does not mount volumes yet.".into(),
            )),
        }
    }
}

/// The volumes of one container.
pub(crate) struct Mounted;

impl Mounted {
    pub fn mounts(&self) -> Vec<Mount> {
        Vec::new()
    }

    pub async fn commit(&self, _: &Container) -> Result<()> {
        Ok(())
    }

    pub async fn reload(&self, _: &Container) -> Result<()> {
        Ok(())
    }

    /// Runs until it is dropped.
    pub async fn commit_in_background(&self, _: &Container) {}
}
