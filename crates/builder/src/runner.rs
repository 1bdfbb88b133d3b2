//! What the builder needs from whoever starts containers.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use sandlot_content::Result;
use sandlot_image::{BuildLog, Image, LayerStore, Layers};
use sandlot_tree::Request;
use tokio::io::AsyncRead;

/// Blots secrets out of a line of a step's output.
pub type Mask = Arc<dyn Fn(&str) -> String + Send + Sync>;

/// Runs the steps of one build, each in a container of its own.
pub trait StepRunner: Send + Sync {
    /// Starts the container and logs the command's output to `results`. If the command succeeds,
    /// ends the container's other processes and calls [`StepResults::keep_changes`]. The container
    /// is gone when this returns, and soon after the future is dropped.
    fn run<'a>(&'a self, step: Step, results: &'a StepResults) -> BoxFuture<'a, Result<StepEnd>>;
}

pub struct Step {
    /// The id of the image that is being built.
    pub image_id: String,
    /// The start of the instruction, for people.
    pub title: String,
    pub author: Author,
    /// The files and settings so far. Its id is empty.
    pub image: Image,
    /// Layers over the image's that stay out of the result, bottom first.
    pub extra_layers: Vec<PathBuf>,
    pub mounts: Vec<StepMount>,
    /// Files that the step sees and that stay out of the result, by path.
    pub files: Vec<(String, Vec<u8>)>,
    /// Empty for a step that runs a function.
    pub argv: Vec<String>,
    /// These win over the variables that the network sets.
    pub env: BTreeMap<String, String>,
    /// Made if it is missing.
    pub workdir: String,
    /// False under `RUN --network=none`.
    pub has_network: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Author {
    #[default]
    User,
    /// A stand-in's recipe, or the set-up for functions. It gets none of the user's volumes.
    Sandlot,
}

/// A folder whose changes end with the step.
pub struct StepMount {
    pub target: String,
    /// Bottom first. The folder has the owner and mode of the last one's root.
    pub layers: Vec<PathBuf>,
}

pub enum StepEnd {
    Succeeded,
    /// Why, as in `exit code 2`.
    Failed(String),
}

/// Takes what a step prints and what it changes.
pub struct StepResults {
    pub(crate) log: BuildLog,
    pub(crate) mask: Option<Mask>,
    pub(crate) longest_secret: usize,
    pub(crate) store: LayerStore,
    pub(crate) layers: Mutex<Layers>,
    /// The last lines of stdout, and then those of stderr.
    pub(crate) tail: Mutex<String>,
}

impl StepResults {
    /// Logs stdout and stderr until they end, with the build's secrets masked.
    pub async fn log_output(&self, streams: [impl AsyncRead + Unpin; 2]) {
        let show = |line: &str| (self.mask.as_ref()).map_or(line.to_owned(), |mask| mask(line));
        let follow = |output| self.log.follow(output, show, self.longest_secret);
        // Either pipe may be read first, so in the log one can bury the other's last lines.
        let mut tails = futures::future::join_all(streams.map(follow)).await;
        tails.retain(|tail| !tail.is_empty());
        *self.tail.lock() = tails.join("\n");
    }

    /// Takes the upper directory of a container in which nothing runs any more as the step's layer.
    pub async fn keep_changes(&self, upper: PathBuf) -> Result<()> {
        let mut layers = self.layers.lock().clone();
        let adopt = |target| Request::Adopt { upper, target };
        self.store.push_job(&mut layers, adopt).await?;
        *self.layers.lock() = layers;
        Ok(())
    }
}
