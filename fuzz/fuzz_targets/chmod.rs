//! The argument of `COPY --chmod`.

#![no_main]

use libfuzzer_sys::fuzz_target;
use sandlot_tree::ModeChange;

fuzz_target!(|input: (&str, u16, bool)| {
    let (text, mode, is_directory) = input;
    if let Ok(change) = text.parse::<ModeChange>() {
        assert!(change.apply(u32::from(mode) & 0o7777, is_directory) <= 0o7777);
    }
});
