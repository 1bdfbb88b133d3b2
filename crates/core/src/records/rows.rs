//! From records to rows and back.

use rusqlite::{Connection, OptionalExtension, Params, params};

use super::filter::tag_line;
use crate::Result;
use crate::clock::unix_time;
use crate::ids::SandboxId;
use crate::record::{ProcessRecord, Record, Sample};

/// What has changed in a record since its last save.
pub(crate) struct Update {
    /// Without its execs and samples.
    pub record: Record,
    /// The execs that are new or have changed, by their position among all, from 1.
    pub execs: Vec<(u64, ProcessRecord)>,
    /// The execs before this position are dropped.
    pub first_exec: u64,
    pub new_samples: Vec<Sample>,
    /// The times of the samples that made room for them.
    pub dropped_samples: Vec<f64>,
}

/// A whole record, for a store that does not have it.
impl From<Record> for Update {
    fn from(mut record: Record) -> Self {
        Self {
            execs: (1..).zip(std::mem::take(&mut record.execs)).collect(),
            first_exec: 1,
            new_samples: std::mem::take(&mut record.history.samples),
            dropped_samples: Vec::new(),
            record,
        }
    }
}

pub(super) fn write(db: &Connection, update: &Update) -> Result<()> {
    let number = write_record(db, &update.record)?;
    write_command(db, number, 0, &update.record.main)?;
    for (position, exec) in &update.execs {
        let position = position.cast_signed();
        write_exec(db, number, position, exec)?;
        if exec.number.is_some() {
            write_command(db, number, position, exec)?;
        }
    }
    if update.first_exec > 1 {
        for table in ["record_execs", "record_commands"] {
            let old =
                format!("DELETE FROM {table} WHERE record = ?1 AND position BETWEEN 1 AND ?2 - 1");
            db.prepare_cached(&old)?
                .execute([number, update.first_exec.cast_signed()])?;
        }
    }
    for sample in &update.new_samples {
        let memory = sample.memory_bytes.cast_signed();
        db.prepare_cached("INSERT OR IGNORE INTO record_samples VALUES (?1, ?2, ?3, ?4)")?
            .execute(params![number, sample.at, memory, sample.cpu_seconds])?;
    }
    for at in &update.dropped_samples {
        db.prepare_cached("DELETE FROM record_samples WHERE record = ?1 AND at = ?2")?
            .execute(params![number, at])?;
    }
    Ok(())
}

/// Returns the row's number.
fn write_record(db: &Connection, record: &Record) -> Result<i64> {
    let (definition, labels) = (&record.definition, &record.labels);
    let tags = labels
        .tags
        .iter()
        .map(|(name, value)| tag_line(name, value));
    let mut upsert = db.prepare_cached(
        "INSERT INTO records VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16)
         ON CONFLICT (id) DO UPDATE SET
             name = ?8, tags = ?9, state = ?10, ended = ?11, failed = ?12, denied = ?13, raised = ?14,
             output_bytes = ?15, body = ?16
         RETURNING number",
    )?;
    let values = params![
        &*record.id,
        record.daemon,
        record.created_at,
        definition.role.name(),
        definition.parent.as_ref().map(|parent| &*parent.sandbox_id),
        &*definition.app_id,
        definition.app_name,
        labels.name,
        tags.collect::<String>(),
        record.state(),
        record.status.result().is_some(),
        record.has_failed(),
        record.history.connections.iter().any(|it| !it.allowed),
        record.history.raised_inputs > 0,
        record.history.kept_output_bytes.cast_signed(),
        serde_json::to_string(record)?
    ];
    Ok(upsert.query_row(values, |row| row.get(0))?)
}

fn write_exec(db: &Connection, number: i64, position: i64, exec: &ProcessRecord) -> Result<()> {
    db.prepare_cached("INSERT OR REPLACE INTO record_execs VALUES (?1, ?2, ?3)")?
        .execute(params![number, position, serde_json::to_string(exec)?])?;
    Ok(())
}

fn write_command(db: &Connection, number: i64, position: i64, exec: &ProcessRecord) -> Result<()> {
    db.prepare_cached("INSERT OR IGNORE INTO record_commands VALUES (?1, ?2, substr(?3, 1, 256))")?
        .execute(params![number, position, exec.argv.join(" ")])?;
    Ok(())
}

#[derive(Default)]
pub(super) struct Selected {
    pub records: Vec<Record>,
    /// With the damaged ones, so that a listing goes on past any number of those.
    pub rows: u32,
    pub last_created_at: Option<f64>,
}

/// Records are history, so a damaged one must not stop a daemon or hide the others.
pub(super) fn select(db: &Connection, clause: &str, values: impl Params) -> Result<Selected> {
    let query = format!("SELECT number, id, created_at FROM records WHERE {clause}");
    let found: Vec<(i64, String, f64)> = db
        .prepare_cached(&query)?
        .query_map(values, |row| row.try_into())?
        .collect::<Result<_, _>>()?;
    let mut selected = Selected::default();
    for (number, id, created_at) in found {
        (selected.rows, selected.last_created_at) = (selected.rows + 1, Some(created_at));
        match read(db, number)? {
            Some(Ok(record)) => selected.records.push(record),
            Some(Err(damage)) => {
                tracing::warn!("skipping the damaged record of {id}: {damage}");
                let mark = "UPDATE records SET state = 'damaged', ended = 1 WHERE number = ?1";
                db.execute(mark, [number])?;
            }
            // Another daemon has just pruned it.
            None => {}
        }
    }
    Ok(selected)
}

fn read(db: &Connection, number: i64) -> Result<Option<serde_json::Result<Record>>> {
    let body: Option<Vec<u8>> = db
        .prepare_cached("SELECT CAST(body AS BLOB) FROM records WHERE number = ?1")?
        .query_row([number], |row| row.get(0))
        .optional()?;
    let execs: Vec<Vec<u8>> = db
        .prepare_cached(
            "SELECT CAST(body AS BLOB) FROM record_execs WHERE record = ?1 ORDER BY position",
        )?
        .query_map([number], |row| row.get(0))?
        .collect::<Result<_, _>>()?;
    let samples = db
        .prepare_cached("SELECT at, memory_bytes, cpu_seconds FROM record_samples WHERE record = ?1 ORDER BY at")?
        .query_map([number], |row| {
            let (at, memory, cpu_seconds): (_, i64, _) = row.try_into()?;
            Ok(Sample {
                at,
                memory_bytes: memory.cast_unsigned(),
                cpu_seconds,
            })
        })?
        .filter_map(Result::ok)
        .collect();
    Ok(body.map(|body| {
        let mut record: Record = serde_json::from_slice(&body)?;
        let execs = execs.iter().map(|exec| serde_json::from_slice(exec));
        record.execs = execs.collect::<Result<_, _>>()?;
        record.history.samples = samples;
        Ok(record)
    }))
}

pub(super) fn mark_seen(db: &Connection, daemon: &str) -> Result<()> {
    db.prepare_cached("INSERT OR REPLACE INTO daemons_seen VALUES (?1, ?2)")?
        .execute(params![daemon, unix_time()])?;
    Ok(())
}

pub(super) fn daemons_with_running(db: &Connection) -> Result<Vec<String>> {
    let query = "SELECT DISTINCT daemon FROM records INDEXED BY records_running WHERE NOT ended";
    let mut query = db.prepare_cached(query)?;
    let daemons = query.query_map([], |row| row.get(0))?;
    Ok(daemons.collect::<Result<_, _>>()?)
}

pub(super) fn close_orphans(db: &Connection, daemon: &str) -> Result<()> {
    let seen = "SELECT at FROM daemons_seen WHERE daemon = ?1";
    let seen = db.query_row(seen, [daemon], |row| row.get(0)).optional()?;
    for mut record in select(db, "daemon = ?1 AND NOT ended", [daemon])?.records {
        let samples = std::mem::take(&mut record.history.samples);
        let times = samples.iter().map(|sample| sample.at).chain(seen);
        let execs = record.execs.iter();
        let times = times.chain(execs.map(|exec| exec.finished_at.unwrap_or(exec.received_at)));
        record.orphan(times.fold(0.0, f64::max));
        let execs = std::mem::take(&mut record.execs);
        let number = write_record(db, &record)?;
        let positions: Vec<i64> = db
            .prepare_cached(
                "SELECT position FROM record_execs WHERE record = ?1 ORDER BY position",
            )?
            .query_map([number], |row| row.get(0))?
            .collect::<Result<_, _>>()?;
        for (position, exec) in positions.into_iter().zip(&execs) {
            write_exec(db, number, position, exec)?;
        }
    }
    Ok(())
}

/// Drops the damaged records, and the ended ones that are older than `oldest` or past `count`.
/// Returns their ids.
pub(super) fn prune(db: &Connection, oldest: f64, count: i64) -> Result<Vec<SandboxId>> {
    let delete = |condition| format!("DELETE FROM records WHERE {condition} RETURNING id");
    let mut dropped = ids(db, &delete("state = 'damaged'"), [])?;
    for id in &dropped {
        tracing::warn!("dropping the damaged record of {id}");
    }
    dropped.extend(ids(db, &delete("created_at < ?1 AND ended"), [oldest])?);
    let surplus = delete("number <= (SELECT max(number) FROM records) - ?1 AND ended");
    dropped.extend(ids(db, &surplus, [count])?);
    db.execute("DELETE FROM daemons_seen WHERE at < ?1", [oldest])?;
    Ok(dropped)
}

/// Gives up the output of the oldest ended sandboxes, until that of all fits in `most` bytes.
/// Returns their ids.
pub(super) fn prune_output(db: &Connection, most: i64) -> Result<Vec<SandboxId>> {
    // A folder and a file take two blocks, however little they hold.
    let oldest = "
        UPDATE records SET output_bytes = 0 WHERE number IN (
            SELECT number FROM (
                SELECT number, ended, sum(output_bytes + 8192) OVER (ORDER BY created_at DESC) AS total
                FROM records INDEXED BY records_with_output WHERE output_bytes > 0)
            WHERE ended AND total > ?1)
        RETURNING id";
    ids(db, oldest, [most])
}

fn ids(db: &Connection, query: &str, values: impl Params) -> Result<Vec<SandboxId>> {
    let mut query = db.prepare(query)?;
    let ids = query.query_map(values, |row| row.get::<_, String>(0).map(SandboxId::from))?;
    Ok(ids.collect::<Result<_, _>>()?)
}
