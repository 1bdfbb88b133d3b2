//! Real local sandboxes for unmodified Modal SDKs.

fn main() {}
