//! COPY and ADD.

use std::fs::File;
use std::io::Read;

use sandlot_dockerfile::{Instruction, Keyword, Quoting, split_words};
use sandlot_tree::{CopySpec, Dialect, Request};

use super::stage::Stage;
use crate::error::Context;
use crate::store::{Staged, append_file, decompress, decompress_into};
use crate::{ContentHash, Error, Layers, Result};

/// Enough of a compressed file to reach its first tar header: bzip2 works in blocks of 900 kB.
const SNIFF_BYTES: u64 = 1 << 20;

impl Stage<'_> {
    pub(super) async fn copy(&mut self, step: &Instruction) -> Result<()> {
        let mut sources = self.paths(step)?;
        let destination = sources
            .pop()
            .filter(|_| sources.len() + step.heredocs.len() > 0);
        let usage = || Error::Invalid("it needs a source and a destination".into());
        let mut spec = self.options(step, self.absolute(&destination.ok_or_else(usage)?))?;
        if sources.len() + step.heredocs.len() > 1 && !spec.destination.ends_with('/') {
            spec.destination.push('/');
        }

        for heredoc in &step.heredocs {
            let body = match heredoc.expands {
                true => self.expand_as(&heredoc.body, Quoting::Heredoc)?,
                false => heredoc.body.clone(),
            };
            let file = self
                .builder
                .images
                .blocking(move |store| store.stage(body.as_bytes()));
            self.add_file(&heredoc.name, 0o644, file.await?, &spec)
                .await?;
        }
        if step.keyword == Keyword::Add {
            if !matches!(&sources[..], [only] if is_url(only)) {
                self.beyond_modal("ADD of anything but one URL");
            }
            let mut plain = Vec::new();
            for source in &sources {
                match is_url(source) {
                    true => self.add_url(source, step.flag("checksum"), &spec).await?,
                    false => plain.extend(self.unpack_archives(source, &spec).await?),
                }
            }
            sources = plain;
        }
        if sources.is_empty() {
            return Ok(());
        }
        let from = self.builder.files_from(step.flag("from")).await?;
        self.copy_from(&from, sources, &spec).await
    }

    /// The sources and the destination, without the markers of heredocs.
    fn paths(&self, step: &Instruction) -> Result<Vec<String>> {
        if let Some(paths) = step.json() {
            return paths
                .iter()
                .map(|path| self.expand_as(path, Quoting::Heredoc))
                .collect();
        }
        let mut arguments = step.arguments.clone();
        for heredoc in &step.heredocs {
            arguments.replace_range(heredoc.marker.clone(), &" ".repeat(heredoc.marker.len()));
        }
        split_words(&arguments, self.escape())
            .map(|word| self.expand(word))
            .collect()
    }

    fn options(&self, step: &Instruction, destination: String) -> Result<CopySpec> {
        let option = |name| step.flag(name).map(|value| self.expand(value)).transpose();
        let mode = option("chmod")?.map(|text| {
            let mode = u32::from_str_radix(&text, 8)
                .ok()
                .filter(|mode| *mode <= 0o7777);
            mode.ok_or_else(|| Error::Invalid("--chmod takes an octal mode, such as 755".into()))
        });
        Ok(CopySpec {
            destination,
            owner: option("chown")?,
            mode: mode.transpose()?,
            parents: option("parents")?.is_some_and(|value| value != "false"),
            exclude: step
                .flag_values("exclude")
                .map(|p| self.expand(p))
                .collect::<Result<_>>()?,
            ..CopySpec::default()
        })
    }

    async fn copy_from(
        &mut self,
        from: &Layers,
        sources: Vec<String>,
        spec: &CopySpec,
    ) -> Result<()> {
        let spec = CopySpec {
            from: from.paths.clone(),
            sources,
            ..spec.clone()
        };
        let copy = |target| Request::Copy { spec, target };
        self.builder
            .images
            .push_job(&mut self.image.held, copy)
            .await
    }

    /// Copies a file of the daemon's, as if the context had it under `name`.
    async fn add_file(
        &mut self,
        name: &str,
        mode: u32,
        file: Staged,
        spec: &CopySpec,
    ) -> Result<()> {
        let (images, path) = (self.builder.images, name.to_owned());
        let mut from = Layers::default();
        let draft = images.draft(&from).await?;
        let unpack = draft.unpack(Dialect::Native, "/");
        let usage = images.feed_worker(&unpack, move |_, out| {
            let content = File::open(&file.path).cannot("read a scratch file")?;
            append_file(&mut tar::Builder::new(out), &path, mode, file.size, content)
        });
        images.push_draft(&mut from, draft, usage.await?).await?;
        self.copy_from(&from, vec![name.to_owned()], spec).await
    }

    async fn add_url(&mut self, url: &str, checksum: Option<&str>, spec: &CopySpec) -> Result<()> {
        let path = url.split(['?', '#']).next().unwrap_or(url);
        if !url.starts_with("http") || path.ends_with(".git") {
            return Err(Error::Unsupported(
                "ADD of a Git repository is not supported; use RUN git clone".into(),
            ));
        }
        let file = self.builder.images.download(url, self.builder.log).await?;
        if let Some(checksum) = checksum {
            file.verify(&ContentHash::from_hex(
                self.expand(checksum)?.trim_start_matches("sha256:"),
            )?)?;
        }
        let name = path
            .split('/')
            .skip(3)
            .last()
            .filter(|name| !matches!(*name, "" | "." | ".."));
        self.add_file(name.unwrap_or("download"), 0o600, file, spec)
            .await
    }

    /// Unpacks the tar archives among the files that `pattern` matches, and returns the others.
    async fn unpack_archives(&mut self, pattern: &str, spec: &CopySpec) -> Result<Vec<String>> {
        let images = self.builder.images;
        let context = self.builder.files_from(None).await?;
        let glob = Request::Glob {
            layers: context.paths.clone(),
            pattern: pattern.to_owned(),
        };
        let mut others = Vec::new();
        for path in images
            .0
            .runtime
            .tree_jobs()
            .run::<Vec<String>>(&glob, None, None)
            .await?
        {
            let start = self.read_start(&context, &path, SNIFF_BYTES).await?;
            if !images
                .blocking(|_| Ok(start.is_some_and(|start| is_tar(&start))))
                .await?
            {
                others.push(path);
                continue;
            }
            let read = read_request(&context, &path, u64::MAX);
            let (_, file): (bool, _) = images
                .drain_worker(&read, |store, file| store.stage(file))
                .await?;
            let draft = images.draft(&self.image.held).await?;
            let unpack = draft.unpack(Dialect::Oci, &spec.destination);
            let usage = images.feed_worker(&unpack, move |_, out| {
                decompress_into(&file.path, out).cannot(format_args!("unpack {path:?}"))
            });
            images
                .push_draft(&mut self.image.held, draft, usage.await?)
                .await?;
        }
        Ok(others)
    }

    /// The first bytes of a regular file. `None` for anything else.
    pub(super) async fn read_start(
        &self,
        from: &Layers,
        path: &str,
        limit: u64,
    ) -> Result<Option<Vec<u8>>> {
        let read = read_request(from, path, limit);
        let start = self.builder.images.drain_worker(&read, |_, mut file| {
            let mut start = Vec::new();
            file.read_to_end(&mut start).cannot("read a source")?;
            Ok(start)
        });
        let (is_file, start): (bool, _) = start.await?;
        Ok(is_file.then_some(start))
    }
}

fn read_request(from: &Layers, path: &str, limit: u64) -> Request {
    Request::Read {
        layers: from.paths.clone(),
        path: path.to_owned(),
        limit,
    }
}

fn is_url(source: &str) -> bool {
    ["http://", "https://", "git://", "git@", "ssh://"]
        .iter()
        .any(|start| source.starts_with(start))
}

fn is_tar(start: &[u8]) -> bool {
    let mut header = [0; 512];
    let read = decompress(start).and_then(|mut tar| tar.read_exact(&mut header));
    read.is_ok() && header[257..].starts_with(b"ustar")
}
