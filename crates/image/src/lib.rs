//! The layer store, registries and the Dockerfile builder.
