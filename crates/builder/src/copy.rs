//! COPY and ADD.

use std::fs::File;
use std::io::Read;

use percent_encoding::percent_decode_str;
use sandlot_content::{
    ContentHash, Context, Error, ErrorKind, Result, Staged, blocking, decompress, decompress_into,
};
use sandlot_dockerfile::{Instruction, Keyword, Quoting, split_words};
use sandlot_image::{LayerStore, Layers, append_file};
use sandlot_tree::{CopySpec, Dialect, Request};

use crate::download::download;
use crate::stage::Stage;

/// Enough of a compressed file to reach its first tar header: bzip2 works in blocks of 900 kB.
const SNIFF_BYTES: u64 = 1 << 20;
pub const CONTEXT_NOTE: &str = "Modal's SDK uploads only the local files that a COPY line names, so \
    ADD and --mount see no others; name them in a COPY, or use Image.add_local_file";

pub async fn copy(stage: &mut Stage<'_>, step: &Instruction) -> Result<()> {
    let mut sources = paths(stage, step)?;
    let destination = sources
        .pop()
        .filter(|_| sources.len() + step.heredocs.len() > 0);
    let usage = || Error::Invalid("it needs a source and a destination".into());
    let mut spec = options(stage, step, stage.absolute(&destination.ok_or_else(usage)?))?;
    if sources.len() + step.heredocs.len() > 1 && !spec.destination.ends_with('/') {
        spec.destination.push('/');
    }
    let mut copier = Copier { stage, step, spec };
    copier.heredocs().await?;
    if step.keyword == Keyword::Add {
        let mut plain = Vec::new();
        for source in &sources {
            match is_url(source) {
                true => copier.add_url(source).await?,
                false => plain.extend(copier.unpack_archives(source).await.map_err(in_context)?),
            }
        }
        sources = plain;
    }
    if sources.is_empty() {
        return Ok(());
    }
    let from = copier.stage.stages.files_from(step.flag("from")).await?;
    copier.copy_from(&from, sources).await
}

/// Says why a file that the user has may be missing from the context.
pub fn in_context(error: Error) -> Error {
    match error.kind() {
        ErrorKind::NotFound => Error::NotFound(format!("{error}. {CONTEXT_NOTE}")),
        _ => error,
    }
}

/// The sources and the destination, without the markers of heredocs.
fn paths(stage: &Stage, step: &Instruction) -> Result<Vec<String>> {
    if let Some(paths) = step.json() {
        return paths
            .iter()
            .map(|path| stage.expand_as(path, Quoting::Heredoc))
            .collect();
    }
    let mut arguments = step.arguments.clone();
    for heredoc in &step.heredocs {
        arguments.replace_range(heredoc.marker.clone(), &" ".repeat(heredoc.marker.len()));
    }
    split_words(&arguments, stage.escape())
        .map(|word| stage.expand(word))
        .collect()
}

/// An option that expands to nothing counts as left out.
fn option(stage: &Stage, step: &Instruction, name: &'static str) -> Result<Option<String>> {
    let value = step
        .flag(name)
        .map(|value| stage.expand(value))
        .transpose()?;
    Ok(value.filter(|value| !value.is_empty()))
}

fn switch(stage: &Stage, step: &Instruction, name: &'static str) -> Result<Option<bool>> {
    let value = option(stage, step, name)?.map(|value| value.to_ascii_lowercase().parse());
    (value.transpose()).map_err(|_| Error::Invalid(format!("--{name} takes true or false")))
}

fn options(stage: &Stage, step: &Instruction, destination: String) -> Result<CopySpec> {
    let mode = option(stage, step, "chmod")?.map(|text| text.parse().map_err(Error::invalid));
    let exclude = step
        .flag_values("exclude")
        .map(|pattern| stage.expand(pattern));
    Ok(CopySpec {
        destination,
        owner: option(stage, step, "chown")?,
        mode: mode.transpose()?,
        parents: switch(stage, step, "parents")?.unwrap_or(false),
        exclude: exclude.collect::<Result<_>>()?,
        ..CopySpec::default()
    })
}

/// One COPY or ADD line, each of whose sources becomes a layer.
struct Copier<'a, 'b> {
    stage: &'a mut Stage<'b>,
    step: &'a Instruction,
    spec: CopySpec,
}

impl Copier<'_, '_> {
    fn scratch(&self) -> sandlot_content::Scratch {
        let images = &self.stage.stages.build.services.images;
        images.catalog().content().scratch.clone()
    }

    async fn heredocs(&mut self) -> Result<()> {
        for heredoc in &self.step.heredocs {
            let body = match heredoc.expands {
                true => self.stage.expand_as(&heredoc.body, Quoting::Heredoc)?,
                false => heredoc.body.clone(),
            };
            let scratch = self.scratch();
            let file = blocking(move || scratch.stage(body.as_bytes())).await?;
            self.add_file(&heredoc.name, 0o644, file).await?;
        }
        Ok(())
    }

    async fn copy_from(&mut self, from: &Layers, sources: Vec<String>) -> Result<()> {
        let spec = CopySpec {
            from: from.paths.clone(),
            sources,
            ..self.spec.clone()
        };
        let copy = |target| Request::Copy { spec, target };
        (self
            .stage
            .stages
            .store()
            .push_job(&mut self.stage.image.layers, copy))
        .await
    }

    /// Copies a file of the daemon's, as if the context had it under `name`.
    async fn add_file(&mut self, name: &str, mode: u32, file: Staged) -> Result<()> {
        let (store, path) = (self.stage.stages.store(), name.to_owned());
        let mut from = Layers::default();
        let draft = store.draft(&from).await?;
        let made = store
            .worker()
            .feed(draft.unpack(Dialect::Native, "/"), move |out| {
                let content = File::open(&file.path).cannot("read a scratch file")?;
                append_file(&mut tar::Builder::new(out), &path, mode, file.size, content)
            });
        store.push_draft(&mut from, draft, made.await?).await?;
        self.copy_from(&from, vec![name.to_owned()]).await
    }

    async fn add_url(&mut self, url: &str) -> Result<()> {
        let path = url.split(['?', '#']).next().unwrap_or(url);
        if !url.starts_with("http") || path.ends_with(".git") {
            return Err(Error::Unsupported(
                "ADD of a Git repository is not supported; use RUN git clone".into(),
            ));
        }
        let stages = self.stage.stages;
        let (services, request) = (&stages.build.services, &stages.build.request);
        let file = download(services, url, request.is_restricted, stages.log).await?;
        if let Some(checksum) = option(self.stage, self.step, "checksum")? {
            file.verify(&ContentHash::from_hex(
                checksum.trim_start_matches("sha256:"),
            )?)?;
        }
        let name = path.split('/').skip(3).last().unwrap_or_default();
        let name = percent_decode_str(name).decode_utf8_lossy();
        let name = name
            .rsplit(['/', '\0'])
            .next()
            .filter(|it| !matches!(*it, "" | "." | ".."));
        let name = name.unwrap_or("download");
        let staged = file.path.to_path_buf();
        let is_archive = move || Ok(is_tar(File::open(staged).cannot("read the download")?));
        match switch(self.stage, self.step, "unpack")? == Some(true) && blocking(is_archive).await?
        {
            true => self.unpack(file, name.to_owned()).await,
            false => self.add_file(name, 0o600, file).await,
        }
    }

    /// Unpacks the tar archives among the files that `pattern` matches, and returns the others.
    async fn unpack_archives(&mut self, pattern: &str) -> Result<Vec<String>> {
        let store = self.stage.stages.store();
        let context = self.stage.stages.files_from(None).await?;
        let glob = Request::Glob {
            layers: context.paths.clone(),
            pattern: pattern.to_owned(),
        };
        let paths: Vec<String> = store.worker().run(glob).await?;
        if switch(self.stage, self.step, "unpack")? == Some(false) {
            return Ok(paths);
        }
        let mut others = Vec::new();
        for path in paths {
            let start = read_start(store, &context, &path, SNIFF_BYTES).await?;
            if !blocking(|| Ok(start.is_some_and(|start| is_tar(&start[..])))).await? {
                others.push(path);
                continue;
            }
            let (read, scratch) = (read_request(&context, &path, u64::MAX), self.scratch());
            let (_, file): (bool, _) = store
                .worker()
                .drain(read, move |it| scratch.stage(it))
                .await?;
            self.unpack(file, path).await?;
        }
        Ok(others)
    }

    /// With `--chown`, the files go through a layer of their own, from which they are copied.
    async fn unpack(&mut self, archive: Staged, name: String) -> Result<()> {
        let (store, mut own) = (self.stage.stages.store(), Layers::default());
        let (stack, under) = match self.spec.owner {
            Some(_) => (&mut own, "/"),
            None => (&mut self.stage.image.layers, &*self.spec.destination),
        };
        let draft = store.draft(stack).await?;
        let made = store
            .worker()
            .feed(draft.unpack(Dialect::Plain, under), move |mut out| {
                decompress_into(&archive.path, &mut out).cannot(format_args!("unpack {name:?}"))
            });
        store.push_draft(stack, draft, made.await?).await?;
        match own.paths.is_empty() {
            true => Ok(()),
            false => self.copy_from(&own, vec!["/".into()]).await,
        }
    }
}

/// The first bytes of a regular file. `None` for anything else.
pub async fn read_start(
    store: &LayerStore,
    from: &Layers,
    path: &str,
    limit: u64,
) -> Result<Option<Vec<u8>>> {
    let start = store
        .worker()
        .drain(read_request(from, path, limit), |mut file| {
            let mut start = Vec::new();
            file.read_to_end(&mut start).cannot("read a source")?;
            Ok(start)
        });
    let (is_file, start): (bool, _) = start.await?;
    Ok(is_file.then_some(start))
}

fn read_request(from: &Layers, path: &str, limit: u64) -> Request {
    Request::Read {
        layers: from.paths.clone(),
        path: path.to_owned(),
        limit,
    }
}

pub fn is_url(source: &str) -> bool {
    ["http://", "https://", "git://", "git@", "ssh://"]
        .iter()
        .any(|start| source.starts_with(start))
}

fn is_tar(start: impl Read) -> bool {
    let mut header = [0; 512];
    let read = decompress(start).and_then(|mut tar| tar.read_exact(&mut header));
    // The oldest format has no magic number, but every header has a checksum.
    let mut header = tar::Header::from_byte_slice(&header).clone();
    let stated = header.cksum().ok();
    header.set_cksum();
    read.is_ok() && stated.is_some() && stated == header.cksum().ok()
}
