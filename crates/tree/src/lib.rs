//! Work on file trees whose owners are a sandbox's ids.
