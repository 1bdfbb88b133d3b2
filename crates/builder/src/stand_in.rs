//! Makes stand-ins, with the host's own tools and package mirrors.

use std::collections::BTreeMap;
use std::io;
use std::process::Stdio;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use rustix::process::{Pid, Signal};
use sandlot_content::{Context, Error, Result, blocking};
use sandlot_image::{
    BuildLog, Image, ImageConfig, Images, Layers, Origin, Record, key_of, new_image_id, pipe,
};
use sandlot_tree::{CopySpec, Request};
use tokio::process::Command;

use crate::build::Build;
use crate::recipe::{Conda, Debian, Recipe};
use crate::source::Lookup;
use crate::stage::Stages;
use crate::{Author, BuildRequest, Pull, Services, StepRunner};

const DEBIAN_MIRROR: &str = "http://deb.debian.org/debian";

pub async fn stored(images: &Images, recipe: &Recipe) -> Result<Option<Image>> {
    let image = images.follow(&recipe.stored_as()).await?;
    let stand_ins = vec![recipe.sentence()];
    Ok(image.map(|image| Image { stand_ins, ..image }))
}

/// Boxed, because a recipe may start from another stand-in.
pub fn make<'a>(
    services: &'a Arc<Services>,
    runner: &'a Arc<dyn StepRunner>,
    recipe: &'a Recipe,
    log: &'a BuildLog,
) -> BoxFuture<'a, Result<Image>> {
    let failed = |e: Error| e.during(format_args!("cannot make a stand-in for {}", recipe.wanted));
    (follow_recipe(services, runner, recipe, log).map(move |made| made.map_err(failed))).boxed()
}

async fn follow_recipe(
    services: &Arc<Services>,
    runner: &Arc<dyn StepRunner>,
    recipe: &Recipe,
    log: &BuildLog,
) -> Result<Image> {
    let (images, name) = (&services.images, recipe.stored_as());
    let _lock = images.catalog().lock(&key_of(&name), Some(log)).await?;
    if let Some(image) = stored(images, recipe).await? {
        return Ok(image);
    }
    log.announce(&format!(
        "making a stand-in for {}; this happens once",
        recipe.wanted
    ));
    let packages = match (&recipe.debian, &recipe.conda) {
        (Some(debian), _) => bootstrap_debian(images, debian, log).await?,
        (_, Some(conda)) => install_conda(images, conda, log).await?,
        (None, None) => Layers::default(),
    };
    let packages = Image::unrecorded(packages, ImageConfig::default().with_default_path());
    let request = BuildRequest {
        dockerfile: recipe.dockerfile.clone(),
        author: Author::Sandlot,
        ..BuildRequest::default()
    };
    let lookup = Lookup {
        pull: Pull::Never,
        ..Lookup::default()
    };
    let bases = BTreeMap::from([("packages".to_owned(), packages)]);
    let build = Build::prepare(services.clone(), runner.clone(), request, bases, lookup).await?;
    let (id, sources) = (new_image_id(), build.fetch_sources(log).await?);
    let built = Stages::new(&build, &id, &sources, log).build().await?;
    let mut record = Record::new(id, Origin::StandIn, built.config);
    record.stand_ins = vec![recipe.sentence()];
    images.commit(record, built.layers, Some(name)).await
}

async fn bootstrap_debian(images: &Images, debian: &Debian, log: &BuildLog) -> Result<Layers> {
    let mirror = hosts_debian_mirror().await.unwrap_or(DEBIAN_MIRROR.into());
    let mut command = Command::new("mmdebstrap");
    if rustix::process::geteuid().is_root() {
        // Its mounts then end with it, even if it is killed.
        command.arg("--mode=unshare");
    }
    // With the mirror written as a whole line, mmdebstrap adds no others.
    command.args(&debian.options).args([&debian.suite, "-"]);
    command.arg(format!("deb {mirror} {} main", debian.suite));
    let (reader, writer) = pipe()?;
    command.stdout(writer);
    let content = images.catalog().content();
    let (scratch, archives) = (content.scratch.clone(), content.archives.clone());
    let stage = blocking(move || scratch.stage_compressed(reader));
    let install = "`apt install mmdebstrap debian-archive-keyring`";
    let (staged, ()) = tokio::try_join!(stage, run_tool(command, install, log))?;
    let archive = blocking(move || archives.add(&staged)).await?;
    let mut layers = Layers::default();
    images.layers().push_archive(&mut layers, &archive).await?;
    Ok(layers)
}

async fn install_conda(images: &Images, conda: &Conda, log: &BuildLog) -> Result<Layers> {
    let scratch = images.layers().draft(&Layers::default()).await?;
    let folder = &scratch.target.into;
    let mut command = Command::new("micromamba");
    command.args([
        "create",
        "--yes",
        "--quiet",
        "--always-copy",
        "--override-channels",
    ]);
    command.args([
        "--channel",
        "conda-forge",
        "--relocate-prefix",
        &conda.prefix,
    ]);
    command
        .arg("--prefix")
        .arg(folder)
        .args(&conda.packages)
        .stdout(Stdio::null());
    run_tool(command, "your package manager, or from conda-forge", log).await?;
    // It names the scratch folder and the host's mirror.
    _ = tokio::fs::remove_dir_all(folder.join("conda-meta")).await;
    let spec = CopySpec {
        from: vec![folder.clone()],
        sources: vec!["/".into()],
        destination: conda.prefix.clone(),
        owner: Some("0:0".into()),
        ..CopySpec::default()
    };
    let mut layers = Layers::default();
    images
        .layers()
        .push_job(&mut layers, |target| Request::Copy { spec, target })
        .await?;
    Ok(layers)
}

/// The mirror that the host's own apt takes Debian from, if the host is a Debian.
async fn hosts_debian_mirror() -> Option<String> {
    let query = ["indextargets", "--format", "$(REPO_URI)", "Label: Debian"];
    let output = Command::new("apt-get").args(query).output().await.ok()?;
    let mirrors = String::from_utf8(output.stdout).ok()?;
    mirrors
        .lines()
        .find(|url| url.starts_with("http"))
        .map(str::to_owned)
}

/// Asks a tool's whole process group to clean up and end, if the build is dropped before it has.
struct StopOnDrop(Option<Pid>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            _ = rustix::process::kill_process_group(group, Signal::TERM);
        }
    }
}

async fn run_tool(mut command: Command, install_with: &str, log: &BuildLog) -> Result<()> {
    let tool = command
        .as_std()
        .get_program()
        .to_string_lossy()
        .into_owned();
    log.announce(&format!("running {tool}"));
    let spawned = command
        .stdin(Stdio::null())
        .stderr(Stdio::piped())
        .process_group(0)
        .spawn();
    // The command holds a copy of the tool's stdout, whose reader waits for the end.
    drop(command);
    let mut child = match spawned {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Err(Error::Unsupported(format!(
                "it needs the host tool {tool}, which is not on PATH. Install it with \
                 {install_with}, or provide the real image through a registry or `sandlot image import`"
            )));
        }
        child => child.cannot(format_args!("start {tool}"))?,
    };
    let mut group = StopOnDrop(child.id().and_then(|id| Pid::from_raw(id as i32)));
    let tail = match child.stderr.take() {
        Some(stderr) => log.follow(stderr, str::to_owned, 0).await,
        None => String::new(),
    };
    let status = child.wait().await.cannot(format_args!("wait for {tool}"))?;
    group.0 = None;
    match status.success() {
        true => Ok(()),
        false => Err(Error::Failed(format!(
            "{tool} ended with {status}:\n{tail}"
        ))),
    }
}
