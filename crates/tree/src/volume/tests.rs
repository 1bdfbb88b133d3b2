use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

struct Volume {
    scratch: tempfile::TempDir,
    tree: Tree,
    changes: u32,
}

impl Volume {
    fn new() -> Self {
        let scratch = crate::tests::scratch();
        let tree = Tree {
            folder: scratch.path().to_owned(),
            layers: Vec::new(),
        };
        Self {
            scratch,
            tree,
            changes: 0,
        }
    }

    fn change(&mut self, change: Change) -> Result<(), Failure> {
        self.changes += 1;
        let job = Job::Change {
            change,
            name: self.changes.to_string(),
            durable: false,
        };
        let changed: Changed = serde_json::from_value(serve(&self.tree, job)?).unwrap();
        self.tree.layers = changed.layers.unwrap_or(self.tree.layers.clone());
        Ok(())
    }

    fn put(&mut self, paths: &[String], text: &str) -> Result<(), Failure> {
        let content = self.scratch.path().join("upload");
        fs::write(&content, text).unwrap();
        let upload = |path: &String| Upload {
            path: path.clone(),
            mode: 0o644,
            size: text.len() as u64,
            parts: vec![Part {
                offset: 0,
                length: text.len() as u64,
                content: content.clone(),
            }],
        };
        self.change(Change::Put {
            uploads: paths.iter().map(upload).collect(),
            overwrite: true,
        })
    }

    fn remove(&mut self, path: &str) -> Result<(), Failure> {
        self.change(Change::Remove {
            path: path.into(),
            recursive: true,
        })
    }

    /// Every path but those in the folder `except`. A directory has no text.
    fn contents(&self, except: &str) -> BTreeMap<PathBuf, Option<String>> {
        let stack = self.tree.open().unwrap();
        let mut contents = BTreeMap::new();
        let walked = view::walk(&stack.root(), Path::new(""), &mut |node| {
            if !crate::stack::is_whiteout(&node.found.stat) {
                let file = read::open(&stack, node.path).ok();
                let text = file.map(|(file, _)| std::io::read_to_string(file).unwrap());
                contents.insert(node.path.to_owned(), text);
            }
            Ok(node.path != Path::new(except))
        });
        walked.unwrap();
        contents
    }

    fn listing(&self) -> Vec<PathBuf> {
        let mut lines = Vec::new();
        read::list(&self.tree.open().unwrap(), Path::new(""), true, &mut lines).unwrap();
        let lines = serde_json::Deserializer::from_slice(&lines).into_iter::<Listed>();
        lines.map(|listed| listed.unwrap().path.into()).collect()
    }
}

fn numbered(prefix: &str, count: u32) -> Vec<String> {
    (0..count).map(|n| format!("{prefix}/{n}")).collect()
}

#[test]
fn a_small_change_leaves_a_large_layer_alone_and_the_stack_stays_short() {
    let mut volume = Volume::new();
    volume.put(&numbered("old", 500), "x").unwrap();
    let bottom = volume.tree.layers[0].clone();
    let mut written = BTreeSet::new();
    for path in numbered("new", 100) {
        volume.put(&[path], "y").unwrap();
        assert_eq!(volume.tree.layers[0], bottom);
        assert!(volume.tree.layers.len() <= 7, "{:?}", volume.tree.layers);
        let top = volume.tree.layers.last().unwrap();
        written.insert((top.name.clone(), top.entries));
    }
    assert!(written.iter().map(|layer| layer.1).sum::<u64>() < 100 * 20);
    assert_eq!(volume.listing().len(), 602);
}

#[test]
fn removing_much_frees_it_and_what_stays_is_not_copied() {
    let mut volume = Volume::new();
    volume.put(&numbered("small", 100), "x").unwrap();
    volume.put(&["large".into()], &"x".repeat(4 << 20)).unwrap();
    volume.put(&numbered("more", 100), "x").unwrap();
    let inode = |tree: &Tree| fs::metadata(tree.paths()[0].join("small/1")).unwrap().ino();
    let before = inode(&volume.tree);
    volume.remove("large").unwrap();
    assert!(
        volume
            .tree
            .paths()
            .iter()
            .all(|layer| !layer.join("large").exists())
    );
    assert_eq!(inode(&volume.tree), before);
}

#[test]
fn a_path_stays_within_the_volume_and_its_limits() {
    assert_eq!(parse_path("//a/./b/../c/").unwrap(), Path::new("a/c"));
    assert!(parse_path(&"a/".repeat(MAX_DEPTH)).is_ok());
    let long = format!("{}/", "x".repeat(255)).repeat(17);
    for bad in [
        "..",
        "/a/../..",
        "a\0b",
        &"x".repeat(256),
        &"a/".repeat(MAX_DEPTH + 1),
        &long,
    ] {
        assert!(parse_path(bad).is_err(), "{bad}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 40,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_changes_read_back_as_from_one_plain_tree(
        steps in prop::collection::vec((0..3, "[ab](/[abc]){0,2}"), 1..40),
    ) {
        let mut volume = Volume::new();
        // Without this ballast, every change would merge all the way down.
        volume.put(&numbered("ballast", 40), "").unwrap();
        let mut model = volume.contents("ballast");
        for (number, (action, text)) in steps.into_iter().enumerate() {
            let path = PathBuf::from(&text);
            if action == 0 {
                prop_assert_eq!(volume.remove(&text).is_ok(), model.contains_key(&path));
                model.retain(|other, _| !other.starts_with(&path));
            } else {
                let parents = path.ancestors().skip(1).filter(|parent| parent.file_name().is_some());
                let fits = model.get(&path) != Some(&None)
                    && parents.clone().all(|parent| !matches!(model.get(parent), Some(Some(_))));
                prop_assert_eq!(volume.put(&[text], &number.to_string()).is_ok(), fits);
                if fits {
                    model.extend(parents.map(|parent| (parent.to_owned(), None)));
                    model.insert(path, Some(number.to_string()));
                }
            }
            prop_assert_eq!(&volume.contents("ballast"), &model);
        }
        model.extend(numbered("ballast", 40).iter().map(|path| (path.into(), Some(String::new()))));
        prop_assert_eq!(volume.listing(), Vec::from_iter(model.into_keys()));
    }
}
