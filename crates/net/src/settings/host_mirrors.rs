//! The mirror settings that this daemon gives to containers.

use std::path::Path;

use sandlot_recording::MirrorSettings;
use tokio::sync::OnceCell;

use super::{Environment, Mirrors};
use crate::Result;
use crate::error::unblock;

pub(crate) struct HostMirrors {
    /// In a replay, they take the place of the host's.
    recorded: Option<MirrorSettings>,
    /// Read on first use: most daemons build nothing.
    mirrors: OnceCell<Mirrors>,
}

impl HostMirrors {
    pub fn new(recorded: Option<MirrorSettings>) -> Self {
        Self {
            recorded,
            mirrors: OnceCell::new(),
        }
    }

    pub async fn get(&self) -> Result<&Mirrors> {
        let read = || {
            let recorded = self.recorded.clone();
            unblock(move || match recorded {
                Some(recorded) => Ok(read_host().replaced_by(&recorded.variables)),
                None => Ok(read_host()),
            })
        };
        self.mirrors.get_or_try_init(read).await
    }

    /// Blocks. What a new recording keeps of the host's settings.
    pub fn for_recording(are_shared: bool) -> MirrorSettings {
        let variables = read_host().without_credentials().locations();
        MirrorSettings {
            shared: are_shared && !variables.is_empty(),
            variables,
        }
    }
}

fn read_host() -> Mirrors {
    Mirrors::read(&Environment::current(), Path::new("/etc"))
}
