//! Safe wrappers over system calls.
