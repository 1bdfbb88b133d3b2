//! The gRPC and HTTP adapters onto the core.
