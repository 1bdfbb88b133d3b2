//! Reads pip.conf and .npmrc.

/// The `(section, key, value)` of each setting. Keys are in lower case with `-` for `_`, and a
/// value's further lines are joined to it by spaces.
pub(super) fn settings(text: &str) -> Vec<(String, String, String)> {
    let mut settings: Vec<(String, String, String)> = Vec::new();
    let mut section = "";
    let mut key_indent = None;
    for line in text.trim_start_matches('\u{feff}').lines() {
        let (indent, line) = (line.len() - line.trim_start().len(), line.trim());
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        if key_indent.is_some_and(|key_indent| indent > key_indent)
            && let Some((_, _, value)) = settings.last_mut()
        {
            *value = format!("{value} {line}").trim_start().to_owned();
        } else if let Some(name) = line
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'))
        {
            (section, key_indent) = (name, None);
        } else if let Some((key, value)) = line.split_once(['=', ':']) {
            let key = key.trim().to_lowercase().replace('_', "-");
            settings.push((
                section.to_owned(),
                key,
                value.trim().trim_matches('"').to_owned(),
            ));
            key_indent = Some(indent);
        }
    }
    settings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_as_people_save_it_reads_like_a_clean_one() {
        let clean = "[global]\nindex-url=https://a/simple\ntrusted-host=a b\n";
        let saved = "\u{feff}# mirror\r\n[global]\r\n  Index_URL : https://a/simple \r\n\r\n  trusted-host =\r\n    a\r\n    ; old\r\n    b";
        assert_eq!(settings(saved), settings(clean));
        assert_eq!(
            settings(clean)[1],
            ("global".into(), "trusted-host".into(), "a b".into())
        );
    }
}
