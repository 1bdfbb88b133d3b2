//! Apps, sandboxes, output, volumes, secrets, faults and records.
