use futures::TryStreamExt;
use tempfile::TempDir;

use super::*;
use crate::model::{Outcome, Role};

const VERSION_1: &str = include_str!("../../../../tests/formats/version_1/state.sql");

/// A home with the one record of the frozen sample, and that record.
async fn migrated() -> (TempDir, Records, Record) {
    let home = tempfile::tempdir().unwrap();
    let old = Connection::open(home.path().join("state.db")).unwrap();
    old.execute_batch(VERSION_1).unwrap();
    drop(old);
    let records = Records::open(home.path()).await.unwrap().unwrap();
    let mut page = records.list(RecordFilter::default()).await.unwrap();
    (home, records, page.records.remove(0))
}

async fn add(records: &Records, model: &Record, number: u32, change: impl FnOnce(&mut Record)) {
    let mut record = Record {
        id: format!("sb-{number}").into(),
        created_at: number.into(),
        ..model.clone()
    };
    change(&mut record);
    records.save(record.into()).await.unwrap();
}

async fn ids(records: &Records, filter: RecordFilter) -> Vec<String> {
    let found = records.stream(filter).map_ok(|it| it.id.to_string());
    found.try_collect().await.unwrap()
}

async fn execute(records: &Records, sql: &'static str) {
    let done = records.reader.call(move |db| Ok(db.execute_batch(sql)?));
    done.await.unwrap();
}

#[tokio::test]
async fn a_record_of_version_1_is_whole_and_can_be_searched() {
    let (_home, records, record) = migrated().await;
    assert_eq!(record.definition.role, Role::User);
    assert_eq!(record.history.samples.len(), 1);
    let exec = &record.execs[0];
    assert_eq!(
        (exec.number, exec.outcome),
        (Some(1), Some(Outcome::Code(0)))
    );
    assert_eq!(record.history.failed_commands, 0);
    let filter = RecordFilter {
        app_name: Some("old-app".into()),
        tags: [("kind".into(), "kept".into())].into(),
        command: Some("ECHO HI".into()),
        state: Some("failed".into()),
        failed_only: true,
        ..RecordFilter::default()
    };
    assert_eq!(ids(&records, filter).await, [record.id.to_string()]);
}

#[tokio::test]
async fn a_search_finds_text_anywhere_and_takes_no_wildcards() {
    let (_home, records, model) = migrated().await;
    add(&records, &model, 1, |it| {
        it.labels.name = Some("a_b".into())
    })
    .await;
    add(&records, &model, 2, |it| {
        it.labels.name = Some("axb".into())
    })
    .await;
    add(&records, &model, 3, |it| {
        it.execs[0].argv.push("A_B".into())
    })
    .await;
    add(&records, &model, 4, |it| {
        it.definition.role = Role::BuildStep;
        it.definition.app_name = "a_b".into();
    })
    .await;
    let filter = RecordFilter {
        text: Some("a_b".into()),
        ..RecordFilter::default()
    };
    assert_eq!(ids(&records, filter.clone()).await, ["sb-3", "sb-1"]);
    let (state, count, failed) = ("failed".into(), 2, 2);
    let survey = records.survey(filter).await.unwrap();
    assert_eq!(
        survey.counts(),
        [&StateCount {
            state,
            count,
            failed,
            troubled: count,
        }]
    );
}

#[tokio::test]
async fn a_survey_picks_what_a_search_finds() {
    let (_home, records, model) = migrated().await;
    for number in 1..=64 {
        add(&records, &model, number, |_| ()).await;
    }
    let vary = "UPDATE records SET ended = number & 1, failed = (number & 2) > 0,
        denied = (number & 4) > 0, state = iif(number & 8, 'exited', 'timeout'),
        name = iif(number & 16, 'wanted', NULL)";
    execute(&records, vary).await;
    for choice in 0..128 {
        let has = |bit: u32| choice & (1 << bit) != 0;
        let filter = RecordFilter {
            text: Some("wanted".into()),
            running_only: has(0),
            ended_only: has(1),
            failed_only: has(2),
            troubled_only: has(3),
            state: has(4).then(|| "exited".into()),
            created_before: has(5).then_some(50.0),
            limit: has(6).then_some(3),
            ..RecordFilter::default()
        };
        let survey = records.survey(filter.clone()).await.unwrap();
        let counts = survey.counts().into_iter();
        let counts = counts.map(|it| (&*it.state, it.count, it.failed, it.troubled));
        assert!(counts.eq([("exited", 16, 8, 12), ("timeout", 16, 8, 12)]));
        let picked = ids(&records, survey.resolve(&filter)).await;
        assert_eq!(picked, ids(&records, filter).await);
    }
}

#[tokio::test]
async fn a_listing_goes_on_past_pages_of_damaged_records_which_are_then_pruned() {
    let (_home, records, model) = migrated().await;
    for number in 1..=2 * STREAMED_PAGE + 2 {
        add(&records, &model, number, |_| ()).await;
    }
    execute(
        &records,
        "UPDATE records SET body = '{', ended = 0 WHERE id != 'sb-1'",
    )
    .await;
    assert_eq!(ids(&records, RecordFilter::default()).await, ["sb-1"]);
    let left = records.reader.call(|db| {
        rows::prune(db, 0.0, 1000)?;
        let count = "SELECT (SELECT count(*) FROM records), count(*) FROM record_execs";
        Ok(db.query_row(count, [], |row| <(i64, i64)>::try_from(row))?)
    });
    assert_eq!(left.await.unwrap(), (1, 1));
}

#[tokio::test]
async fn pruning_takes_the_old_and_the_surplus_but_nothing_that_runs() {
    let (_home, records, model) = migrated().await;
    execute(&records, "DELETE FROM records").await;
    for number in 1..=6 {
        add(&records, &model, number, |_| ()).await;
    }
    execute(&records, "UPDATE records SET ended = 0 WHERE id = 'sb-1'").await;
    let left = async |oldest, count| {
        let pruned = records
            .reader
            .call(move |db| rows::prune(db, oldest, count));
        pruned.await.unwrap();
        ids(&records, RecordFilter::default())
            .await
            .concat()
            .replace("sb-", "")
    };
    assert_eq!(left(2.5, 100).await, "65431");
    assert_eq!(left(0.0, 2).await, "651");
}

#[tokio::test]
async fn the_oldest_output_makes_room_but_not_that_of_a_running_sandbox() {
    let (_home, records, model) = migrated().await;
    for number in 1..=4 {
        add(&records, &model, number, |it| {
            it.history.kept_output_bytes = 1 << 20
        })
        .await;
    }
    execute(&records, "UPDATE records SET ended = 0 WHERE id = 'sb-1'").await;
    let prune = || records.reader.call(|db| rows::prune_output(db, 5 << 19));
    assert_eq!(prune().await.unwrap(), [SandboxId::from("sb-2")]);
    assert!(prune().await.unwrap().is_empty());
}
