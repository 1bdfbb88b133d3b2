//! The variables that let clients on the host reach the daemon and trust its tunnels.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::{Environment, listener_addresses, roots};
use crate::inbound::Authority;
use crate::{Error, Result};

/// `folder` is the authority's, and gets the bundles too.
pub(crate) fn client_env(folder: &Path, env: &Environment) -> Result<Vec<(String, String)>> {
    let authority = Authority::open(folder)?;
    let folder = std::path::absolute(folder).map_err(Error::file("find", folder))?;
    let listeners: Vec<_> = listener_addresses().filter(|_| env.has_proxy()).collect();
    let mut variables = env.no_proxy(&listeners).to_vec();
    for (name, sources) in trusted_before(env) {
        let bundle = bundle(&folder, &roots::existing(sources), &authority)
            .map_err(Error::file("write a bundle in", &folder))?;
        variables.push((name.to_owned(), bundle.to_string_lossy().into_owned()));
    }
    Ok(variables)
}

/// Each variable replaces its readers' roots, so its bundle must start with what they had.
fn trusted_before(env: &Environment) -> [(&'static str, Vec<&str>); 5] {
    let first = |names: &[&str]| names.iter().find_map(|name| env.get(name));
    let system = roots::system_bundle();
    // Given only a folder, httpx trusts that, and would drop it for our file.
    let folders = env
        .get("SSL_CERT_DIR")
        .into_iter()
        .flat_map(|list| list.split(':'));
    let openssl = env
        .get("SSL_CERT_FILE")
        .map_or_else(|| folders.chain(system).collect(), |file| vec![file]);
    [
        (
            "CURL_CA_BUNDLE",
            env.get("CURL_CA_BUNDLE")
                .map_or_else(|| openssl.clone(), |file| vec![file]),
        ),
        ("SSL_CERT_FILE", openssl),
        (
            "REQUESTS_CA_BUNDLE",
            Vec::from_iter(first(&["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"]).or(system)),
        ),
        (
            "NODE_EXTRA_CA_CERTS",
            Vec::from_iter(env.get("NODE_EXTRA_CA_CERTS")),
        ),
        ("SANDLOT_CA_FILE", Vec::new()),
    ]
}

/// A file with `sources` and the authority. It is named for their state, so that a warm start
/// reads none of them and no file changes under a running client.
fn bundle(folder: &Path, sources: &[PathBuf], authority: &Authority) -> io::Result<PathBuf> {
    let mut state = DefaultHasher::new();
    authority.certificate_pem().hash(&mut state);
    for source in sources {
        let metadata = fs::metadata(source)?;
        (
            source,
            metadata.len(),
            metadata.ctime(),
            metadata.ctime_nsec(),
        )
            .hash(&mut state);
    }
    let path = folder.join(format!("roots-{:016x}.pem", state.finish()));
    // Nothing is synced, so a power cut can leave the file empty.
    if !fs::metadata(&path).is_ok_and(|metadata| metadata.len() > 0) {
        let mut file = NamedTempFile::new_in(folder)?;
        file.write_all((roots::read(sources) + authority.certificate_pem()).as_bytes())?;
        file.persist(&path)?;
    }
    Ok(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pem(body: &str) -> String {
        format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n")
    }

    #[test]
    fn each_bundle_holds_what_its_readers_trusted_before_and_the_authority() {
        let home = tempfile::tempdir().unwrap();
        let (file, folder) = (home.path().join("corp.pem"), home.path().join("hashed"));
        fs::write(
            &file,
            pem("FROM-FILE") + "-----BEGIN PRIVATE KEY-----\nSECRET\n",
        )
        .unwrap();
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("5ad8a5d6.0"), pem("FROM-FOLDER")).unwrap();
        fs::write(folder.join("spare.pem"), pem("UNTRUSTED")).unwrap();
        let env = Environment::of(&[
            ("CURL_CA_BUNDLE", file.to_str().unwrap()),
            ("SSL_CERT_DIR", folder.to_str().unwrap()),
        ]);
        let read = |name: &str| {
            let variables = client_env(&home.path().join("ca"), &env).unwrap();
            fs::read_to_string(&variables.iter().find(|(key, _)| key == name).unwrap().1).unwrap()
        };

        let authority = read("SANDLOT_CA_FILE");
        assert_eq!(read("NODE_EXTRA_CA_CERTS"), authority);
        assert_eq!(read("REQUESTS_CA_BUNDLE"), pem("FROM-FILE") + &authority);
        let openssl = read("SSL_CERT_FILE");
        assert!(
            openssl.contains("FROM-FOLDER")
                && openssl.ends_with(&authority)
                && !openssl.contains("UNTRUSTED")
        );

        fs::write(&file, pem("RENEWED")).unwrap();
        assert_eq!(read("CURL_CA_BUNDLE"), pem("RENEWED") + &authority);
    }
}
