//! The authority behind decrypted connections.
//!
//! It can sign for any name, so its key exists only in the daemon's memory, and only containers
//! are told to trust it.

use std::io;
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;

pub(super) struct DecryptionAuthority {
    pub certificate_pem: String,
    issuer: Issuer<'static, KeyPair>,
    /// All server certificates share it.
    server_key: KeyPair,
}

impl DecryptionAuthority {
    pub fn generate() -> io::Result<Self> {
        let generate = || {
            let mut params = CertificateParams::default();
            let name = format!("sandlot decryption authority {:08x}", rand::random::<u32>());
            params.distinguished_name = common_name(&name);
            params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
            let key = KeyPair::generate()?;
            Ok::<_, rcgen::Error>(Self {
                certificate_pem: params.self_signed(&key)?.pem(),
                issuer: Issuer::new(params, key),
                server_key: KeyPair::generate()?,
            })
        };
        generate().map_err(io::Error::other)
    }

    /// `host` is a name or an address.
    pub fn server_config(&self, host: &str) -> io::Result<ServerConfig> {
        let mut params = CertificateParams::new([host.to_owned()]).map_err(io::Error::other)?;
        params.distinguished_name = common_name("sandlot decrypted connection");
        // By default it would follow from the shared key, and NSS refuses a repeated one.
        params.serial_number = Some((rand::random::<u64>() >> 1).into());
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python 3.13 and later refuse a certificate without it.
        params.use_authority_key_identifier_extension = true;
        let certificate = params.signed_by(&self.server_key, &self.issuer);
        let chain = vec![certificate.map_err(io::Error::other)?.into()];
        let key = PrivateKeyDer::Pkcs8(self.server_key.serialize_der().into());
        let mut config = ServerConfig::builder_with_provider(Arc::new(crate::crypto_provider()))
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(io::Error::other)?;
        // Each connection has a config of its own, so no session could be resumed.
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}

fn common_name(name: &str) -> DistinguishedName {
    let mut subject = DistinguishedName::new();
    subject.push(DnType::CommonName, name);
    subject
}
