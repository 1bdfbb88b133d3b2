//! A Dockerfile's COPY, from one stack of layers onto another.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::entry::{Entry, Kind, sandbox_id};
use crate::failure::{Context, Failure};
use crate::layer::LayerWriter;
use crate::stack::{self, Stack};
use crate::{ModeChange, Target, Usage, path, users};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CopySpec {
    /// The layers to copy from, bottom first.
    pub from: Vec<PathBuf>,
    /// Paths or patterns.
    pub sources: Vec<String>,
    /// An absolute path. With a trailing slash it is a directory.
    pub destination: String,
    /// `user[:group]`, by name or number. Without it, owners are kept.
    pub owner: Option<String>,
    pub mode: Option<ModeChange>,
    /// Keep each source's path beneath the destination, from its `/./` if it has one.
    pub parents: bool,
    /// Patterns to leave out, relative to each source.
    pub exclude: Vec<String>,
}

pub fn copy(spec: &CopySpec, target: &Target) -> Result<Usage, Failure> {
    let from = Stack::open(&spec.from)?;
    // Each source, with the directory that its kept parents start from.
    let mut sources = Vec::new();
    for pattern in &spec.sources {
        let pivot = pattern.split_once("/./").map_or("", |parts| parts.0);
        let depth = path::clean(Path::new(pivot)).iter().count();
        for source in expand(&from, pattern, spec.parents)? {
            sources.push((source.iter().take(depth).collect::<PathBuf>(), source));
        }
    }
    let exclude = spec.exclude.iter().map(|pattern| {
        let (pattern, is_exception) = match pattern.strip_prefix('!') {
            Some(pattern) => (pattern, true),
            None => (&**pattern, false),
        };
        let cleaned = path::clean(Path::new(pattern));
        Ok((parse_pattern(&cleaned.to_string_lossy())?, is_exception))
    });
    let mut writer = LayerWriter::create(target)?;
    let owner = spec.owner.as_deref();
    let owner = owner
        .map(|owner| users::resolve(writer.view(), owner))
        .transpose()?;
    let (uid, gid) = owner.unwrap_or_default();
    writer.default_owner = (sandbox_id(uid), sandbox_id(gid));
    let mut copier = Copier {
        from: &from,
        exclude: exclude.collect::<Result<_, Failure>>()?,
        writer,
        owner,
        mode: spec.mode.as_ref(),
    };

    let view = copier.writer.view();
    let destination = view.resolve(&path::clean(Path::new(&spec.destination)))?;
    let into_directory =
        spec.destination.ends_with('/') || sources.len() > 1 || view.is_directory(&destination)?;
    for (pivot, source) in &sources {
        let resolved = from.resolve(source)?;
        let is_directory = from.is_directory(&resolved)?;
        // What the patterns to leave out see of the source.
        let (name, to) = match source.file_name().map(Path::new) {
            _ if spec.parents => {
                let kept = source.strip_prefix(pivot).unwrap_or(source);
                (kept, path::beneath(&destination, kept))
            }
            Some(name) if !is_directory && into_directory => (name, destination.join(name)),
            Some(name) if !is_directory => (name, destination.clone()),
            _ => (Path::new(""), destination.clone()),
        };
        if copier.excludes(name) {
            continue;
        }
        if spec.parents {
            copier.parents(pivot, name, &destination)?;
        }
        if is_directory {
            copier.directory(&resolved, name, &to)?;
        } else {
            let (meta, kind) = from.read(&resolved)?.ok_or_else(|| not_found(source))?;
            copier.add(Entry {
                path: to,
                meta,
                kind,
            })?;
        }
    }
    copier.writer.finish()
}

struct Copier<'a> {
    from: &'a Stack,
    writer: LayerWriter,
    /// Each with whether it is an exception to those before it.
    exclude: Vec<(glob::Pattern, bool)>,
    owner: Option<(u64, u64)>,
    mode: Option<&'a ModeChange>,
}

impl Copier<'_> {
    /// Copies the directories on the way from `pivot` to `kept`, without their contents.
    fn parents(&mut self, pivot: &Path, kept: &Path, to: &Path) -> Result<(), Failure> {
        let mut so_far = PathBuf::new();
        for name in kept {
            so_far.push(name);
            let (source, path) = (self.from.resolve(&pivot.join(&so_far))?, to.join(&so_far));
            if let Some(meta) = self.from.directory(&source)?.meta().at("read", &source)?
                && !self.writer.shows_directory(&path)?
            {
                let kind = Kind::Directory { opaque: false };
                self.add(Entry { path, meta, kind })?;
            }
        }
        Ok(())
    }

    /// Copies what is in a directory. One that exists at the destination keeps its owner and mode.
    fn directory(&mut self, source: &Path, name: &Path, to: &Path) -> Result<(), Failure> {
        self.writer.ensure_directory(to)?;
        let from = self.from;
        from.walk(source, &mut |mut entry| {
            if self.excludes(&name.join(&entry.path)) {
                return Ok(());
            }
            let original = source.join(&entry.path);
            entry.path = to.join(&entry.path);
            match entry.kind {
                Kind::Whiteout => return Ok(()),
                Kind::HardLink(first) if self.excludes(&name.join(&first)) => {
                    let read = from.read(&original)?;
                    (entry.meta, entry.kind) = read.ok_or_else(|| not_found(&original))?;
                }
                Kind::HardLink(first) => entry.kind = Kind::HardLink(to.join(first)),
                Kind::Directory { .. } => {
                    if self.writer.shows_directory(&entry.path)? {
                        return Ok(());
                    }
                    entry.kind = Kind::Directory { opaque: false };
                }
                _ => {}
            }
            self.add(entry)
        })
    }

    fn add(&mut self, mut entry: Entry) -> Result<(), Failure> {
        let meta = &mut entry.meta;
        if let Some(change) = self.mode {
            meta.mode = change.apply(meta.mode, matches!(entry.kind, Kind::Directory { .. }));
        }
        if let Some((uid, gid)) = self.owner {
            meta.set_owner(uid, gid);
        }
        self.writer.add(entry)
    }

    fn excludes(&self, path: &Path) -> bool {
        let options = glob::MatchOptions {
            require_literal_separator: true,
            ..glob::MatchOptions::new()
        };
        let paths = || path.ancestors().filter(|path| path.file_name().is_some());
        let matches =
            |pattern: &glob::Pattern| paths().any(|it| pattern.matches_path_with(it, options));
        let last = self.exclude.iter().rfind(|(pattern, _)| matches(pattern));
        last.is_some_and(|(_, is_exception)| !is_exception)
    }
}

/// The paths that a pattern matches. A plain path must exist; a wildcard may match nothing.
/// With `recursive`, `**` stands for any number of directories, and otherwise for `*`.
pub fn expand(stack: &Stack, pattern: &str, recursive: bool) -> Result<Vec<PathBuf>, Failure> {
    let cleaned = path::clean(Path::new(pattern));
    let resolved = stack.resolve(&cleaned)?;
    if stack.is_directory(&resolved)? || stack.find(&resolved)?.is_some() {
        return Ok(vec![cleaned]);
    }
    if !pattern.contains(['*', '?', '[']) {
        return Err(not_found(&cleaned));
    }
    let mut matches = vec![PathBuf::new()];
    for part in &cleaned {
        if recursive && part == "**" {
            matches = with_directories_beneath(stack, matches)?;
            continue;
        }
        let part = parse_pattern(&part.to_string_lossy().replace("**", "*"))?;
        for parent in std::mem::take(&mut matches) {
            let directory = stack.directory(&stack.resolve(&parent)?)?;
            for (name, found) in directory.list().at("list", &parent)? {
                if !stack::is_whiteout(&found.stat) && part.matches(&name.to_string_lossy()) {
                    matches.push(parent.join(name));
                }
            }
        }
    }
    // A directory is copied with all that is in it.
    matches.sort();
    matches.dedup_by(|inner, outer| inner.starts_with(outer));
    Ok(matches)
}

fn with_directories_beneath(stack: &Stack, starts: Vec<PathBuf>) -> Result<Vec<PathBuf>, Failure> {
    let mut found = BTreeSet::new();
    for start in starts {
        if found.insert(start.clone()) {
            stack.walk(&stack.resolve(&start)?, &mut |entry| {
                let is_directory = matches!(entry.kind, Kind::Directory { .. });
                found.extend(is_directory.then(|| start.join(entry.path)));
                Ok(())
            })?;
        }
    }
    Ok(found.into_iter().collect())
}

fn parse_pattern(pattern: &str) -> Result<glob::Pattern, Failure> {
    // Docker negates a class with `^`.
    glob::Pattern::new(&pattern.replace("[^", "[!"))
        .map_err(|error| Failure::invalid(format!("{pattern:?} is a bad pattern: {}", error.msg)))
}

fn not_found(source: &Path) -> Failure {
    Failure::not_found(format!(
        "the source {:?} does not exist",
        Path::new("/").join(source)
    ))
}
