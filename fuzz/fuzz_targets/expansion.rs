//! Quotes, escapes and variables.

#![no_main]

use sandlot_dockerfile::{Budget, Expander, MAX_BYTES, Quoting};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (text, value) = text.split_once('\0').unwrap_or((text, "a/b.é"));
    for escape in ['\\', '`'] {
        let expander = Expander {
            escape,
            budget: &Budget::default(),
            variable: &|name| (name.len() % 2 == 1).then(|| value.to_owned()),
        };
        for quoting in [Quoting::Word, Quoting::EnvValue, Quoting::Heredoc] {
            if let Ok(expanded) = expander.expand(text, quoting) {
                assert!(expanded.len() <= MAX_BYTES);
            }
        }
        let budget = &Budget::default();
        let expander = Expander { budget, ..expander };
        // A value is never read as syntax, and any text can be escaped.
        assert_eq!(expander.expand("${A}", Quoting::Word).unwrap(), value);
        let escaped: String = text.chars().flat_map(|c| [escape, c]).collect();
        assert_eq!(expander.expand(&escaped, Quoting::Word).unwrap(), text);
    }
});
