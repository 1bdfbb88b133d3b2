//! A spec of the Container Device Interface, and the arguments of its hooks.

#![no_main]

use std::path::{Component, Path};

use sandlot_runtime::cdi::Spec;

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let Ok(spec) = Spec::parse(text) else { return };
    for edits in spec.names().filter_map(|name| spec.edits(&name)?.ok()) {
        let lent = edits.paths.iter().map(|lent| lent.target.as_path());
        let links = edits.links.iter().map(|(path, _)| Path::new(path));
        let folders = edits.library_folders.iter().map(Path::new);
        for path in lent.chain(links).chain(folders) {
            assert!(path.is_absolute());
            assert!(path.components().all(|part| part != Component::ParentDir));
        }
    }
});
