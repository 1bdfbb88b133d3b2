//! Builds the agent as a static program, for the library to embed.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const SOURCES: [&str; 5] = [
    "crates/agent",
    "crates/sys",
    "crates/tree",
    "Cargo.toml",
    "Cargo.lock",
];

fn main() {
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let workspace = PathBuf::from(variable("CARGO_MANIFEST_DIR")).join("../..");
    let (out, target) = (PathBuf::from(variable("OUT_DIR")), variable("TARGET"));
    let profile = match variable("PROFILE").as_str() {
        "release" => "agent",
        _ => "agent-dev",
    };
    for source in SOURCES {
        println!("cargo::rerun-if-changed=../../{source}");
    }

    // The outer cargo holds the lock on its own folder. Naming one lets several builds share it.
    let folder = env::var_os("SANDLOT_AGENT_TARGET_DIR").map_or(out.join("target"), PathBuf::from);
    let folder = workspace.join(folder);
    let status = Command::new(variable("CARGO"))
        .current_dir(&workspace)
        .args(["build", "--locked", "--package", "sandlot-agent"])
        // The outer cargo has made that check, or was told not to.
        .arg("--ignore-rust-version")
        // Without `--target` the flag below would reach procedural macros, which cannot be static.
        .args(["--profile", profile, "--target", &target])
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env("CARGO_TARGET_DIR", &folder)
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .env_remove("RUSTFLAGS")
        .env_remove("CLIPPY_ARGS")
        .status()
        .expect("running cargo");
    assert!(
        status.success(),
        "the agent did not build; it needs glibc's static archive (libc6-dev, or glibc-static)"
    );
    let built = folder.join(target).join(profile).join("sandlot-agent");
    std::fs::copy(built, out.join("agent")).expect("copying the agent");
}
