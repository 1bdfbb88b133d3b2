//! Types generated from the wire definitions.
