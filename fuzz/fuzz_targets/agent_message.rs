//! The messages between the daemon and a container's init, which the workload may have subverted.

#![no_main]

use sandlot_agent::channel::decode;
use sandlot_agent::gvisor::Notice;
use sandlot_agent::protocol::{Event, Progress, Request};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// What is accepted means the same when it is sent on.
fn check<T: Serialize + DeserializeOwned>(packet: &[u8]) {
    if let Ok(message) = decode::<T>(packet, &mut Vec::new()) {
        let json = serde_json::to_string(&message).unwrap();
        let again: T = serde_json::from_str(&json).unwrap();
        assert_eq!(serde_json::to_string(&again).unwrap(), json);
    }
}

libfuzzer_sys::fuzz_target!(|packet: &[u8]| {
    check::<Progress>(packet);
    check::<Event>(packet);
    check::<Notice>(packet);
    check::<Request>(packet);
});
