//! The static program that sets a container up and stays as its PID 1.
