//! Names of users and groups, from an image's own files.

use std::io::Read;
use std::path::Path;

use crate::failure::{Context, Failure};
use crate::stack::Stack;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// Reads `user[:group]` as COPY does: with no group, the group's number is the user's.
pub fn resolve(image: &Stack, owner: &str) -> Result<(u64, u64), Failure> {
    let (user, group) = owner.split_once(':').unwrap_or((owner, ""));
    let uid = look_up(image, "/etc/passwd", user)?;
    match group {
        "" => Ok((uid, uid)),
        group => Ok((uid, look_up(image, "/etc/group", group)?)),
    }
}

fn look_up(image: &Stack, table: &str, name: &str) -> Result<u64, Failure> {
    if let Ok(id) = name.parse() {
        return Ok(id);
    }
    let mut bytes = Vec::new();
    if let Some(file) = image.open_file(Path::new(table))? {
        file.take(MAX_FILE_BYTES)
            .read_to_end(&mut bytes)
            .at("read", table)?;
    }
    let id = String::from_utf8_lossy(&bytes).lines().find_map(|line| {
        let mut fields = line.split(':');
        (fields.next()? == name).then(|| fields.nth(1)?.parse().ok())?
    });
    id.ok_or_else(|| Failure::invalid(format!("the image's {table} has no entry for {name:?}")))
}
