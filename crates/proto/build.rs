//! Compiles every file under `proto/`. protox does the parsing, so no `protoc` is needed.

use std::error::Error;
use std::path::{Path, PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    let root = Path::new("../../proto").canonicalize()?;
    println!("cargo::rerun-if-changed=../../proto");
    let pattern = format!(
        "{}/**/*.proto",
        glob::Pattern::escape(&root.to_string_lossy())
    );
    let files = glob::glob(&pattern)?.collect::<Result<Vec<_>, _>>()?;

    let mut compiler = protox::Compiler::new([&root])?;
    compiler.include_imports(true).open_files(files)?;
    let out_dir = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(
        out_dir.join("descriptors.binpb"),
        compiler.encode_file_descriptor_set(),
    )?;

    let mut config = tonic_prost_build::Config::new();
    config.enable_type_names();
    tonic_prost_build::configure()
        .build_client(false)
        .build_server(false)
        .bytes(".")
        .btree_map(".")
        .include_file("packages.rs")
        .compile_fds_with_config(compiler.file_descriptor_set(), config)?;
    Ok(())
}
