use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn steps(text: &str) -> Vec<Instruction> {
    parse(text).unwrap().stages.remove(0).steps
}

fn expand(text: &str, quoting: Quoting) -> Result<String> {
    let variable = |name: &str| match name {
        "A" => Some("a b".to_owned()),
        "EMPTY" => Some(String::new()),
        "FILE" => Some("x.tar.gz".to_owned()),
        "HUGE" => Some("h".repeat(3 << 20)),
        _ => None,
    };
    let expander = Expander {
        escape: '\\',
        budget: &Budget::default(),
        variable: &variable,
    };
    expander.expand(text, quoting)
}

#[test]
fn a_file_as_editors_save_it_reads_like_a_clean_one() {
    let clean = "FROM x\nRUN a \\\n# why\n\n  b\nCOPY --chmod=755 <<E /f\nbody\nE\n";
    let expected = steps(clean);
    assert_eq!(expected[0].arguments, "a   b");
    for variant in [
        clean.replace('\n', "\r\n"),
        format!("\u{feff}{clean}"),
        format!("\n  \n{}\n\n", clean.replace("a \\", "a \\ \t")),
        clean.trim_end().to_owned(),
        format!("# escape=`\n{}", clean.replace('\\', "`")),
    ] {
        assert_eq!(steps(&variant), expected, "{variant:?}");
    }
    assert_eq!(steps("from x\n  rUn\tls")[0].keyword, Keyword::Run);
}

#[test]
fn heredocs_are_found_where_a_shell_finds_them() {
    let step = &steps("FROM x\nRUN cat <<A > f && python3 - <<-'B'\n# kept\\\nA\n\tx\n\tB\n")[0];
    let bodies: Vec<_> = step
        .heredocs
        .iter()
        .map(|h| (&*h.body, h.expands))
        .collect();
    assert_eq!(bodies, [("# kept\\\n", true), ("x\n", false)]);
    for command in [
        "echo '<<A'",
        "echo \"<<A\"",
        "cat <<<A",
        "echo $((1 << A))",
        "ls # <<A",
    ] {
        assert_eq!(steps(&format!("FROM x\nRUN {command}"))[0].heredocs, []);
    }
}

#[test]
fn errors_name_the_line_and_the_cause() {
    for (text, message) in [
        (
            "FROM x\nRUN a\nb",
            "line 3 of the Dockerfile: \"b\" is not an instruction",
        ),
        ("RUN a", "only ARG may come before FROM"),
        ("# nothing", "no FROM line"),
        ("FROM x\nRUN <<E\na", "no line \"E\" to end it"),
        ("FROM x\nCOPY --form=a b c", "no option \"--form=a\""),
        ("FROM x\nWORKDIR", "needs an argument"),
        ("FROM a AS b\0", "holds a NUL"),
        ("FROM\u{a0}a", "no-break spaces"),
        (&"#".repeat(MAX_BYTES + 1), "limit of 4 MiB"),
        (
            &"FROM x\n".repeat(10_001),
            "line 10001 of the Dockerfile: there are more than the limit",
        ),
    ] {
        let error = parse(text).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn words_expand_as_in_docker() {
    for (text, expected) in [
        ("$A-${A}-$NONE-$", "a b-a b--$"),
        (r#"'$A' "$A" \$A "\$A" "\n""#, r"$A a b $A $A \n"),
        ("${NONE:-x}${EMPTY:-y}${EMPTY-z}${A:+w}${NONE+v}", "xyw"),
        ("${NONE:-${FILE}}", "x.tar.gz"),
        (
            "${FILE#*.} ${FILE##*.} ${FILE%.*} ${FILE%%.*}",
            "tar.gz gz x.tar x",
        ),
        (
            "${FILE/./-} ${FILE//./-} ${FILE/x}",
            "x-tar.gz x-tar-gz .tar.gz",
        ),
    ] {
        assert_eq!(expand(text, Quoting::Word).unwrap(), expected);
    }
    assert_eq!(
        expand("'/x:$A:${A}:$NONE'", Quoting::EnvValue).unwrap(),
        "/x:a b:a b:$NONE"
    );
    assert_eq!(
        expand("'$A' \\$A \\n", Quoting::Heredoc).unwrap(),
        "'a b' $A \\n"
    );
}

#[test]
fn bad_or_runaway_expansions_are_refused() {
    for (text, message) in [
        ("${A", "not supported"),
        ("'a", "closing ' is missing"),
        ("${NONE:?give it}", "NONE is not set: give it"),
        ("$HUGE$HUGE", "limit of 4 MiB"),
        ("${FILE//?/$HUGE}", "limit of 4 MiB"),
        (&"${HUGE+}".repeat(22), "limit of 64 MiB"),
        (&"$NONE".repeat(65_537), "limit of 64 MiB"),
        (
            &format!("${{A#{}}}", "?".repeat(1000)),
            "pattern is too long",
        ),
        (&"${A:-".repeat(40), "more than 32 deep"),
    ] {
        let error = expand(text, Quoting::Word).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn line_endings_never_change_the_outcome(
        text in "(RUN |COPY |--from=|<<|-|E|é|'|\"|\\\\|#| |\t|\n|\\(\\(){0,24}",
    ) {
        let text = format!("FROM x\n{text}");
        let outcome = |text: &str| parse(text).map(|mut d| d.stages.remove(0).steps).ok();
        prop_assert_eq!(outcome(&text), outcome(&text.replace('\n', "\r\n")));
    }

    #[test]
    fn a_value_that_the_sdk_quoted_comes_back_whole(value in "[ -~é]{0,20}") {
        let quoted = format!("'{}'", value.replace('\'', r#"'"'"'"#));
        prop_assert_eq!(split_words(&quoted, '\\').count(), 1);
        prop_assert_eq!(expand(&quoted, Quoting::Word).unwrap(), value);
    }
}
