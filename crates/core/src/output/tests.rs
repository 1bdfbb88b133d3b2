use std::sync::Arc;

use proptest::prelude::*;

use super::keeper::Bounds;
use super::*;
use crate::mask::Mask;
use crate::process::{Process, SpoolSpace, Writer};

const SECRET: &str = "TOPSECRET";
const SMALL: Bounds = Bounds {
    each_end: 6000,
    segment: 1500,
    chunk: 700,
    sandbox: u64::MAX,
};

/// Prints each part and keeps the output after it. What was dropped reads as that many `?`.
async fn kept(parts: &[&[u8]], bounds: Bounds) -> (Vec<u8>, tempfile::TempDir) {
    let (home, mut mask) = (tempfile::tempdir().unwrap(), Mask::default());
    mask.hide_everywhere(SECRET);
    let process = Process::new("main".into(), &[], None, Arc::new(mask));
    let mut keeper = Keeper::new(home.path().join("kept"));
    keeper.bounds = bounds;
    let mut keep = || {
        let grown = keeper.growth(Source::Main, &process).collect();
        keeper.keep(grown).unwrap();
    };
    let space = SpoolSpace::new(home.path().into(), u64::MAX, Arc::default());
    let mut writer = Writer::new(process.stdout.clone(), space);
    for part in parts {
        writer.append(part.to_vec().into()).await.unwrap();
        keep();
    }
    drop(writer);
    keep();
    (read_back(home.path()), home)
}

fn read_back(home: &Path) -> Vec<u8> {
    let pieces = reader::read_all(&home.join("kept"), &(Source::Main, Stream::Stdout));
    let bytes = pieces.into_iter().flat_map(|piece| match piece {
        Piece::Bytes { bytes, .. } => bytes,
        Piece::Dropped(count) => vec![b'?'; count as usize],
    });
    bytes.collect()
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().build();
    runtime.unwrap().block_on(work)
}

#[tokio::test]
async fn a_torn_last_chunk_hides_nothing_before_it() {
    let (_, home) = kept(&[b"first ", b"second"], SMALL).await;
    let file = std::fs::File::options()
        .write(true)
        .open(home.path().join("kept/starts"))
        .unwrap();
    for _ in 0..20 {
        file.set_len(file.metadata().unwrap().len() - 1).unwrap();
        assert_eq!(read_back(home.path()), b"first ");
    }
}

#[tokio::test]
async fn a_sandbox_past_its_bound_keeps_no_more() {
    let bounds = Bounds {
        sandbox: 1,
        ..SMALL
    };
    assert_eq!(kept(&[b"kept", b"not"], bounds).await.0, b"kept");
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn the_start_and_the_end_are_kept_and_the_gap_has_its_size(length in 0..40_000usize, step in 200..20_000usize) {
        let all: Vec<u8> = (0..length).map(|n| b'a' + (n % 23) as u8).collect();
        let (kept, _home) = block_on(kept(&Vec::from_iter(all.chunks(step)), SMALL));
        prop_assert_eq!(kept.len(), length);
        for (place, (kept, printed)) in kept.iter().zip(&all).enumerate() {
            let may_drop = place >= 6000 && place + 6000 < length;
            let must_drop = place >= 6000 && place + 6000 + 1500 + 700 < length;
            let is_right = if *kept == b'?' { may_drop } else { kept == printed && !must_drop };
            prop_assert!(is_right, "at {}", place);
        }
    }

    #[test]
    fn no_cut_lets_a_secret_through(gaps in prop::collection::vec(0..900usize, 0..12), step in 1..1500usize) {
        let all: String = gaps.iter().map(|gap| "x".repeat(*gap) + "TOP." + SECRET).collect();
        let all = all + "TOP";
        let (kept, _home) = block_on(kept(&Vec::from_iter(all.as_bytes().chunks(step.max(all.len() / 50))), SMALL));
        prop_assert_eq!(String::from_utf8(kept).unwrap(), all.replace(SECRET, "***"));
    }
}
