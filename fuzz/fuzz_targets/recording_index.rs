//! An index file of a recording, which may come from anyone.

#![no_main]

use sandlot_recording::{Index, Secrets, parse_index};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(exchanges) = parse_index(bytes) else {
        return;
    };
    let mut index = Index::default();
    index.extend(exchanges.clone());
    for exchange in exchanges {
        let line = serde_json::to_vec(&exchange).unwrap();
        if line.len() <= 1 << 20 {
            let alone = std::slice::from_ref(&exchange);
            assert_eq!(parse_index(&line[..]).unwrap(), alone);
        }
        let (mut request, headers) = (exchange.request, exchange.response.headers);
        assert_eq!(
            Secrets::default().restore_headers(&headers).len(),
            headers.len()
        );
        assert!(index.answer(&request).is_ok());
        request.url.pop();
        let _ = index.answer(&request);
    }
});
