//! What the two layer targets share.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use sandlot_tree::{Dialect, Limits, Target, pack, remove, unpack, unpack_named};

const LIMITS: Limits = Limits {
    entries: 200,
    bytes: 1 << 20,
    attribute_bytes: 1 << 20,
};

/// Unpacks archives on top of each other, beside a file named `victim`. Whatever they hold, nothing
/// outside their layers may change, and each accepted layer must survive `image save` and `load`.
pub fn unpack_stack(archives: &[Vec<u8>], dialect: Dialect) {
    let scratch = tempfile::tempdir().unwrap();
    let (victim, layers) = (scratch.path().join("victim"), scratch.path().join("layers"));
    fs::write(&victim, "untouched").unwrap();
    fs::create_dir(&layers).unwrap();
    let before = state(&victim);

    let mut lowers = Vec::new();
    for (number, archive) in archives.iter().enumerate() {
        let target = |name| Target {
            into: layers.join(format!("{name}{number}")),
            lowers: lowers.clone(),
            limits: LIMITS,
        };
        let (first, mut copy) = (target("layer"), target("copy"));
        if unpack(&archive[..], &first, dialect, "/").is_err() {
            break;
        }
        let mut packed = Vec::new();
        pack(&first.into, &mut packed).unwrap();
        copy.limits = Limits::default();
        unpack(&packed[..], &copy, Dialect::Native, "/").unwrap();
        lowers.push(first.into);
    }

    assert_eq!(state(&victim), before);
    for entry in fs::read_dir(&layers).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        assert!(name.starts_with("layer") || name.starts_with("copy"));
    }
    remove(&layers).unwrap();
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 1);
}

/// Unpacks an archive as `sandlot cp` does. Whatever it holds, only the copy may appear.
pub fn unpack_copy(archive: &[u8]) {
    let scratch = tempfile::tempdir().unwrap();
    let (victim, draft) = (scratch.path().join("victim"), scratch.path().join("draft"));
    fs::write(&victim, "untouched").unwrap();
    fs::create_dir(&draft).unwrap();
    let before = state(&victim);
    _ = unpack_named(archive, &draft);
    assert_eq!(state(&victim), before);
    assert!(fs::read_dir(&draft).unwrap().count() <= 1);
    remove(&draft).unwrap();
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 1);
}

fn state(file: &Path) -> (Vec<u8>, [u64; 3]) {
    let metadata = fs::metadata(file).unwrap();
    let numbers = [
        metadata.nlink(),
        metadata.mode().into(),
        metadata.mtime() as u64,
    ];
    (fs::read(file).unwrap(), numbers)
}
