//! The filesystem tool's argument.

#![no_main]

use sandlot_agent::tool::parse;
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|argument: &[u8]| {
    match parse(argument) {
        // The SDKs read a failure as one line of JSON.
        Err(error) => assert!(!serde_json::to_string(&error).unwrap().contains('\n')),
        Ok(_) => {
            let json: Value = serde_json::from_slice(argument).unwrap_or_default();
            let commands = json.as_object().into_iter().flat_map(|map| map.values());
            for path in commands.filter_map(|command| command["path"].as_str()) {
                assert!(path.starts_with('/') && !path.contains('\0'));
            }
        }
    }
});
