//! The layer of one change, and the merging that keeps a volume's stack short.
//!
//! A layer is merged into the one below once it is half as large. So a volume of n files has about
//! log n layers, and each file is linked anew about log n times in its life.

use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::view::{self, Node};
use super::{Layer, Tree};
use crate::entry::{Entry, Kind, Meta};
use crate::failure::{Context, Failure};
use crate::layer::LayerWriter;
use crate::stack::{self, Directory, Found, Stack};
use crate::sync::{Files, sync_tree};
use crate::{Limits, Target};

/// Writing this much costs about as much as linking one entry.
const BYTES_PER_ENTRY: u64 = 16 << 10;

pub struct Draft<'a> {
    head: &'a Tree,
    name: &'a str,
    writer: Option<LayerWriter>,
}

impl<'a> Draft<'a> {
    pub fn new(head: &'a Tree, name: &'a str) -> Self {
        let writer = None;
        Self { head, name, writer }
    }

    /// The writer resolves links in a parent's path, so callers make sure that there are none.
    pub fn writer(&mut self) -> Result<&mut LayerWriter, Failure> {
        let writer = match self.writer.take() {
            Some(writer) => writer,
            None => writer_on(self.head, self.name)?,
        };
        Ok(self.writer.insert(writer))
    }

    pub fn add(&mut self, path: PathBuf, meta: Meta, kind: Kind) -> Result<(), Failure> {
        self.writer()?.add(Entry { path, meta, kind })
    }

    /// The volume's layers with this one on top. `None` if nothing was written.
    pub fn finish(self, durable: bool) -> Result<Option<Vec<Layer>>, Failure> {
        let Some(writer) = self.writer else {
            return Ok(None);
        };
        writer.finish()?;
        let mut tree = self.head.clone();
        push(&mut tree, self.name)?;
        let first = first_to_merge(&tree.layers);
        if first + 1 < tree.layers.len() {
            let top = Tree {
                folder: tree.folder.clone(),
                layers: tree.layers.split_off(first),
            };
            let name = format!("{}-merged", self.name);
            merge(&top, writer_on(&tree, &name)?)?;
            push(&mut tree, &name)?;
        }
        if durable {
            sync_tree(&tree.folder.join(self.name), Files::All)?;
            if let Some(merged) = tree.layers.last().filter(|top| top.name != self.name) {
                sync_tree(&tree.folder.join(&merged.name), Files::NotLinked)?;
            }
        }
        Ok(Some(tree.layers))
    }
}

fn writer_on(tree: &Tree, name: &str) -> Result<LayerWriter, Failure> {
    LayerWriter::create(&Target {
        into: tree.folder.join(name),
        lowers: tree.paths(),
        limits: Limits {
            entries: u64::MAX,
            bytes: u64::MAX,
            attribute_bytes: u64::MAX,
        },
    })
}

fn first_to_merge(layers: &[Layer]) -> usize {
    let mut weight = 0;
    for (index, pair) in layers.windows(2).enumerate().rev() {
        weight += pair[1].entries + pair[1].hidden;
        if weight * 2 < pair[0].entries {
            return index + 1;
        }
    }
    0
}

/// Files are linked, not copied.
fn merge(top: &Tree, mut writer: LayerWriter) -> Result<(), Failure> {
    view::walk(&top.open()?.root(), Path::new(""), &mut |node| {
        let shared = node.found.file_type() == FileType::RegularFile
            && writer.share(node.path, &node.found.parent, node.name)?;
        if !shared {
            let opaque = node.inside.opaque;
            copy_node(&mut writer, &node, node.path.to_owned(), opaque)?;
        }
        Ok(true)
    })?;
    writer.finish().map(drop)
}

/// Copies one name, without what is in it.
pub fn copy_node(
    writer: &mut LayerWriter,
    node: &Node,
    path: PathBuf,
    opaque: bool,
) -> Result<(), Failure> {
    let read = match node.inside.meta().at("read", node.path)? {
        Some(meta) => Some((meta, Kind::Directory { opaque })),
        None => node.found.read(node.name).at("read", node.path)?,
    };
    read.map_or(Ok(()), |(meta, kind)| {
        writer.add(Entry { path, meta, kind })
    })
}

/// Puts a layer that has been written on top of `tree`.
fn push(tree: &mut Tree, name: &str) -> Result<(), Failure> {
    let mut layer = Layer {
        name: name.to_owned(),
        entries: 0,
        hidden: 0,
    };
    let own = Stack::open(&[tree.folder.join(name)])?;
    measure(&own.root(), &tree.open()?.root(), &mut layer).at("measure", name)?;
    tree.layers.push(layer);
    Ok(())
}

fn measure(own: &Directory, below: &Directory, layer: &mut Layer) -> io::Result<()> {
    for (name, found) in own.list()? {
        layer.entries += 1;
        let (inside, mut beneath) = (own.child(&name)?, below.child(&name)?);
        if (!view::is_directory(&found) || inside.opaque || beneath.parts.is_empty())
            && let Some(covered) = below.find_visible(&name)?
        {
            layer.hidden += weigh(&covered, &std::mem::take(&mut beneath))?;
        }
        measure(&inside, &beneath, layer)?;
    }
    Ok(())
}

fn weigh(found: &Found, inside: &Directory) -> io::Result<u64> {
    let mut weight = 1 + found.stat.st_blocks as u64 * 512 / BYTES_PER_ENTRY;
    for (name, found) in inside.list()? {
        if !stack::is_whiteout(&found.stat) {
            weight += weigh(&found, &inside.child(&name)?)?;
        }
    }
    Ok(weight)
}
