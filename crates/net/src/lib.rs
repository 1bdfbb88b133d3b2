//! Egress policy, proxy, DNS and tunnels.
