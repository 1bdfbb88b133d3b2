use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tar::{EntryType, Header};

use super::*;
use crate::entry::Kind;

/// A tar from lines such as `dir/`, `file=text`, `link->target` and `hard=>target`. Nothing is
/// checked or tidied on the way.
fn tar(members: &[impl AsRef<str>]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for member in members.iter().map(AsRef::as_ref) {
        let (entry_type, (name, rest)) = if let Some(parts) = member.split_once("->") {
            (EntryType::Symlink, parts)
        } else if let Some(parts) = member.split_once("=>") {
            (EntryType::Link, parts)
        } else if member.ends_with('/') {
            (EntryType::Directory, (member, ""))
        } else {
            (
                EntryType::Regular,
                member.split_once('=').unwrap_or((member, "")),
            )
        };
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(entry_type);
        header.set_mode(if name == "tmp/" { 0o1777 } else { 0o755 });
        let data = if entry_type.is_file() { rest } else { "" };
        if !entry_type.is_file() {
            header.set_link_name_literal(rest).unwrap();
        }
        header.set_size(data.len() as u64);
        header.set_cksum();
        builder.append(&header, data.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

/// In memory if it can be: on a disk, removing a folder can wait for the device, and these tests
/// remove thousands. Before Linux 6.6, tmpfs lacks the attributes that layers need.
pub fn scratch() -> tempfile::TempDir {
    let flags = rustix::fs::XattrFlags::empty();
    let in_memory = tempfile::tempdir_in("/dev/shm").ok();
    in_memory
        .filter(|folder| rustix::fs::setxattr(folder.path(), "user.test", b"", flags).is_ok())
        .unwrap_or_else(|| tempfile::tempdir().unwrap())
}

/// One member, with these PAX records.
fn tar_with_records(entry_type: EntryType, records: &[(&str, &str)], data: &[u8]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    let records = records.iter().map(|(key, value)| (*key, value.as_bytes()));
    builder.append_pax_extensions(records).unwrap();
    let mut header = Header::new_gnu();
    header.set_entry_type(entry_type);
    header.set_mode(0o755);
    header.set_size(data.len() as u64);
    builder.append_data(&mut header, "a", data).unwrap();
    builder.into_inner().unwrap()
}

struct Layers {
    scratch: tempfile::TempDir,
    paths: Vec<PathBuf>,
}

impl Layers {
    fn of(archives: &[&[&str]]) -> Self {
        let mut layers = Self {
            scratch: scratch(),
            paths: Vec::new(),
        };
        for members in archives {
            layers.unpack(&tar(members)).unwrap();
        }
        layers
    }

    fn push(&mut self) -> Target {
        let target = Target {
            into: self.scratch.path().join(self.paths.len().to_string()),
            lowers: self.paths.clone(),
            limits: Limits {
                entries: 100,
                bytes: 1 << 20,
                attribute_bytes: 1000,
            },
        };
        self.paths.push(target.into.clone());
        target
    }

    fn unpack(&mut self, archive: &[u8]) -> Result<Usage, Failure> {
        unpack(archive, &self.push(), Dialect::Oci, "")
    }

    /// The merged view, in the notation of [`tar`].
    fn view(&self) -> Vec<String> {
        view(&self.paths)
    }
}

fn view(layers: &[PathBuf]) -> Vec<String> {
    let stack = Stack::open(layers).unwrap();
    let mut lines = BTreeMap::new();
    let walked = stack.walk(Path::new(""), &mut |entry| {
        let rest = match entry.kind {
            Kind::Directory { .. } => "/".to_owned(),
            Kind::Symlink(target) => format!("->{}", target.display()),
            Kind::Whiteout => return Ok(()),
            _ => {
                let file = stack.open_file(&entry.path)?;
                format!(
                    "={}",
                    file.map_or(Ok(String::new()), io::read_to_string).unwrap()
                )
            }
        };
        lines.insert(
            entry.path.clone(),
            format!("{}{rest}", entry.path.display()),
        );
        Ok(())
    });
    walked.unwrap();
    lines.into_values().collect()
}

#[test]
fn whiteouts_hide_only_lower_layers() {
    let layers = Layers::of(&[
        &["a/x=1", "a/y=1", "b/x=1", "c=1", "d/x=1"],
        &[
            "a/.wh.x",
            "b/new=2",
            "b/.wh..wh..opq",
            "c=2",
            ".wh.c",
            ".wh.d",
            "d/new=2",
        ],
    ]);
    assert_eq!(
        layers.view(),
        ["a/", "a/y=1", "b/", "b/new=2", "c=2", "d/", "d/new=2"]
    );
}

#[test]
fn deletions_inside_a_replaced_directory_touch_nothing_else() {
    let layers = Layers::of(&[
        &["file/x=1", "link/x=1", "other/x=1"],
        &["file=2", "file/.wh.x", "link->other", "link/.wh.x"],
    ]);
    assert_eq!(
        layers.view(),
        ["file=2", "link->other", "other/", "other/x=1"]
    );
}

#[test]
fn an_archive_may_stop_after_its_last_data_but_not_inside_it() {
    let (archive, mut layers) = (tar(&["a=123"]), Layers::of(&[]));
    layers.unpack(&archive[..512 + 3]).unwrap();
    assert_eq!(layers.view(), ["a=123"]);
    assert!(layers.unpack(&archive[..512 + 2]).is_err());
}

#[test]
fn an_opaque_root_hides_everything_below() {
    let layers = Layers::of(&[&["a/x=1", "b=1"], &["a/y=2", ".wh..wh..opq"]]);
    assert_eq!(layers.view(), ["a/", "a/y=2"]);
}

#[test]
fn unlisted_parents_follow_the_lower_layers() {
    let layers = Layers::of(&[
        &["tmp/", "usr/bin/", "bin->usr/bin"],
        &["tmp/a=1", "bin/b=2"],
    ]);
    assert_eq!(
        layers.paths[1].join("tmp").metadata().unwrap().mode() & 0o7777,
        0o1777
    );
    assert_eq!(fs::read(layers.paths[1].join("usr/bin/b")).unwrap(), b"2");
}

#[test]
fn a_hard_link_to_a_lower_file_leaves_that_layer_alone() {
    let layers = Layers::of(&[&["a=1"], &["b=>a"]]);
    assert_eq!(layers.view(), ["a=1", "b=1"]);
    assert_eq!(layers.paths[0].join("a").metadata().unwrap().nlink(), 1);
    assert_eq!(layers.paths[1].join("b").metadata().unwrap().nlink(), 2);
}

#[test]
fn links_and_absolute_paths_stay_inside_the_layer() {
    let mut layers = Layers::of(&[]);
    let outside = layers.scratch.path().join("outside");
    fs::create_dir(&outside).unwrap();
    let absolute = format!("out->{}", outside.display());
    let members = [&absolute, "out/a=1", "up->../outside", "up/b=2", "/c=3"];
    layers.unpack(&tar(&members)).unwrap();
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
    assert!(layers.paths[0].join("outside/b").is_file() && layers.paths[0].join("c").is_file());
}

#[test]
fn bad_archives_are_refused_with_the_cause() {
    let many: Vec<_> = (0..101).map(|n| format!("f{n}")).collect();
    let folder_with =
        |key, value: String| tar_with_records(EntryType::Directory, &[(key, &value)], b"");
    let sparse = [("GNU.sparse.major", "1"), ("GNU.sparse.realsize", "1")];
    let map = format!("{:\0<512}", "4194305\n");
    for (archive, cause) in [
        (
            folder_with("path", "a/".repeat(2049)),
            "longer than 4095 bytes",
        ),
        (
            folder_with("SCHILY.xattr.user.a", "x".repeat(1000)),
            "limit of 1000 bytes of attributes",
        ),
        (
            tar_with_records(EntryType::Regular, &sparse, map.as_bytes()),
            "limit of 4194304 parts",
        ),
        (tar(&["../x=1"]), "`..` is not allowed"),
        (tar(&["a=>../../etc/passwd"]), "`..` is not allowed"),
        (tar(&["e->/etc", "a=>e/passwd"]), "not a file of the image"),
        (tar(&["a->a", "a/b=1"]), "more than 40 symbolic links"),
        (tar(&["a/.wh..."]), "deletes nothing"),
        (tar(&many), "limit of 100 files"),
        (
            tar(&[format!("a={}", "x".repeat((1 << 20) + 1))]),
            "limit of 1048576 bytes",
        ),
        (tar(&["a=some text"])[..515].to_vec(), "ends in this file"),
        (vec![b'x'; 1024], "not a valid tar archive"),
    ] {
        let failure = Layers::of(&[]).unpack(&archive).unwrap_err();
        assert!(failure.message.contains(cause), "{failure}");
        assert_eq!(failure.kind, FailureKind::Invalid, "{failure}");
    }
}

#[test]
fn an_endless_name_is_not_read_into_memory() {
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::GNULongName);
    header.set_size(1 << 40);
    header.set_cksum();
    let archive = io::Read::chain(&header.as_bytes()[..], io::repeat(b'a'));
    let failure = unpack(archive, &Layers::of(&[]).push(), Dialect::Oci, "").unwrap_err();
    assert!(failure.message.contains("16 MiB"), "{failure}");
}

#[test]
fn packing_keeps_holes_links_times_and_odd_names() {
    let mut source = Layers::of(&[&["a=1", "b=>a", "link->x//y/"]]);
    let root = source.paths[0].clone();
    let sparse = fs::File::create(root.join("sparse")).unwrap();
    sparse.write_all_at(b"middle", 1 << 35).unwrap();
    sparse.set_len(1 << 40).unwrap();
    let odd = format!(".wh.line\n{}", "n".repeat(150));
    symlink("t".repeat(300), root.join(&odd)).unwrap();
    let flags = rustix::fs::XattrFlags::empty();
    rustix::fs::setxattr(root.join("a"), "user.note", b"x\ny", flags).unwrap();

    let mut archive = Vec::new();
    pack(&root, &mut archive).unwrap();
    let target = source.push();
    unpack(&archive[..], &target, Dialect::Native, "").unwrap();

    let copy = target.into;
    let (before, after) = (
        sparse.metadata().unwrap(),
        copy.join("sparse").metadata().unwrap(),
    );
    assert_eq!(
        (after.len(), after.modified().unwrap()),
        (1 << 40, before.modified().unwrap())
    );
    assert!(after.blocks() < 1024);
    let mut bytes = [0; 6];
    fs::File::open(copy.join("sparse"))
        .unwrap()
        .read_exact_at(&mut bytes, 1 << 35)
        .unwrap();
    assert_eq!(&bytes, b"middle");
    assert_eq!(copy.join("b").metadata().unwrap().nlink(), 2);
    assert_eq!(
        fs::read_link(copy.join("link")).unwrap().as_os_str(),
        "x//y/"
    );
    assert_eq!(
        fs::read_link(copy.join(odd)).unwrap().as_os_str().len(),
        300
    );
    assert_eq!(
        rustix::fs::getxattr(copy.join("a"), "user.note", &mut bytes[..]),
        Ok(3)
    );
}

#[test]
fn packing_keeps_a_time_before_1970() {
    let mut layers = Layers::of(&[]);
    let archive = tar_with_records(EntryType::Regular, &[("mtime", "-86400")], b"");
    layers.unpack(&archive).unwrap();
    let mut packed = Vec::new();
    pack(&layers.paths[0], &mut packed).unwrap();
    layers.unpack(&packed).unwrap();
    assert_eq!(
        layers.paths[1].join("a").metadata().unwrap().mtime(),
        -86400
    );
}

#[test]
fn copy_follows_dockers_rules() {
    let context = Layers::of(&[&["src/a.txt=a", "src/b.md=b", "src/sub/c.txt=c"]]);
    for (sources, destination, expected) in [
        (&["src/a.txt"][..], "/x", &["d/", "x=a"][..]),
        (&["src/a.txt"], "/d", &["d/", "d/a.txt=a"]),
        (&["../src/sub"], "/x", &["d/", "x/", "x/c.txt=c"]),
        (&["src/*.txt", "none*"], "/x/", &["d/", "x/", "x/a.txt=a"]),
    ] {
        let mut image = Layers::of(&[&["d/"]]);
        let spec = CopySpec {
            from: context.paths.clone(),
            sources: sources.iter().map(|&source| source.into()).collect(),
            destination: destination.into(),
            ..CopySpec::default()
        };
        copy::copy(&spec, &image.push()).unwrap();
        assert_eq!(image.view(), expected);
    }
}

#[test]
fn removal_copes_with_depth_and_modes_and_follows_no_link() {
    let layers = Layers::of(&[&["kept/file=1"], &["link->../0/kept", "locked/file=1"]]);
    let root = &layers.paths[1];
    fs::set_permissions(root.join("locked"), fs::Permissions::from_mode(0o0)).unwrap();
    let mut directory = fs::File::open(root).unwrap().into();
    // Deeper than the longest path, and than the usual limit on descriptors.
    for _ in 0..1200 {
        rustix::fs::mkdirat(&directory, "deep", rustix::fs::Mode::RWXU).unwrap();
        directory = stack::open_directory(&directory, "deep").unwrap();
    }
    drop::<std::os::fd::OwnedFd>(directory);
    remove(root).unwrap();
    remove(root).unwrap();
    assert!(!root.exists() && layers.paths[0].join("kept/file").exists());
}

/// A bare pattern would be compiled anew for each value.
fn member() -> impl Strategy<Value = String> {
    let last = r"[ab]/|[ab]=[0-9]|\.wh\.[ab]|\.wh\.\.wh\.\.opq|[ab]->(\.\./|/)?[ab]|[ab]=>[ab]";
    prop::string::string_regex(&format!("([ab]/){{0,2}}({last})")).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn merging_or_repacking_layers_changes_nothing(
        archives in prop::collection::vec(prop::collection::vec(member(), 0..6), 4),
    ) {
        let mut layers = Layers::of(&[&["a/a/a=0", "a/b=0", "b/"]]);
        for members in &archives {
            if layers.unpack(&tar(members)).is_err() {
                remove(&layers.paths.pop().unwrap()).unwrap();
            }
        }
        let (expected, original) = (layers.view(), layers.paths.clone());
        let target = |name: &str| Target {
            into: layers.scratch.path().join(name),
            lowers: original[..1].to_vec(),
            limits: Limits::default(),
        };
        let (merged, repacked) = (target("merged"), target("repacked"));
        merge(&original[1..], &merged).unwrap();
        let mut archive = Vec::new();
        pack(&merged.into, &mut archive).unwrap();
        unpack(&archive[..], &repacked, Dialect::Native, "").unwrap();
        prop_assert_eq!(&view(&[original[0].clone(), merged.into]), &expected);
        prop_assert_eq!(&view(&[original[0].clone(), repacked.into]), &expected);
    }
}
