//! The files and variables that make a container's programs use its network.

use std::collections::BTreeMap;

use super::mirrors::ROOTS_VARIABLES;
use super::{Mirrors, listener_addresses};
use crate::policy::ranges::{HOST_ALIAS, HOST_ALIAS_NAME, RESOLVER};

const ROOTS_PATH: &str = "/etc/sandlot/roots.pem";
/// Where Modal puts its own authority for decrypted connections.
const AUTHORITY_PATH: &str = "/etc/modal/sandbox-egress-ca.crt";
const WGET_PATH: &str = "/etc/sandlot/wgetrc";
const APT_PATH: &str = "/etc/apt/apt.conf.d/99sandlot";
/// The readers of these also trust /etc/ssl/certs, or never did, so an image keeps its own roots.
const HTTP_CLIENT_VARIABLES: [&str; 4] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
];

#[derive(Default)]
pub struct ContainerSettings {
    /// The variables of the image and of the user should win over these.
    pub env: BTreeMap<String, String>,
    /// Absolute paths and contents, to lay over the image.
    pub files: BTreeMap<String, Vec<u8>>,
}

impl ContainerSettings {
    pub(crate) fn with_name_files() -> Self {
        let mut settings = Self::default();
        settings.append("/etc/resolv.conf", &format!("nameserver {RESOLVER}\n"));
        let local = "127.0.0.1\tlocalhost\n127.0.0.1\tmodal\n::1\tip6-localhost ip6-loopback\n";
        settings.append("/etc/hosts", local);
        settings.append("/etc/hosts", &format!("{HOST_ALIAS}\t{HOST_ALIAS_NAME}\n"));
        settings
    }

    pub(crate) fn add_mirrors(&mut self, mirrors: &Mirrors) {
        self.env.extend(mirrors.env.clone());
        self.append(APT_PATH, &mirrors.apt);
        if !mirrors.roots.is_empty() {
            self.use_roots_everywhere(&mirrors.roots);
        }
    }

    /// Lets programs accept the certificates of decrypted connections, which are from `authority`.
    pub(crate) fn trust_decryption(&mut self, host_roots: &str, authority: &str) {
        self.use_roots_everywhere(host_roots);
        self.use_roots(
            host_roots,
            &["AWS_CA_BUNDLE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"],
        );
        self.append(ROOTS_PATH, authority);
        self.append(AUTHORITY_PATH, authority);
        // With GnuTLS, wget reads no variable that names roots.
        self.append(WGET_PATH, &format!("ca_certificate = {ROOTS_PATH}\n"));
        self.env.insert("SYSTEM_WGETRC".into(), WGET_PATH.into());
    }

    /// Debian's package lists expire after a week, and a recording should not.
    pub(crate) fn accept_old_package_lists(&mut self) {
        self.append(APT_PATH, "Acquire::Check-Valid-Until \"false\";\n");
    }

    /// Lets HTTP clients reach tunnels and web endpoints, whose certificates are from `authority`.
    pub(crate) fn trust_listeners(&mut self, host_roots: &str, authority: &str) {
        // A bundle of the authority alone would take every public site away.
        if !host_roots.is_empty() {
            self.use_roots(host_roots, &HTTP_CLIENT_VARIABLES);
            self.append(ROOTS_PATH, authority);
        }
        self.bypass_proxy(listener_addresses);
    }

    pub(crate) fn bypass_proxy<I: Iterator<Item = String>>(&mut self, hosts: impl Fn() -> I) {
        for name in ["no_proxy", "NO_PROXY"] {
            if let Some(list) = self.env.get_mut(name).filter(|list| *list != "*") {
                list.extend(hosts().map(|host| format!(",{host}")));
            }
        }
    }

    fn use_roots_everywhere(&mut self, host_roots: &str) {
        self.use_roots(host_roots, &ROOTS_VARIABLES);
        self.append(
            APT_PATH,
            &format!("Acquire::https::CaInfo \"{ROOTS_PATH}\";\n"),
        );
    }

    fn use_roots(&mut self, host_roots: &str, variables: &[&str]) {
        let bundle = self.files.entry(ROOTS_PATH.to_owned());
        bundle.or_insert_with(|| host_roots.into());
        let point = |name: &&str| (name.to_string(), ROOTS_PATH.to_owned());
        self.env.extend(variables.iter().map(point));
    }

    fn append(&mut self, path: &str, text: &str) {
        let contents = self.files.entry(path.to_owned()).or_default();
        contents.extend_from_slice(text.as_bytes());
    }
}
