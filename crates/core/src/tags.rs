//! The tags that users put on sandboxes and apps.

use std::collections::BTreeMap;

use crate::{Error, Result};

pub type Tags = BTreeMap<String, String>;

const MAX_BYTES: usize = 64 << 10;

pub(crate) fn check(tags: &Tags) -> Result<()> {
    let sizes = tags.iter().map(|(name, value)| name.len() + value.len());
    if sizes.sum::<usize>() > MAX_BYTES {
        return Err(Error::Invalid(
            "Tags are limited to 64 KiB in all. Keep larger data in a file.".into(),
        ));
    }
    Ok(())
}
