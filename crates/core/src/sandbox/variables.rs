//! The environment that a container's processes start with.

use sandlot_parity::Difference;
use sandlot_runtime::DEFAULT_PATH;

use crate::ids::SandboxId;
use crate::model::Role;
use crate::secrets::Values;

/// Where `add_local_python_source` and the SDK's own mount put modules.
const PYTHON_PATH: &str = "/pkg/:/root/";
const THREAD_VARIABLES: [&str; 6] = [
    "BLIS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "ORT_INTER_OP_NUM_THREADS",
    "ORT_INTRA_OP_NUM_THREADS",
];

/// What Modal sets in a container, whatever its image.
pub(super) struct Platform<'a> {
    pub sandbox_id: &'a SandboxId,
    pub role: &'a Role,
    /// The cores that it reserves, unless it asked for no thread variables.
    pub cores: Option<f64>,
    pub strict: bool,
}

impl Platform<'_> {
    /// `given` is what the user and the network set. It also says if Modal would have set another value.
    pub fn environment(
        &self,
        image_id: &str,
        mut env: Values,
        given: Values,
    ) -> (Values, Option<Difference>) {
        match self.role {
            // The builder has worked its variables out, and they win over the network's.
            Role::BuildStep => return (given.into_iter().chain(env).collect(), None),
            Role::Shell => return (with_defaults(env), None),
            _ => {}
        }
        let mut difference = None;
        for (name, value) in self.overriding() {
            let is_overridden = env.get(name).is_some_and(|own| *own != value);
            if is_overridden && !self.strict {
                let is_in_effect = !given.contains_key(name);
                difference =
                    difference.or(is_in_effect.then_some(Difference::ImageVariableOverridden));
            } else if self.strict || name != "PYTHONHASHSEED" {
                env.insert(name.to_owned(), value);
            }
        }
        env.extend(given);
        let mut env = with_defaults(env);
        let reserved = [
            ("MODAL_SANDBOX_ID", &**self.sandbox_id),
            ("MODAL_TASK_ID", &self.sandbox_id.task_id()),
            ("MODAL_IMAGE_ID", image_id),
            ("MODAL_REGION", "local"),
            ("MODAL_CLOUD_PROVIDER", "CLOUD_PROVIDER_UNSPECIFIED"),
        ];
        env.extend(reserved.map(|(name, value)| (name.to_owned(), value.to_owned())));
        if self.role.function_id().is_some() {
            env.remove("MODAL_SANDBOX_ID");
        }
        (env, difference)
    }

    /// On Modal these win over the image's values, though not over the user's.
    fn overriding(&self) -> impl Iterator<Item = (&'static str, String)> {
        let threads = self.cores.map(|cores| cores.ceil().max(1.0).to_string());
        let threads = THREAD_VARIABLES
            .into_iter()
            .filter_map(move |name| Some((name, threads.clone()?)));
        let python = [("PYTHONPATH", PYTHON_PATH), ("PYTHONHASHSEED", "0")];
        threads.chain(python.map(|(name, value)| (name, value.to_owned())))
    }
}

/// What goes over the environment of the SDK's entrypoint.
///
/// It has the secrets again, since in a build step the image's variables would otherwise win.
pub(super) fn for_entrypoint(image: &Values, network: &Values, secrets: &Values) -> Values {
    let all = [image, network, secrets]
        .into_iter()
        .flat_map(Values::clone);
    let lists = extended_lists(&all.collect());
    secrets.clone().into_iter().chain(lists).collect()
}

/// The variables that are lists, with what the entrypoint needs put before what the user gave.
fn extended_lists(given: &Values) -> Values {
    let proxy_exemptions = given.get("no_proxy").or(given.get("NO_PROXY"));
    let lists = [
        ("PYTHONPATH", PYTHON_PATH, ":", given.get("PYTHONPATH")),
        ("no_proxy", "127.0.0.1", ",", proxy_exemptions),
    ];
    let has_proxy = given
        .keys()
        .any(|name| name.to_ascii_lowercase().ends_with("_proxy"));
    let mut extended = Values::new();
    for (name, own, separator, before) in lists {
        let list = match before.map(String::as_str) {
            _ if name == "no_proxy" && !has_proxy => continue,
            // It means every host only while it stands alone.
            Some("*") => continue,
            None | Some("") => own.to_owned(),
            Some(before) => [own, before].join(separator),
        };
        extended.insert(name.to_owned(), list);
    }
    extended
}

fn with_defaults(mut env: Values) -> Values {
    for (name, value) in [("PATH", DEFAULT_PATH), ("HOME", "/root")] {
        env.entry(name.to_owned())
            .or_insert_with(|| value.to_owned());
    }
    env
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The value of `name` and whether it differs on Modal, given the image's value and the user's.
    fn outcome(
        strict: bool,
        name: &str,
        image: Option<&str>,
        user: Option<&str>,
    ) -> (String, bool) {
        let platform = Platform {
            sandbox_id: &"sb-1".into(),
            role: &Role::User,
            cores: Some(2.5),
            strict,
        };
        let set = |value: Option<&str>| Values::from_iter(value.map(|it| (name.into(), it.into())));
        let (mut env, difference) = platform.environment("im-1", set(image), set(user));
        (env.remove(name).unwrap_or_default(), difference.is_some())
    }

    #[test]
    fn the_user_wins_always_and_the_image_only_by_default() {
        let modals = THREAD_VARIABLES.map(|name| (name, "3")).into_iter();
        for (name, modals) in modals.chain([("PYTHONPATH", PYTHON_PATH), ("PYTHONHASHSEED", "0")]) {
            let unset = if name == "PYTHONHASHSEED" { "" } else { modals };
            assert_eq!(outcome(false, name, None, None), (unset.into(), false));
            assert_eq!(outcome(false, name, Some("7"), None), ("7".into(), true));
            assert_eq!(
                outcome(false, name, Some(modals), None),
                (modals.into(), false)
            );
            assert_eq!(outcome(true, name, Some("7"), None), (modals.into(), false));
            for strict in [false, true] {
                assert_eq!(
                    outcome(strict, name, Some("7"), Some("9")),
                    ("9".into(), false)
                );
            }
        }
    }

    #[test]
    fn the_entrypoint_gets_the_secrets_and_its_own_entries_first_in_each_list() {
        let values = |pairs: &[(&str, &str)]| {
            Values::from_iter(
                pairs
                    .iter()
                    .map(|&(name, value)| (name.into(), value.into())),
            )
        };
        let image = values(&[("PYTHONPATH", "/image"), ("NO_PROXY", "a"), ("KEY", "old")]);
        let network = values(&[("NO_PROXY", "b")]);
        let secrets = values(&[("PYTHONPATH", "/own"), ("KEY", "new")]);
        let expected = values(&[
            ("KEY", "new"),
            ("PYTHONPATH", "/pkg/:/root/:/own"),
            ("no_proxy", "127.0.0.1,b"),
        ]);
        assert_eq!(for_entrypoint(&image, &network, &secrets), expected);
    }

    #[test]
    fn nobody_can_replace_a_reserved_variable() {
        let (value, _) = outcome(false, "MODAL_TASK_ID", Some("a"), Some("b"));
        assert_eq!(value, "ta-1");
    }
}
