//! Where a container's volumes lie, and how that differs from Modal.

use std::path::{Component, Path, PathBuf};

use sandlot_runtime::TreeJobs;
use sandlot_tree::Request;
use sandlot_tree::volume::parse_path;

use crate::text::quoted;
use crate::{Error, Result};

const MAX_MOUNTS: usize = 100;
/// Modal mounts each volume in here, under its id, and puts a link at the path that was asked for.
const MODAL_MOUNTS: &str = "/__modal/volumes";

#[derive(Debug, Clone)]
pub struct VolumeMount {
    pub volume_id: String,
    pub path: String,
    pub read_only: bool,
    pub sub_path: Option<String>,
    pub background_commits: bool,
}

impl VolumeMount {
    pub(super) fn folder(&self) -> &str {
        self.sub_path.as_deref().unwrap_or_default()
    }

    pub(super) fn lies_in(&self, other: &Self) -> bool {
        Path::new(&self.path).starts_with(&other.path)
    }
}

pub(crate) struct Layout {
    /// Each comes before those inside it.
    pub(super) mounts: Vec<VolumeMount>,
    /// As they were asked for.
    paths: Vec<String>,
    /// Paths and targets.
    pub links: Vec<(String, String)>,
    pub(super) is_strict: bool,
}

impl Layout {
    pub fn new(mounts: &[VolumeMount]) -> Result<Self> {
        if mounts.len() > MAX_MOUNTS {
            let problem = format!("A container mounts at most {MAX_MOUNTS} volumes.");
            return Err(Error::Invalid(problem + " Use folders of one volume."));
        }
        let mut mounts = mounts.to_vec();
        mounts.sort_by(|left, right| Path::new(&left.path).cmp(Path::new(&right.path)));
        for (index, mount) in mounts.iter().enumerate() {
            check(mount, mounts[..index].iter().rfind(|it| mount.lies_in(it)))?;
        }
        Ok(Self {
            paths: mounts.iter().map(|mount| mount.path.clone()).collect(),
            mounts,
            links: Vec::new(),
            is_strict: false,
        })
    }

    /// Moves the mounts to where Modal has them, and one that lies in another moves with it. A v1
    /// volume then has no hard links.
    pub fn make_strict(&mut self) {
        self.is_strict = true;
        for mount in &mut self.mounts {
            let moved = self.links.last().and_then(|(link, target)| {
                Some(Path::new(target).join(Path::new(&mount.path).strip_prefix(link).ok()?))
            });
            if let Some(moved) = moved {
                mount.path = moved.to_string_lossy().into_owned();
                continue;
            }
            let mut target = format!("{MODAL_MOUNTS}/{}", mount.volume_id);
            if self.links.iter().any(|(_, taken)| *taken == target) {
                target += &format!("-{}", self.links.len());
            }
            let link = std::mem::replace(&mut mount.path, target.clone());
            self.links.push((link, target));
        }
    }

    pub fn has_volume_at(&self, path: &str) -> bool {
        let mounted = self.mounts.iter().map(|mount| &mount.path);
        (self.paths.iter().chain(mounted)).any(|it| Path::new(it) == Path::new(path))
    }

    /// The first volume's path at which the image's `layers` have files.
    pub async fn over_files(&self, jobs: &TreeJobs, layers: &[PathBuf]) -> Result<Option<&str>> {
        if self.paths.is_empty() {
            return Ok(None);
        }
        let (paths, stack) = (self.paths.clone(), layers.to_vec());
        let find = move || Vec::from_iter(paths.iter().map(|path| may_exist(&stack, path)));
        let may_exist = tokio::task::spawn_blocking(find).await?;
        for (path, _) in self.paths.iter().zip(may_exist).filter(|(_, may)| *may) {
            let request = Request::Glob {
                layers: layers.to_vec(),
                pattern: format!("{}/?*", glob::Pattern::escape(path)),
            };
            let names = jobs.run::<Vec<String>>(&request, None, None).await;
            if names.is_ok_and(|names| !names.is_empty()) {
                return Ok(Some(path));
            }
        }
        Ok(None)
    }

    /// Whether a command, or a script in its arguments, would notice that a volume's path is a link.
    pub fn would_show_link(&self, argv: &[String]) -> bool {
        if self.paths.is_empty() || self.is_strict {
            return false;
        }
        let is_break = |c: char| c.is_whitespace() || "\"'`;&|()".contains(c);
        let words = argv.iter().flat_map(|argument| argument.split(is_break));
        let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
        let is_volume = |word: &&str| {
            self.paths
                .iter()
                .any(|it| it.trim_end_matches('/') == *word)
        };
        (1..words.len()).any(|at| {
            is_volume(&words[at])
                && matches!(
                    words[..at],
                    [.., "find" | "realpath" | "readlink"]
                        | [.., "realpath" | "readlink", "-f" | "-e" | "-m"]
                        | [.., "test" | "[" | "[[" | "!", "-L" | "-h"]
                )
        })
    }
}

fn check(mount: &VolumeMount, outer: Option<&VolumeMount>) -> Result<()> {
    parse_path(mount.folder())?;
    let path = Path::new(&mount.path);
    let problem = if !path.is_absolute() || path.file_name().is_none() {
        "give an absolute path below the root"
    } else if path.components().any(|part| part == Component::ParentDir) {
        "give a path without `..`"
    } else if parse_path(&mount.path).is_err() {
        "the path is too long, or holds a NUL"
    } else if outer.is_some_and(|outer| outer.lies_in(mount)) {
        "another volume is mounted there"
    } else if outer.is_some_and(|outer| outer.read_only) {
        "it lies in a read-only volume"
    } else {
        return Ok(());
    };
    Err(Error::Invalid(format!(
        "Cannot mount a volume at {}: {problem}.",
        quoted(&mount.path)
    )))
}

/// Spares most containers a tree job. It follows no link, since those lead out of a layer.
fn may_exist(layers: &[PathBuf], path: &str) -> bool {
    layers.iter().any(|layer| {
        let mut so_far = layer.clone();
        for name in Path::new(path).iter().skip(1) {
            so_far.push(name);
            match so_far.symlink_metadata() {
                Ok(found) if found.is_dir() => {}
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => return false,
                _ => break,
            }
        }
        true
    })
}
