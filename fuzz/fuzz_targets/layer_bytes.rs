//! Layer unpacking, on raw bytes: headers, PAX records and sparse maps.

#![no_main]

use sandlot_tree::Dialect;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // A block whose checksum is blank gets the right one, which mutation would never find.
    let mut archive = bytes.to_vec();
    for block in archive.chunks_exact_mut(512) {
        if block[148] == 0 && block[0] != 0 {
            let mut header = tar::Header::from_byte_slice(block).clone();
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
    }
    sandlot_fuzz::unpack_copy(&archive);
    for dialect in [Dialect::Oci, Dialect::Native] {
        sandlot_fuzz::unpack_stack(std::slice::from_ref(&archive), dialect);
    }
});
