use super::*;

fn loaded(text: &str) -> Faults {
    let faults = Faults::default();
    faults.load(text).unwrap();
    faults
}

fn failures(text: &str) -> Vec<bool> {
    let faults = loaded(text);
    (0..200)
        .map(|_| {
            faults
                .fail_call(Operation::Exec, &Target::default())
                .is_err()
        })
        .collect()
}

#[test]
fn a_seed_gives_the_same_draws_and_another_gives_others() {
    let with_seed = |seed| {
        failures(&format!(
            "seed={seed}\n[[rule]]\ncall='exec'\nerror='internal'\nprobability=0.3"
        ))
    };
    assert_eq!(with_seed(7), with_seed(7));
    assert_ne!(with_seed(7), with_seed(8));
    assert!((40..80).contains(&with_seed(7).iter().filter(|failed| **failed).count()));
}

#[test]
fn a_counted_rule_runs_out() {
    assert_eq!(
        failures("[[rule]]\ncall='exec'\nerror='internal'\ntimes=2")[..4],
        [true, true, false, false]
    );
}

#[test]
fn nth_picks_one_occasion() {
    let failed = failures("[[rule]]\ncall='exec'\nerror='internal'\nnth=3");
    assert_eq!(
        failed.iter().position(|it| *it),
        failed.iter().rposition(|it| *it)
    );
    assert!(failed[2]);
}

#[test]
fn all_parts_of_a_match_must_hold() {
    let faults = loaded("[[rule]]\nmatch={app='ci-*',tags={kind='fl*'}}\nterminate='preempted'");
    let ends = |app: &str, kind: &str| {
        let labels = Labels {
            name: None,
            tags: [("kind".into(), kind.into())].into(),
        };
        faults
            .at_create(
                &Target {
                    app: Some(app.into()),
                    labels,
                    number: None,
                },
                None,
            )
            .ending
            .is_some()
    };
    assert_eq!(
        [
            ends("ci-1", "flaky"),
            ends("dev", "flaky"),
            ends("ci-1", "sound")
        ],
        [true, false, false]
    );
}

#[test]
fn the_tightest_limit_and_the_earliest_ending_win() {
    let faults = loaded(
        "[[rule]]\nlimits={memory='2MiB',cpu=0.5}\nterminate='preempted'\nafter='9s'\n\
             [[rule]]\nlimits={memory='1MiB'}\nterminate='spend_limit'\nafter='3s'",
    );
    let plan = faults.at_create(&Target::default(), None);
    assert_eq!(
        plan.limits,
        Imposed {
            memory: Some(1 << 20),
            cpu: Some(0.5),
            timeout: None
        }
    );
    assert_eq!(
        plan.ending,
        Some((Duration::from_secs(3), Reason::SpendLimit))
    );
}
