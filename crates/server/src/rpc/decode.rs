//! From the parts that many requests share to the core's values.

use std::collections::BTreeMap;
use std::time::Duration;

use prost_types::Timestamp;
use sandlot_core::model::Resources;
use sandlot_core::sandbox::Terminal;
use sandlot_core::secrets::Source;
use sandlot_core::store::{Creation, Page};
use sandlot_core::tags::Tags;
use sandlot_core::volumes::VolumeMount;
use sandlot_proto::client::{self, ObjectCreationType, secret_source};
use sandlot_runtime::TerminalSize;

const LONGEST_POLL: Duration = Duration::from_secs(86_400);

/// The `timeout` of a long poll. Zero, or anything senseless, means to answer now.
pub(crate) fn poll_time(seconds: f32) -> Duration {
    Duration::from_secs_f32(seconds.max(0.0).min(LONGEST_POLL.as_secs_f32()))
}

/// What `news` gives within a long poll's time.
pub(crate) async fn within<T>(seconds: f32, news: impl Future<Output = T>) -> Option<T> {
    match poll_time(seconds) {
        Duration::ZERO => futures::FutureExt::now_or_never(tokio::task::unconstrained(news)),
        time => tokio::time::timeout(time, news).await.ok(),
    }
}

/// Zero means none.
pub(crate) fn seconds(count: u32) -> Option<Duration> {
    (count > 0).then(|| Duration::from_secs(count.into()))
}

pub(crate) fn time(at: Option<Timestamp>) -> Option<f64> {
    at.map(|at| at.seconds as f64 + f64::from(at.nanos) / 1e9)
        .filter(|at| *at != 0.0)
}

/// The number in what [`super::encode::entry_id`] gave. Anything else means the start.
pub(crate) fn entry_id(text: &str) -> u64 {
    let number = text.split_once('-').map_or(text, |(number, _)| number);
    number.parse().unwrap_or(0)
}

/// Of an uploaded file.
pub(crate) fn mode(mode: Option<u32>) -> u32 {
    mode.unwrap_or(0o644)
}

pub(crate) fn given(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

pub(crate) fn tags(tags: Vec<client::SandboxTag>) -> Tags {
    tags.into_iter()
        .map(|tag| (tag.tag_name, tag.tag_value))
        .collect()
}

/// `None` is an object without a name.
pub(crate) fn creation(kind: ObjectCreationType) -> Option<Creation> {
    match kind {
        ObjectCreationType::Unspecified => Some(Creation::Lookup),
        ObjectCreationType::CreateIfMissing => Some(Creation::IfMissing),
        ObjectCreationType::CreateFailIfExists => Some(Creation::FailIfExists),
        ObjectCreationType::CreateOverwriteIfExists => Some(Creation::Overwrite),
        ObjectCreationType::AnonymousOwnedByApp | ObjectCreationType::Ephemeral => None,
    }
}

pub(crate) fn page(pagination: Option<client::ListPagination>) -> Page {
    let asked = pagination.unwrap_or_default();
    Page {
        created_before: Some(asked.created_before).filter(|at| *at > 0.0),
        limit: u32::try_from(asked.max_objects)
            .ok()
            .filter(|limit| *limit > 0),
    }
}

/// In the order in which they apply. Only `sources` has the user's own order, so it comes last.
pub(crate) fn variables(
    ids: Vec<String>,
    inline: BTreeMap<String, String>,
    sources: Vec<client::SecretSource>,
) -> Vec<Source> {
    let sources =
        sources
            .into_iter()
            .filter_map(|source| source.source)
            .map(|source| match source {
                secret_source::Source::SecretId(id) => Source::Secret(id),
                secret_source::Source::Env(values) => Source::Inline(values.contents),
            });
    ids.into_iter()
        .map(Source::Secret)
        .chain([Source::Inline(inline)])
        .chain(sources)
        .collect()
}

pub(crate) fn terminal(pty: Option<client::PtyInfo>) -> Option<Terminal> {
    let pty = pty.filter(|pty| pty.enabled || pty.pty_type != 0)?;
    // A caller that has no terminal itself sends zeros.
    let or = |size: u32, usual| {
        u16::try_from(size)
            .ok()
            .filter(|size| *size > 0)
            .unwrap_or(usual)
    };
    let variables = [
        ("TERM", pty.env_term),
        ("COLORTERM", pty.env_colorterm),
        ("TERM_PROGRAM", pty.env_term_program),
    ];
    let variables = variables
        .into_iter()
        .filter(|(_, value)| (1..256).contains(&value.len()) && !value.contains('\0'));
    Some(Terminal {
        size: TerminalSize {
            rows: or(pty.winsz_rows, 24),
            cols: or(pty.winsz_cols, 80),
        },
        variables: variables
            .map(|(name, value)| (name.to_owned(), value))
            .collect(),
    })
}

pub(crate) fn resources(asked: &client::Resources) -> Resources {
    let bytes = |mib: u32| (mib > 0).then(|| u64::from(mib) << 20);
    let cores = |milli: u32| (milli > 0).then(|| f64::from(milli) / 1000.0);
    Resources {
        memory_request: bytes(asked.memory_mb),
        memory_limit: bytes(asked.memory_mb_max),
        cpu_request: cores(asked.milli_cpu),
        cpu_limit: cores(asked.milli_cpu_max),
    }
}

pub(crate) fn volume_mounts(mounts: Vec<client::VolumeMount>) -> Vec<VolumeMount> {
    let decode = |mount: client::VolumeMount| VolumeMount {
        volume_id: mount.volume_id,
        path: mount.mount_path,
        read_only: mount.read_only,
        sub_path: mount.sub_path.and_then(given),
        background_commits: mount.allow_background_commits,
    };
    mounts.into_iter().map(decode).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_is_a_time_to_poll_for() {
        let times = [f32::NAN, -1.0, 0.5, f32::INFINITY].map(poll_time);
        assert_eq!(
            times,
            [
                Duration::ZERO,
                Duration::ZERO,
                Duration::from_millis(500),
                LONGEST_POLL
            ]
        );
    }
}
