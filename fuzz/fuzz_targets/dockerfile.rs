//! The Dockerfile reader: directives, continuations, heredocs and options.

#![no_main]

use sandlot_dockerfile::{parse, split_words};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let parsed = parse(text);
    if !text.contains('\r') {
        let from_windows = parse(&format!("\u{feff}{}", text.replace('\n', "\r\n")));
        assert_eq!(format!("{parsed:?}"), format!("{from_windows:?}"));
    }
    let Ok(dockerfile) = parsed else { return };
    for step in dockerfile.stages.iter().flat_map(|stage| &stage.steps) {
        // The builder cuts the markers out, last first.
        let mut arguments = step.arguments.clone();
        for heredoc in step.heredocs.iter().rev() {
            assert!(arguments[heredoc.marker.clone()].starts_with("<<"));
            arguments.replace_range(heredoc.marker.clone(), " ");
        }
        let visible = |text: &str| text.split_whitespace().collect::<String>();
        let words: String = split_words(&arguments, dockerfile.escape).collect();
        assert_eq!(visible(&words), visible(&arguments));
    }
});
