//! The layer that takes a series of snapshots from its last one to a container's present files.
//!
//! The earlier layers of the series are never opened. A manifest stands for them, so a snapshot
//! costs the same however many came before it.

mod manifest;
mod output;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use crate::entry::{Entry, Kind};
use crate::failure::{Context, Failure};
use crate::stack::{Directory, Found, Stack};
use crate::walk::Pending;
use crate::{NewLayer, Target, Usage, path};
use manifest::{Listing, Manifest, Proof, Seen, Stamp};
use output::Output;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Changes {
    pub layer: NewLayer,
    /// Of all the files in the upper directory.
    pub live: Usage,
}

/// A directory's places in the new manifest and in the last one.
type Indexes = (usize, Option<usize>);

/// One name of a file that has several.
struct LinkName {
    parent: usize,
    path: PathBuf,
    stamp: Stamp,
    has_changed: bool,
}

struct Comparison {
    output: Output,
    pending: Pending<Indexes>,
    last: Manifest,
    next: Manifest,
    /// By inode. A hard link cannot span layers, so all names of a file are stored together.
    links: BTreeMap<u64, Vec<LinkName>>,
    live: Usage,
    /// Set when the series hides something of the image that the container sees. No layer on top
    /// can bring that back.
    must_restart: bool,
}

/// `None` if the series has to start anew, with no `last` manifest.
pub fn copy_changes(
    upper: &Path,
    last: Option<impl Read>,
    next: impl Write,
    target: &Target,
) -> Result<Option<Changes>, Failure> {
    let last = last.map(Manifest::read).transpose();
    let last = last.at("read", "the last snapshot's list of files")?;
    let stack = Stack::open(&[&target.lowers[..], &[upper.to_owned()]].concat())?;
    let mut comparison = Comparison {
        output: Output::create(target, &stack.root())?,
        pending: Pending::new(stack.root(), (0, last.is_some().then_some(0))),
        last: last.unwrap_or_default(),
        next: Manifest(vec![Listing::new()]),
        links: BTreeMap::new(),
        live: Usage::default(),
        must_restart: false,
    };
    while let Some((path, directory, indexes)) = comparison.pending.pop()? {
        comparison.compare_directory(&path, &directory, indexes)?;
        if comparison.must_restart {
            return Ok(None);
        }
    }
    for (inode, names) in std::mem::take(&mut comparison.links) {
        if names.iter().any(|name| name.has_changed) {
            comparison.copy_linked(&stack, inode, &names)?;
        }
    }
    (comparison.next.write(next)).at("write", "the snapshot's list of files")?;
    Ok(Some(Changes {
        live: comparison.live,
        layer: target.describe(comparison.output.finish()?)?,
    }))
}

impl Comparison {
    fn compare_directory(
        &mut self,
        parent: &Path,
        directory: &Directory,
        (index, last): Indexes,
    ) -> Result<(), Failure> {
        let last = last.and_then(|last| self.last.0.get_mut(last));
        let mut unmatched = last.map(std::mem::take).unwrap_or_default();
        let image = directory.below_top();
        let is_in_image = |name: &OsStr| image.find_visible(name).map(|found| found.is_some());
        let mut upper = directory.clone();
        upper.parts.retain(|part| part.0 == 0);

        for (name, found) in upper.list().at("list", parent)? {
            let (path, key) = (parent.join(&name), manifest::key(&name));
            path::check_length(&path)?;
            let before = unmatched.get(&key).copied();
            let seen = match found.file_type() {
                FileType::Directory => self.compare_child(index, path, directory, before)?,
                FileType::RegularFile | FileType::Symlink | FileType::Fifo => {
                    self.compare_file(index, path, &found, before)?
                }
                // A whiteout, or a socket, which no layer holds. Either hides the image's file.
                _ if is_in_image(&name).at("look up", &path)? => {
                    if !matches!(before, Some(Seen::Whiteout)) {
                        self.output.write(index, path, Kind::Whiteout)?;
                    }
                    Some(Seen::Whiteout)
                }
                _ => None,
            };
            if let Some(seen) = seen {
                unmatched.remove(&key);
                self.next.0[index].insert(key, seen);
            }
        }

        for key in unmatched.keys() {
            let name = manifest::name_of(key);
            let path = parent.join(OsStr::from_bytes(&name));
            self.must_restart |= is_in_image(OsStr::from_bytes(&name)).at("look up", &path)?;
            self.output.write(index, path, Kind::Whiteout)?;
        }
        Ok(())
    }

    /// `None` if the directory has gone since it was listed.
    fn compare_child(
        &mut self,
        parent: usize,
        path: PathBuf,
        directory: &Directory,
        before: Option<Seen>,
    ) -> Result<Option<Seen>, Failure> {
        let name = path.file_name().unwrap_or_default();
        let child = directory.child(name).at("open", &path)?;
        let (Some((0, _)), Some(meta)) = (child.parts.first(), child.meta().at("read", &path)?)
        else {
            return Ok(None);
        };
        let (merges, checksum) = (child.parts.len() > 1, self.output.checksum_of(&meta));
        let last = match before {
            Some(Seen::Directory {
                index,
                merges: merged,
                meta,
            }) if merged == merges => Some((index, meta)),
            _ => None,
        };
        let replaces = before.is_some() && last.is_none();
        self.must_restart |= replaces && merges;
        let hides_image = || {
            directory
                .below_top()
                .find_visible(name)
                .map(|it| it.is_some())
        };
        let opaque =
            last.is_none() && !merges && (replaces || hides_image().at("look up", &path)?);

        let index = self.next.0.len();
        self.next.0.push(Listing::new());
        self.pending
            .push(path.clone(), child, (index, last.map(|last| last.0)));
        let kind = Kind::Directory { opaque };
        self.output
            .note_directory(parent, Entry { path, meta, kind });
        if last.is_none_or(|last| last.1 != checksum) {
            self.output.write_directory(index)?;
        }
        Ok(Some(Seen::Directory {
            index,
            merges,
            meta: checksum,
        }))
    }

    /// `None` if the file has gone since it was listed.
    fn compare_file(
        &mut self,
        parent: usize,
        path: PathBuf,
        found: &Found,
        before: Option<Seen>,
    ) -> Result<Option<Seen>, Failure> {
        let (stat, stamp) = (&found.stat, Stamp::of(&found.stat));
        let bytes = (stat.st_size as u64).min(stat.st_blocks as u64 * 512);
        self.live.bytes = self.live.bytes.saturating_add(bytes);
        self.live.entries += 1;
        let mut proof = match before {
            Some(Seen::File(stored, proof)) if stored == stamp => {
                self.output.confirm(&path, found, proof)?
            }
            _ => None,
        };
        if stat.st_nlink > 1 {
            self.links.entry(stat.st_ino).or_default().push(LinkName {
                has_changed: proof.is_none(),
                parent,
                path,
                stamp,
            });
            proof = proof.or(Some(Proof::None));
        } else if proof.is_none() {
            proof = self.output.copy(parent, &path, found)?;
        }
        Ok(proof.map(|proof| Seen::File(stamp, proof)))
    }

    /// Copies the first name that still leads to the file, and links the others to it.
    fn copy_linked(
        &mut self,
        stack: &Stack,
        inode: u64,
        names: &[LinkName],
    ) -> Result<(), Failure> {
        let mut first = None;
        for name in names {
            let proof = match (first, stack.find(&name.path)?) {
                (Some((target, proof)), _) => {
                    let link = Kind::HardLink(PathBuf::clone(target));
                    self.output.write(name.parent, name.path.clone(), link)?;
                    Some(proof)
                }
                (None, Some(found)) if found.depth == 0 && found.stat.st_ino == inode => {
                    let proof = self.output.copy(name.parent, &name.path, &found)?;
                    first = proof.map(|proof| (&name.path, proof));
                    proof
                }
                _ => None,
            };
            // A later whiteout for a name that was not stored needs a directory to lie over.
            self.output.write_directory(name.parent)?;
            let key = manifest::key(name.path.file_name().unwrap_or_default());
            let seen = Seen::File(name.stamp, proof.unwrap_or(Proof::None));
            self.next.0[name.parent].insert(key, seen);
        }
        Ok(())
    }
}
