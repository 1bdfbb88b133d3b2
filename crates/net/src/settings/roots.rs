//! The certificates that the host trusts.

use std::fs;
use std::path::{Path, PathBuf};

/// Where Debian, Fedora, openSUSE and Alpine keep theirs.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

pub(super) fn system_bundle() -> Option<&'static str> {
    SYSTEM_BUNDLES
        .into_iter()
        .find(|path| Path::new(path).is_file())
}

/// Those of `paths` that exist, each once.
pub(super) fn existing<'a>(paths: impl IntoIterator<Item = &'a str>) -> Vec<PathBuf> {
    let mut found: Vec<_> = paths
        .into_iter()
        .filter_map(|path| fs::canonicalize(path).ok())
        .collect();
    found.sort();
    found.dedup();
    found
}

/// The certificates in these PEM files and OpenSSL folders, each once. A private key that shares
/// a file with them is left behind.
pub(super) fn read(sources: &[PathBuf]) -> String {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    let mut seen = std::collections::BTreeSet::new();
    let mut bundle = String::new();
    for bytes in sources
        .iter()
        .flat_map(|source| files(source))
        .filter_map(|file| fs::read(file).ok())
    {
        for block in String::from_utf8_lossy(&bytes).split(BEGIN).skip(1) {
            if let Some((body, _)) = block.split_once(END)
                && seen.insert(body.to_owned())
            {
                bundle.extend([BEGIN, body, END, "\n"]);
            }
        }
    }
    bundle
}

/// Of a folder OpenSSL trusts only the files that are named by a hash, like `5ad8a5d6.0`.
fn files(source: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(source) else {
        return vec![source.to_owned()];
    };
    let is_hashed = |path: &PathBuf| {
        path.extension()
            .and_then(|end| end.to_str()?.parse::<u32>().ok())
            .is_some()
    };
    entries
        .flatten()
        .map(|entry| entry.path())
        .filter(is_hashed)
        .collect()
}
