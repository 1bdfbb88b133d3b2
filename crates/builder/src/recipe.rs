//! The recipes in `images/`, which say how to make a stand-in. `images/README.md` has the format.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::{Regex, RegexBuilder};
use sandlot_image::{Ref, RefKind, Reference, key_of};
use serde::{Deserialize, Serialize};

const FILES: [&str; 8] = [
    include_str!("../../../images/python.toml"),
    include_str!("../../../images/debian.toml"),
    include_str!("../../../images/busybox.toml"),
    include_str!("../../../images/node.toml"),
    include_str!("../../../images/uv.toml"),
    include_str!("../../../images/micromamba.toml"),
    include_str!("../../../images/standalone-python.toml"),
    include_str!("../../../images/docker.toml"),
];

static RECIPES: LazyLock<Vec<(Regex, Recipe)>> = LazyLock::new(|| {
    #[derive(Deserialize)]
    struct File {
        recipe: Vec<Recipe>,
    }
    let parse = |text| {
        toml::from_str::<File>(text)
            .expect("a test reads every recipe")
            .recipe
    };
    let compile = |recipe: Recipe| (whole(&recipe.matches), recipe);
    FILES.into_iter().flat_map(parse).map(compile).collect()
});

fn whole(pattern: &str) -> Regex {
    let built = RegexBuilder::new(&format!("^(?:{pattern})$"))
        .unicode(false)
        .build();
    built.expect("a test reads every recipe")
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Recipe {
    matches: String,
    same_as: Option<String>,
    caveat: Option<Caveat>,
    defaults: BTreeMap<String, String>,
    pub name: String,
    description: String,
    pub debian: Option<Debian>,
    pub conda: Option<Conda>,
    pub dockerfile: String,
    /// The name that was asked for.
    #[serde(skip)]
    pub wanted: String,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Caveat {
    matches: String,
    text: String,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Debian {
    pub suite: String,
    pub options: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Conda {
    pub packages: Vec<String>,
    pub prefix: String,
}

pub fn has_recipe(name: &str) -> bool {
    Recipe::find(name).is_some()
}

/// What the stand-in for an image's name is stored under, if it has a recipe.
pub fn stand_in_name(image: &str) -> Option<Ref> {
    let reference: Reference = image.parse().ok()?;
    Some(Recipe::find(&reference.to_string())?.stored_as())
}

impl Recipe {
    /// The first recipe that matches, with its `{{placeholders}}` filled in.
    pub fn find(wanted: &str) -> Option<Self> {
        let matching = |(pattern, recipe): &'static (Regex, Recipe)| {
            Some((pattern, pattern.captures(wanted)?, recipe.clone()))
        };
        let (pattern, captures, mut recipe) = RECIPES.iter().find_map(matching)?;
        if let Some(other) = &recipe.same_as {
            let wanted = wanted.to_owned();
            return Some(Self {
                wanted,
                ..Self::find(other)?
            });
        }
        recipe.caveat = recipe
            .caveat
            .filter(|it| whole(&it.matches).is_match(wanted));
        let mut values = std::mem::take(&mut recipe.defaults);
        for name in pattern.capture_names().flatten() {
            values.extend(
                captures
                    .name(name)
                    .map(|value| (name.into(), value.as_str().into())),
            );
        }
        let mut texts = vec![
            &mut recipe.name,
            &mut recipe.description,
            &mut recipe.dockerfile,
        ];
        if let Some(debian) = &mut recipe.debian {
            texts.push(&mut debian.suite);
            texts.extend(&mut debian.options);
        }
        texts.extend(
            recipe
                .conda
                .iter_mut()
                .flat_map(|conda| &mut conda.packages),
        );
        for text in texts {
            for (name, value) in &values {
                *text = text.replace(&format!("{{{{{name}}}}}"), value);
            }
        }
        recipe.wanted = wanted.to_owned();
        Some(recipe)
    }

    /// A changed recipe is built anew.
    pub fn stored_as(&self) -> Ref {
        let key = key_of(&(&self.debian, &self.conda, &self.dockerfile));
        RefKind::StandIn.named(format!("{} {key}", self.name))
    }

    pub fn sentence(&self) -> String {
        let caveat = self
            .caveat
            .as_ref()
            .map(|caveat| format!(" {}", caveat.text));
        format!(
            "{} is a stand-in, not the real image: {}.{}",
            self.wanted,
            self.description,
            caveat.unwrap_or_default()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_recipe_is_whole_and_serves_the_names_that_it_should() {
        let mut used = std::collections::HashSet::new();
        for (wanted, name) in [
            ("python:3.11.12-slim-bookworm", "python:3.11-slim-bookworm"),
            ("python:3.10-slim", "python:3.10-slim-bookworm"),
            ("python:3.14.2-slim-trixie", "python:3.14-slim-trixie"),
            ("python:3.12", "python:3.12-bookworm"),
            ("python:3-slim", "python:3.14-slim-bookworm"),
            ("python:latest", "python:3.14-bookworm"),
            ("debian:12-slim", "debian:bookworm-slim"),
            ("debian:trixie", "debian:trixie-slim"),
            ("debian:latest", "debian:bookworm-slim"),
            (
                "mambaorg/micromamba:2.1.1-debian12-slim",
                "mambaorg/micromamba:bookworm-slim",
            ),
            ("debian:13.0-slim", "debian:trixie-slim"),
            ("debian:11", "debian:bullseye-slim"),
            ("python:3.8-slim", "python:3.8-slim-bookworm"),
            ("python:3.9.19", "python:3.9-bookworm"),
            ("python:3.15-slim-trixie", "python:3.15-slim-trixie"),
            ("node:22", "node:22-bookworm"),
            ("node:20.11.1-trixie-slim", "node:20-trixie-slim"),
            ("busybox:1.36", "busybox:latest"),
            ("docker:28.3.3-dind", "docker:dind"),
            ("ghcr.io/astral-sh/uv:latest", "ghcr.io/astral-sh/uv:latest"),
            ("ghcr.io/astral-sh/uv:0.8.4", "ghcr.io/astral-sh/uv:0.8.4"),
            (
                "python-build-standalone.20230826.3.11.5-gnu",
                "standalone-python3:3.11",
            ),
            (
                "python-build-standalone.20241008.3.13.0-gnu",
                "standalone-python:3.13",
            ),
            (
                "python-build-standalone.20251209.3.14.2t-gnu",
                "standalone-python:3.14t",
            ),
        ] {
            let recipe = Recipe::find(wanted).unwrap();
            assert_eq!(recipe.name, name);
            assert!(!format!("{}{}", recipe.dockerfile, recipe.sentence()).contains("{{"));
            sandlot_dockerfile::parse(&recipe.dockerfile).unwrap();
            used.insert(recipe.matches);
        }
        assert_eq!(
            used.len(),
            RECIPES.iter().filter(|it| it.1.same_as.is_none()).count()
        );
    }

    #[test]
    fn a_tag_whose_real_image_is_on_another_debian_says_so() {
        let warns = |name| {
            Recipe::find(name)
                .unwrap()
                .sentence()
                .contains("The real image")
        };
        assert!(
            ["python:3.11-slim", "python:3.12", "debian:latest"]
                .into_iter()
                .all(warns)
        );
        assert!(
            !["python:3.11-slim-bookworm", "python:3.8", "debian:12"]
                .into_iter()
                .any(warns)
        );
    }

    #[test]
    fn other_versions_and_distributions_have_none() {
        for name in [
            "python:3.7-slim",
            "node:22-alpine",
            "python:3.12-alpine",
            "python:2",
            "ubuntu:24.04",
            "me/debian:12",
        ] {
            assert!(!has_recipe(name), "{name}");
        }
    }
}
