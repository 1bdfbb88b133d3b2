//! A Dockerfile's COPY, from one stack of layers onto another.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::entry::{Entry, Kind};
use crate::failure::{Context, Failure};
use crate::layer::{LayerWriter, Target, Usage};
use crate::stack::{self, Stack};
use crate::{path, users};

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
    pub mode: Option<u32>,
    /// Keep each source's path beneath the destination.
    pub parents: bool,
    /// Patterns to leave out, relative to each source.
    pub exclude: Vec<String>,
}

pub fn copy(spec: &CopySpec, target: &Target) -> Result<Usage, Failure> {
    let from = Stack::open(&spec.from)?;
    let mut sources = Vec::new();
    for pattern in &spec.sources {
        sources.extend(glob(&from, pattern)?);
    }
    let exclude = spec.exclude.iter().map(|pattern| parse_pattern(pattern));
    let mut writer = LayerWriter::create(target)?;
    let owner = spec.owner.as_deref();
    let owner = owner
        .map(|owner| users::resolve(writer.view(), owner))
        .transpose()?;
    writer.default_owner = owner.unwrap_or_default();
    let mut copier = Copier {
        from: &from,
        exclude: exclude.collect::<Result<_, _>>()?,
        writer,
        owner,
        mode: spec.mode,
    };

    let view = copier.writer.view();
    let destination = view.resolve(&path::clean(Path::new(&spec.destination)))?;
    let into_directory =
        spec.destination.ends_with('/') || sources.len() > 1 || view.is_directory(&destination)?;
    for source in &sources {
        let resolved = from.resolve(source)?;
        let is_directory = from.is_directory(&resolved)?;
        let to = match source.file_name() {
            _ if spec.parents => path::beneath(&destination, source),
            Some(name) if into_directory && !is_directory => destination.join(name),
            _ => destination.clone(),
        };
        if is_directory {
            copier.directory(&resolved, &to)?;
        } else if !copier.excludes(source.file_name().unwrap_or_default().as_ref()) {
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
    exclude: Vec<glob::Pattern>,
    owner: Option<(u32, u32)>,
    mode: Option<u32>,
}

impl Copier<'_> {
    /// Copies what is in a directory. One that exists at the destination keeps its owner and mode.
    fn directory(&mut self, source: &Path, to: &Path) -> Result<(), Failure> {
        self.writer.ensure_directory(to)?;
        let from = self.from;
        from.walk(source, &mut |mut entry| {
            if self.excludes(&entry.path) {
                return Ok(());
            }
            let original = source.join(&entry.path);
            entry.path = to.join(&entry.path);
            match entry.kind {
                Kind::Whiteout => return Ok(()),
                Kind::HardLink(first) if self.excludes(&first) => {
                    let read = from.read(&original)?;
                    (entry.meta, entry.kind) = read.ok_or_else(|| not_found(&original))?;
                }
                Kind::HardLink(first) => entry.kind = Kind::HardLink(to.join(first)),
                Kind::Directory { .. } => {
                    let view = self.writer.view();
                    if view.is_directory(&view.resolve(&entry.path)?)? {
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
        (meta.uid, meta.gid) = self.owner.unwrap_or((meta.uid, meta.gid));
        meta.mode = self.mode.unwrap_or(meta.mode);
        self.writer.add(entry)
    }

    fn excludes(&self, path: &Path) -> bool {
        let options = glob::MatchOptions {
            require_literal_separator: true,
            ..glob::MatchOptions::new()
        };
        let paths = || path.ancestors().filter(|path| path.file_name().is_some());
        self.exclude
            .iter()
            .any(|pattern| paths().any(|path| pattern.matches_path_with(path, options)))
    }
}

/// The paths that a pattern matches. A plain path must exist; a wildcard may match nothing.
pub fn glob(stack: &Stack, pattern: &str) -> Result<Vec<PathBuf>, Failure> {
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
        // Docker reads `**` in a source as `*`, and negates a class with `^`.
        let part = part
            .to_string_lossy()
            .replace("**", "*")
            .replace("[^", "[!");
        let part = parse_pattern(&part)?;
        for parent in std::mem::take(&mut matches) {
            let directory = stack.directory(&stack.resolve(&parent)?)?;
            for (name, found) in directory.list().at("list", &parent)? {
                if !stack::is_whiteout(&found.stat) && part.matches(&name.to_string_lossy()) {
                    matches.push(parent.join(name));
                }
            }
        }
    }
    Ok(matches)
}

fn parse_pattern(pattern: &str) -> Result<glob::Pattern, Failure> {
    glob::Pattern::new(pattern)
        .map_err(|error| Failure::invalid(format!("{pattern:?} is a bad pattern: {}", error.msg)))
}

fn not_found(source: &Path) -> Failure {
    Failure::not_found(format!(
        "the source {:?} does not exist",
        Path::new("/").join(source)
    ))
}
