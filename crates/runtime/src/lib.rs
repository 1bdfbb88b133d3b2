//! A sandbox as a Rust value.
