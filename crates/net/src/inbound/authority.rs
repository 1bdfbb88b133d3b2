//! The home's certificate authority, which can sign for loopback and nothing else.

use std::fmt::Display;
use std::fs;
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DnType, ExtendedKeyUsagePurpose,
    GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose, NameConstraints,
};
use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::policy::ranges::LOOPBACK;
use crate::{Error, Result};

const FILE_NAME: &str = "authority.json";
const VERSION: u32 = 1;
const ONLY_DNS_NAME: &str = "localhost";

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// Differs between homes, whose certificates can meet in one bundle.
    name: String,
    certificate: String,
    key: String,
}

pub(crate) struct Authority {
    path: PathBuf,
    stored: Stored,
}

impl Authority {
    /// Makes the authority on first use. Of daemons that race to, all end up with the same one.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE_NAME);
        if !path.exists() {
            let stored = generate().map_err(|cause| unusable(&path, cause))?;
            store(folder, &path, &stored).map_err(Error::file("write", &path))?;
        }
        let bytes = fs::read(&path).map_err(Error::file("read", &path))?;
        let stored: Stored =
            serde_json::from_slice(&bytes).map_err(|cause| unusable(&path, cause))?;
        if stored.version != VERSION {
            return Err(unusable(
                &path,
                format_args!("its format {} is not {VERSION}", stored.version),
            ));
        }
        Ok(Self { path, stored })
    }

    pub fn certificate_pem(&self) -> &str {
        &self.stored.certificate
    }

    pub(super) fn server_config(&self, address: Ipv4Addr) -> Result<ServerConfig> {
        let names = vec![address.to_string(), ONLY_DNS_NAME.to_owned()];
        let (certificate, key) = self
            .issue(names)
            .map_err(|cause| unusable(&self.path, cause))?;
        ServerConfig::builder_with_provider(Arc::new(crate::crypto_provider()))
            .with_safe_default_protocol_versions()
            .and_then(|builder| {
                builder
                    .with_no_client_auth()
                    .with_single_cert(vec![certificate], key)
            })
            .map_err(|cause| unusable(&self.path, cause))
    }

    fn issue(
        &self,
        names: Vec<String>,
    ) -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>), rcgen::Error> {
        let issuer = Issuer::new(
            authority_params(&self.stored.name),
            KeyPair::from_pem(&self.stored.key)?,
        );
        let mut params = CertificateParams::new(names)?;
        params
            .distinguished_name
            .push(DnType::CommonName, "sandlot tunnel");
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python 3.13 and later refuse a certificate without it.
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let certificate = params.signed_by(&key, &issuer)?;
        Ok((
            certificate.into(),
            PrivateKeyDer::Pkcs8(key.serialize_der().into()),
        ))
    }
}

fn authority_params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    // A kind of name that is left out here would be unconstrained.
    let loopback = CidrSubnet::from_v4_prefix(LOOPBACK.network().octets(), LOOPBACK.prefix_len());
    params.name_constraints = Some(NameConstraints {
        permitted_subtrees: vec![
            GeneralSubtree::IpAddress(loopback),
            GeneralSubtree::DnsName(ONLY_DNS_NAME.to_owned()),
        ],
        excluded_subtrees: Vec::new(),
    });
    params
}

fn generate() -> Result<Stored, rcgen::Error> {
    let name = format!("sandlot loopback authority {:08x}", rand::random::<u32>());
    let key = KeyPair::generate()?;
    let certificate = authority_params(&name).self_signed(&key)?.pem();
    Ok(Stored {
        version: VERSION,
        name,
        certificate,
        key: key.serialize_pem(),
    })
}

fn store(folder: &Path, path: &Path, stored: &Stored) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(&serde_json::to_vec(stored)?)?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => Err(lost.error),
        _ => Ok(()),
    }
}

fn unusable(path: &Path, cause: impl Display) -> Error {
    Error::Authority {
        path: path.to_owned(),
        cause: cause.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use rustls::RootCertStore;
    use rustls::client::WebPkiServerVerifier;
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::UnixTime;
    use rustls::pki_types::pem::PemObject;

    use super::*;

    fn can_sign_for(authority: &Authority, name: &'static str) -> bool {
        let mut roots = RootCertStore::empty();
        roots
            .add(CertificateDer::from_pem_slice(authority.certificate_pem().as_bytes()).unwrap())
            .unwrap();
        let provider = Arc::new(crate::crypto_provider());
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider)
            .build()
            .unwrap();
        let (certificate, _) = authority.issue(vec![name.to_owned()]).unwrap();
        verifier
            .verify_server_cert(
                &certificate,
                &[],
                &name.try_into().unwrap(),
                &[],
                UnixTime::now(),
            )
            .is_ok()
    }

    #[test]
    fn it_signs_for_loopback_only() {
        let folder = tempfile::tempdir().unwrap();
        let authority = Authority::open(folder.path()).unwrap();
        for name in ["127.77.0.1", "localhost"] {
            assert!(can_sign_for(&authority, name), "{name}");
        }
        for name in [
            "example.com",
            "localhost.example.com",
            "notlocalhost",
            "192.0.2.1",
            "2001:db8::1",
        ] {
            assert!(!can_sign_for(&authority, name), "{name}");
        }
    }

    #[test]
    fn daemons_that_start_together_share_one_authority() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Authority::open(folder.path()).unwrap().stored.certificate;
        let certificates = std::thread::scope(|scope| {
            [(); 4]
                .map(|()| scope.spawn(open))
                .map(|thread| thread.join().unwrap())
        });
        assert!(
            certificates
                .iter()
                .all(|certificate| *certificate == open())
        );
    }

    #[test]
    fn a_damaged_file_is_named_and_kept() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(FILE_NAME);
        fs::write(&path, "{").unwrap();
        let message = Authority::open(folder.path()).err().unwrap().to_string();
        assert!(
            message.contains(FILE_NAME) && message.contains("Remove that file"),
            "{message}"
        );
        assert_eq!(fs::read(&path).unwrap(), b"{");
    }
}
