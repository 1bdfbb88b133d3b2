//! Reads specs of the Container Device Interface, which say what a container needs to use a device.

use std::fs;
use std::path::{Component, Path, PathBuf};

use sandlot_agent::protocol::LentPath;
use serde::Deserialize;

use crate::{Error, Result};

/// A later folder's spec wins.
const STANDARD_FOLDERS: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];
const MAX_SPEC_BYTES: u64 = 4 << 20;
const HOW_TO_MAKE_A_SPEC: &str = "For NVIDIA's devices, run `sudo nvidia-ctk cdi generate \
     --output=/etc/cdi/nvidia.yaml`. Name another folder of specs with --cdi-dir";

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    kind: String,
    devices: Vec<DeviceSpec>,
    /// For whoever gets any of the devices.
    container_edits: Option<EditsSpec>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct DeviceSpec {
    name: Name,
    container_edits: Option<EditsSpec>,
}

/// YAML reads `name: 0` as a number.
#[derive(Debug, Deserialize)]
#[serde(untagged)]
enum Name {
    Text(String),
    Number(u64),
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct EditsSpec {
    env: Option<Vec<String>>,
    device_nodes: Option<Vec<NodeSpec>>,
    mounts: Option<Vec<MountSpec>>,
    hooks: Option<Vec<HookSpec>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NodeSpec {
    path: PathBuf,
    host_path: Option<PathBuf>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct MountSpec {
    host_path: PathBuf,
    container_path: PathBuf,
    options: Option<Vec<String>>,
}

#[derive(Debug, Deserialize)]
struct HookSpec {
    path: String,
    args: Option<Vec<String>>,
}

/// What a device adds to a container.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Edits {
    pub env: Vec<(String, String)>,
    pub paths: Vec<LentPath>,
    /// Paths and targets of symbolic links.
    pub links: Vec<(String, String)>,
    /// For the dynamic linker's cache.
    pub library_folders: Vec<String>,
    /// Hooks whose effect is unknown. No hook is run.
    pub skipped_hooks: Vec<String>,
}

impl Spec {
    /// Reads JSON or YAML.
    pub fn parse(text: &[u8]) -> Result<Self, String> {
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        serde_json::from_slice(text)
            .or_else(|_| serde_norway::from_slice(text).map_err(|error| error.to_string()))
    }

    /// The full names of its devices, such as `nvidia.com/gpu=0`.
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.devices.iter().map(|device| match &device.name {
            Name::Text(name) => format!("{}={name}", self.kind),
            Name::Number(name) => format!("{}={name}", self.kind),
        })
    }

    /// `None` if it has no device of that full name.
    pub fn edits(&self, name: &str) -> Option<Result<Edits, String>> {
        let device = &self.devices[self.names().position(|own| own == name)?];
        let mut edits = Edits::default();
        let mut both = self.container_edits.iter().chain(&device.container_edits);
        Some(both.try_for_each(|spec| edits.add(spec)).map(|()| edits))
    }
}

impl Edits {
    fn add(&mut self, spec: &EditsSpec) -> Result<(), String> {
        for variable in spec.env.iter().flatten() {
            let (name, value) = (variable.split_once('='))
                .filter(|(name, _)| !name.is_empty() && !variable.contains('\0'))
                .ok_or_else(|| format!("the variable {variable:?} is not NAME=VALUE"))?;
            self.env.push((name.to_owned(), value.to_owned()));
        }
        for node in spec.device_nodes.iter().flatten() {
            let source = node
                .host_path
                .as_ref()
                .filter(|path| !path.as_os_str().is_empty());
            // The device can still be written to. Its owner and mode cannot be changed.
            self.lend(source.unwrap_or(&node.path), &node.path, true)?;
        }
        for mount in spec.mounts.iter().flatten() {
            let read_only = mount.options.iter().flatten().any(|option| option == "ro");
            self.lend(&mount.host_path, &mount.container_path, read_only)?;
        }
        spec.hooks
            .iter()
            .flatten()
            .try_for_each(|hook| self.add_hook(hook))
    }

    fn lend(&mut self, source: &Path, target: &Path, read_only: bool) -> Result<(), String> {
        check_path(source).and(check_path(target))?;
        self.paths.push(LentPath {
            source: source.to_owned(),
            target: target.to_owned(),
            read_only,
        });
        Ok(())
    }

    /// NVIDIA's hooks are `nvidia-cdi-hook COMMAND …`, or in older specs `nvidia-ctk hook COMMAND …`.
    fn add_hook(&mut self, hook: &HookSpec) -> Result<(), String> {
        let arguments = hook.args.iter().flatten().skip(1).map(String::as_str);
        let arguments: Vec<_> = arguments.skip_while(|word| *word == "hook").collect();
        match arguments.first() {
            Some(&"create-symlinks") => {
                for link in values_of("--link", &arguments) {
                    let (target, path) = (link.split_once("::"))
                        .ok_or_else(|| format!("the link {link:?} is not TARGET::PATH"))?;
                    check_path(Path::new(path))?;
                    self.links.push((path.to_owned(), target.to_owned()));
                }
            }
            Some(&"update-ldcache") => {
                for folder in values_of("--folder", &arguments) {
                    check_path(Path::new(folder))?;
                    self.library_folders.push(folder.to_owned());
                }
            }
            // They give folders the mode that ours have, and keep the driver's tools from making
            // device nodes, which a container here cannot do.
            Some(&("chmod" | "disable-device-node-modification")) => {}
            command => {
                let words = [hook.path.as_str()].into_iter().chain(command.copied());
                self.skipped_hooks.push(Vec::from_iter(words).join(" "));
            }
        }
        Ok(())
    }
}

/// Each value of `flag`, which is given as `--flag VALUE` or `--flag=VALUE`.
fn values_of<'a>(flag: &str, arguments: &[&'a str]) -> Vec<&'a str> {
    let value = |(at, word): (usize, &&'a str)| match word.strip_prefix(flag)? {
        "" => arguments.get(at + 1).copied(),
        rest => rest.strip_prefix('='),
    };
    arguments.iter().enumerate().filter_map(value).collect()
}

fn check_path(path: &Path) -> Result<(), String> {
    let climbs = path.components().any(|part| part == Component::ParentDir);
    match path.is_absolute() && path.file_name().is_some() && !climbs {
        true => Ok(()),
        false => Err(format!("{path:?} is not an absolute path below the root")),
    }
}

/// Looks each of `names` up in the specs of `folders`, or else of the standard ones.
pub(crate) fn find(names: &[String], folders: &[PathBuf]) -> Result<Vec<Edits>> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let standard = STANDARD_FOLDERS.map(PathBuf::from);
    let folders = if folders.is_empty() {
        &standard
    } else {
        folders
    };
    // A broken spec matters only if a device is then missing, as it may be another vendor's.
    let (mut specs, mut broken) = (Vec::new(), String::new());
    for path in folders.iter().flat_map(|folder| spec_files(folder)) {
        match read(&path) {
            Ok(spec) => specs.push((path, spec)),
            Err(why) => broken += &format!("; {} cannot be read: {why}", path.display()),
        }
    }
    let look_up = |name: &String| {
        let found = specs
            .iter()
            .rev()
            .find_map(|(path, spec)| Some((path, spec.edits(name)?)));
        let Some((path, edits)) = found else {
            let known = Vec::from_iter(specs.iter().flat_map(|(_, spec)| spec.names()));
            let problem = format!(
                "No CDI spec in {folders:?} has the device {name:?}: they have {known:?}{broken}"
            );
            return Err(Error::host(problem, HOW_TO_MAKE_A_SPEC));
        };
        let present = |edits: Edits| match edits.paths.iter().find(|it| !it.source.exists()) {
            Some(missing) => Err(format!("{} does not exist", missing.source.display())),
            None => Ok(edits),
        };
        edits.and_then(present).map_err(|why| {
            let problem = format!("{name} in {} cannot be lent: {why}", path.display());
            Error::host(
                problem,
                "Correct the spec, or make it anew if the driver has changed",
            )
        })
    };
    names.iter().map(look_up).collect()
}

fn spec_files(folder: &Path) -> Vec<PathBuf> {
    let is_spec = |path: &PathBuf| {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        ["json", "yaml", "yml"]
            .iter()
            .any(|known| extension == *known)
    };
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut files = Vec::from_iter(entries.map(|entry| entry.path()).filter(is_spec));
    files.sort();
    files
}

fn read(path: &Path) -> Result<Spec, String> {
    let metadata = path.metadata().map_err(|error| error.to_string())?;
    if !metadata.is_file() || metadata.len() > MAX_SPEC_BYTES {
        return Err("it is not a file of at most 4 MiB".to_owned());
    }
    Spec::parse(&fs::read(path).map_err(|error| error.to_string())?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    const YAML: &str = "cdiVersion: 0.5.0
kind: a.test/gpu
devices:
- name: 0
  containerEdits:
    deviceNodes:
    - path: /dev/a0
containerEdits:
  env: [A=b=c]
  mounts: null
  hooks:
  - {path: /ctk, args: [ctk, hook, create-symlinks, --link, 'x.1::/lib/x', '--link=/y.1::/lib/y']}
  - {path: /hook, args: [hook, update-ldcache, --folder, /lib, --ldconfig-path, /sbin/ldconfig]}
  - {path: /hook, args: [hook, enable-cuda-compat]}
";

    fn edits(text: &str) -> Result<Edits, String> {
        Spec::parse(text.as_bytes())?.edits("a.test/gpu=0").unwrap()
    }

    #[test]
    fn hooks_become_links_and_folders_however_the_file_was_saved() {
        let pair = |a: &str, b: &str| (a.to_owned(), b.to_owned());
        let expected = Edits {
            env: vec![pair("A", "b=c")],
            paths: vec![LentPath {
                source: "/dev/a0".into(),
                target: "/dev/a0".into(),
                read_only: true,
            }],
            links: vec![pair("/lib/x", "x.1"), pair("/lib/y", "/y.1")],
            library_folders: vec!["/lib".into()],
            skipped_hooks: vec!["/hook enable-cuda-compat".into()],
        };
        for text in [
            YAML.to_owned(),
            format!("\u{feff}---\n{YAML}\n\n").replace('\n', "\r\n"),
        ] {
            assert_eq!(edits(&text), Ok(expected.clone()));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn no_path_that_is_taken_leaves_the_root(path in "[/.a]{0,6}") {
            let edits_spec = json!({"mounts": [{"hostPath": "/a", "containerPath": path}]});
            let devices = json!([{"name": "0", "containerEdits": edits_spec}]);
            let taken = edits(&json!({"kind": "a.test/gpu", "devices": devices}).to_string());
            let names = Vec::from_iter(path.split('/').filter(|name| !["", "."].contains(name)));
            let is_good = path.starts_with('/') && !names.is_empty() && !names.contains(&"..");
            prop_assert_eq!(taken.is_ok(), is_good);
        }
    }
}
