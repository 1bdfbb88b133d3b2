//! Layer unpacking, on well-formed archives whose few names collide in every way.

#![no_main]

use sandlot_tree::Dialect;
use tar::EntryType::{Char, Directory, Fifo, Link, Regular, Symlink};

/// No path of these climbs past the scratch folder's `victim`, or starts at the host's root.
const PARTS: [&str; 8] = [
    "a",
    "b",
    "c",
    ".",
    ".wh.a",
    ".wh.b",
    ".wh..wh..opq",
    "victim",
];
const STARTS: [&str; 4] = ["", "./", "../", "../../"];

fn path(start: u8, parts: u8) -> String {
    let part = |shift: u8| PARTS[usize::from(parts >> shift & 7)];
    let depth = usize::from(parts >> 6).clamp(1, 3);
    let parts = [part(3), part(0), PARTS[usize::from(start >> 2 & 7)]];
    STARTS[usize::from(start & 3)].to_owned() + &parts[..depth].join("/")
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let archive = |members: &[u8]| {
        let mut tar = tar::Builder::new(Vec::new());
        for &[kind, start, parts, link_start, link_parts] in members.as_chunks().0 {
            let mut header = tar::Header::new_gnu();
            let name = path(start, parts);
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            let kinds = [Regular, Directory, Symlink, Link, Fifo, Char];
            header.set_entry_type(kinds[usize::from(kind) % kinds.len()]);
            header
                .set_link_name_literal(path(link_start, link_parts))
                .unwrap();
            header.set_mode(0o755);
            header.set_size(0);
            header.set_cksum();
            tar.append(&header, &[][..]).unwrap();
        }
        tar.into_inner().unwrap()
    };
    let archives: Vec<_> = bytes
        .split(|&byte| byte == 0xff)
        .take(4)
        .map(archive)
        .collect();
    sandlot_fuzz::unpack_stack(&archives, Dialect::Oci);
});
