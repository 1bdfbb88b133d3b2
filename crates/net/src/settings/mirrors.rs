//! The host's package mirror, proxy and CA settings, as a build step gets them.

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddrV4;
use std::path::{Path, PathBuf};

use http::Uri;

use super::{Environment, PROXY_VARIABLES, ini, roots};
use crate::policy::ranges::{HOST_ALIAS, HOST_ALIAS_NAME};

/// A host may lead these names to a cache on a private address.
const USUAL_MIRRORS: [(&str, u16); 6] = [
    ("pypi.org", 443),
    ("files.pythonhosted.org", 443),
    ("deb.debian.org", 80),
    ("deb.debian.org", 443),
    ("registry.npmjs.org", 443),
    ("conda.anaconda.org", 443),
];
const SEPARATORS: [char; 4] = [' ', ',', '|', '"'];

const PIP_KEYS: [&str; 5] = [
    "index-url",
    "extra-index-url",
    "trusted-host",
    "proxy",
    "cert",
];
const MIRROR_VARIABLES: [&str; 13] = [
    "PIP_INDEX_URL",
    "PIP_EXTRA_INDEX_URL",
    "PIP_TRUSTED_HOST",
    "PIP_PROXY",
    "UV_DEFAULT_INDEX",
    "UV_INDEX",
    "UV_INDEX_URL",
    "UV_EXTRA_INDEX_URL",
    "UV_INSECURE_HOST",
    "NPM_CONFIG_REGISTRY",
    "CONDA_CHANNEL_ALIAS",
    "MAMBA_CHANNEL_ALIAS",
    "GOPROXY",
];
/// Read on the host for more roots, and pointed at all of them inside.
pub(super) const ROOTS_VARIABLES: [&str; 9] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "CONDA_SSL_VERIFY",
    "MAMBA_SSL_VERIFY",
];

#[derive(Clone, Default)]
pub(crate) struct Mirrors {
    pub env: BTreeMap<String, String>,
    /// Lines of apt's configuration.
    pub apt: String,
    /// The certificates that the host trusts, as PEM.
    pub roots: String,
    /// The mirrors and proxies that are named by host name, each with its port.
    pub names: Vec<(String, u16)>,
    /// The mirrors and proxies that are named by address, as a sandbox dials them.
    pub endpoints: Vec<SocketAddrV4>,
}

impl Mirrors {
    /// `etc` is the host's /etc.
    pub fn read(env: &Environment, etc: &Path) -> Self {
        let mut found = configured(env, etc);
        for name in MIRROR_VARIABLES.iter().chain(&ROOTS_VARIABLES) {
            found.extend(
                env.in_any_case(name)
                    .map(|value| (name.to_string(), value.to_owned())),
            );
        }
        let mut mirrors = Self {
            names: (USUAL_MIRRORS.map(|(name, port)| (name.to_owned(), port))).into(),
            ..Self::default()
        };
        for name in MIRROR_VARIABLES {
            if let Some(value) = found.get(name) {
                mirrors.share(name, value);
            }
        }
        mirrors.complete_python_settings();
        for name in PROXY_VARIABLES {
            if let Some(value) = env.in_any_case(name) {
                mirrors.share(name, value);
                mirrors.share(&name.to_uppercase(), value);
            }
        }
        if env.has_proxy() {
            mirrors
                .env
                .extend(env.no_proxy(&[HOST_ALIAS_NAME.to_owned()]));
        }

        mirrors.apt = apt_proxies(etc)
            .iter()
            .map(|line| mirrors.as_seen_inside(line) + "\n")
            .collect();
        let named = ROOTS_VARIABLES
            .iter()
            .filter_map(|name| found.get(*name).map(String::as_str));
        mirrors.roots = roots::read(&roots::existing(named.chain(roots::system_bundle())));
        mirrors
    }

    pub fn without_credentials(&self) -> Self {
        let env = (self.env.iter()).map(|(name, value)| (name.clone(), strip_credentials(value)));
        Self {
            env: env.collect(),
            apt: strip_credentials(&self.apt),
            ..self.clone()
        }
    }

    /// The variables that decide which URLs are asked for. A proxy does not.
    pub(super) fn locations(mut self) -> BTreeMap<String, String> {
        self.env.retain(|name, _| is_location(name));
        self.env
    }

    /// With a recording's locations, and no proxy.
    pub(super) fn replaced_by(self, locations: &BTreeMap<String, String>) -> Self {
        let mut mirrors = Self {
            roots: self.roots,
            ..Self::default()
        };
        // The recording may come from anyone.
        let is_safe =
            |(name, value): &(&String, &String)| is_location(name) && !value.contains('\0');
        for (name, value) in locations.iter().filter(is_safe) {
            mirrors.share(name, value);
        }
        mirrors
    }

    fn share(&mut self, name: &str, value: &str) {
        let value = self.as_seen_inside(value);
        self.env.insert(name.to_owned(), value);
    }

    /// pip lets only loopback off TLS by itself, and uv reads none of pip's settings.
    fn complete_python_settings(&mut self) {
        let plain_alias =
            |urls: &String| urls.contains("http://") && urls.contains(HOST_ALIAS_NAME);
        if ["PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL"]
            .iter()
            .any(|name| self.env.get(*name).is_some_and(plain_alias))
        {
            let hosts = self.env.entry("PIP_TRUSTED_HOST".to_owned()).or_default();
            *hosts = format!("{hosts} {HOST_ALIAS_NAME}").trim_start().to_owned();
        }
        if let Some(index) = self.env.get("PIP_INDEX_URL").cloned()
            && !self.env.contains_key("UV_DEFAULT_INDEX")
        {
            self.env.entry("UV_INDEX_URL".to_owned()).or_insert(index);
        }
    }

    /// Renames the host's loopback in the URLs of `text`, and notes the addresses that they name.
    fn as_seen_inside(&mut self, text: &str) -> String {
        let rewritten = text.split_inclusive(SEPARATORS).map(|piece| {
            let word = piece.trim_end_matches(SEPARATORS);
            self.url_seen_inside(word)
                .map_or_else(|| piece.to_owned(), |url| url + &piece[word.len()..])
        });
        rewritten.collect()
    }

    fn url_seen_inside(&mut self, text: &str) -> Option<String> {
        let url: Uri = text.parse().ok()?;
        let authority = url.authority()?;
        let default_port = url
            .scheme_str()
            .map(|scheme| if scheme == "https" { 443 } else { 80 });
        let (host, port) = (authority.host(), authority.port_u16().or(default_port)?);
        if !["localhost", "127.0.0.1", HOST_ALIAS_NAME]
            .contains(&host.to_ascii_lowercase().as_str())
        {
            match host.parse() {
                Ok(address) => self.endpoints.push(SocketAddrV4::new(address, port)),
                Err(_) => self.names.push((host.to_ascii_lowercase(), port)),
            }
            return None;
        }
        self.endpoints.push(SocketAddrV4::new(HOST_ALIAS, port));
        let (user, rest) = authority.as_str().rsplit_once(host)?;
        Some(text.replacen(
            authority.as_str(),
            &format!("{user}{HOST_ALIAS_NAME}{rest}"),
            1,
        ))
    }
}

fn is_location(name: &str) -> bool {
    MIRROR_VARIABLES.contains(&name) && name != "PIP_PROXY"
}

/// `text` without the user names and passwords of its URLs.
fn strip_credentials(text: &str) -> String {
    let strip = |piece: &str| {
        let start = piece.find("://").map_or(0, |at| at + "://".len());
        let (scheme, rest) = piece.split_at(start);
        // A password may hold a bare `/`, and a path may hold an `@` after one.
        let after = rest
            .rsplit_once('@')
            .filter(|(user, _)| !user.ends_with('/'));
        [scheme, after.map_or(rest, |(_, after)| after)].concat()
    };
    text.split_inclusive(SEPARATORS).map(strip).collect()
}

/// What pip's and npm's files say, under the names of their variables. Later files win.
fn configured(env: &Environment, etc: &Path) -> BTreeMap<String, String> {
    let in_home = |path| env.get("HOME").map(|home| Path::new(home).join(path));
    let user_config = env
        .get("XDG_CONFIG_HOME")
        .map(PathBuf::from)
        .or_else(|| in_home(".config"));
    let pip_files = [
        Some(etc.join("xdg/pip/pip.conf")),
        Some(etc.join("pip.conf")),
        in_home(".pip/pip.conf"),
        user_config.map(|folder| folder.join("pip/pip.conf")),
        env.get("PIP_CONFIG_FILE").map(PathBuf::from),
    ];
    let pip: Vec<_> = pip_files
        .iter()
        .flatten()
        .flat_map(|path| ini::settings(&text_of(path)))
        .collect();
    let mut found = BTreeMap::new();
    for wanted in ["global", "install"] {
        for (_, key, value) in pip
            .iter()
            .filter(|(section, key, _)| section == wanted && PIP_KEYS.contains(&key.as_str()))
        {
            found.insert(
                format!("PIP_{}", key.to_uppercase().replace('-', "_")),
                value.clone(),
            );
        }
    }
    for (_, key, value) in in_home(".npmrc")
        .iter()
        .flat_map(|path| ini::settings(&text_of(path)))
    {
        if key == "registry" {
            found.insert("NPM_CONFIG_REGISTRY".to_owned(), value);
        }
    }
    found
}

/// The lines of apt's configuration that set a proxy, in the order in which apt reads them.
fn apt_proxies(etc: &Path) -> Vec<String> {
    let parts = fs::read_dir(etc.join("apt/apt.conf.d"))
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let mut files: Vec<_> = parts
        .filter(|path| path.extension().is_none_or(|end| end == "conf"))
        .collect();
    files.sort();
    files.push(etc.join("apt/apt.conf"));
    let sets_proxy = |line: &&str| {
        let key = line
            .split([' ', '\t'])
            .next()
            .unwrap_or_default()
            .to_lowercase();
        matches!(
            key.split("::").collect::<Vec<_>>()[..],
            ["acquire", "http" | "https", "proxy", ..]
        )
    };
    let texts: Vec<_> = files.iter().map(|path| text_of(path)).collect();
    texts
        .iter()
        .flat_map(|text| text.lines())
        .map(str::trim)
        .filter(sets_proxy)
        .map(str::to_owned)
        .collect()
}

/// A file that is missing or unreadable sets nothing, as for the tool that owns it.
fn text_of(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_win_over_files_and_nothing_else_is_shared() {
        let etc = tempfile::tempdir().unwrap();
        let pip = "[global]\nindex-url = https://file.example/simple\ntrusted-host = a\nfind-links = /wheels\n";
        fs::write(etc.path().join("pip.conf"), pip).unwrap();
        fs::write(
            etc.path().join(".npmrc"),
            "registry=https://npm.example/\n//npm.example/:_authToken=secret\n",
        )
        .unwrap();
        let home = etc.path().to_str().unwrap();
        let env = Environment::of(&[
            ("HOME", home),
            ("PIP_INDEX_URL", "https://env.example/simple"),
            ("API_KEY", "secret"),
        ]);

        let shared = Mirrors::read(&env, etc.path()).env;
        let expected = Environment::of(&[
            ("NPM_CONFIG_REGISTRY", "https://npm.example/"),
            ("PIP_INDEX_URL", "https://env.example/simple"),
            ("PIP_TRUSTED_HOST", "a"),
            ("UV_INDEX_URL", "https://env.example/simple"),
        ]);
        assert_eq!(shared, expected.0);
    }

    #[test]
    fn credentials_are_stripped_from_every_url() {
        let text = r#"https://u:p@a/x http://t@b,u:p/w@c:3128 "https://d/@scope/""#;
        let stripped = r#"https://a/x http://b,c:3128 "https://d/@scope/""#;
        assert_eq!(strip_credentials(text), stripped);
    }

    #[test]
    fn mirrors_on_the_hosts_loopback_are_renamed_and_noted() {
        let etc = tempfile::tempdir().unwrap();
        fs::create_dir_all(etc.path().join("apt/apt.conf.d")).unwrap();
        let apt = "// cache\r\nAcquire::http::Proxy \"http://127.0.0.1:3142\";\r\nAcquire::http::Proxy-Auto-Detect \"/x\";\r\n";
        fs::write(etc.path().join("apt/apt.conf.d/01proxy"), apt).unwrap();
        let env = Environment::of(&[
            ("HTTPS_PROXY", "http://localhost:localhost@localhost:3128"),
            (
                "PIP_EXTRA_INDEX_URL",
                "https://10.0.0.7/simple http://localhost/localhost/",
            ),
        ]);

        let mirrors = Mirrors::read(&env, etc.path());
        assert_eq!(
            mirrors.env["https_proxy"],
            "http://localhost:localhost@host.sandlot.internal:3128"
        );
        assert_eq!(
            mirrors.env["PIP_EXTRA_INDEX_URL"],
            "https://10.0.0.7/simple http://host.sandlot.internal/localhost/"
        );
        assert_eq!(mirrors.env["PIP_TRUSTED_HOST"], HOST_ALIAS_NAME);
        let apt = &mirrors.apt;
        assert!(
            apt.starts_with("Acquire::http::Proxy \"http://host.sandlot.internal:3142\";\n")
                && !apt.contains("Detect")
        );
        for endpoint in [
            "169.254.77.2:3128",
            "169.254.77.2:3142",
            "169.254.77.2:80",
            "10.0.0.7:443",
        ] {
            assert!(
                mirrors.endpoints.contains(&endpoint.parse().unwrap()),
                "{endpoint}"
            );
        }
    }
}
