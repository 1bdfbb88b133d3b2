use std::fs;
use std::os::unix::fs::symlink;

use http::{HeaderMap, Method};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
    let parse = |(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
    pairs.iter().map(parse).collect()
}

fn secrets(pairs: &[(&str, &str)]) -> Secrets {
    let secret = |(variable, value): &(&str, &str)| Secret {
        variable: variable.to_string(),
        value: value.to_string(),
        is_named: true,
    };
    Secrets::new(&pairs.iter().map(secret).collect())
}

fn get(url: &str, pairs: &[(&'static str, &str)]) -> Request {
    Secrets::default().request(&Method::GET, url, &headers(pairs))
}

fn exchange(request: Request, status: u16, kind: &str) -> Exchange {
    let response = Response {
        status,
        headers: vec![("content-type".into(), kind.into())],
        ..Response::default()
    };
    Exchange { request, response }
}

fn index(exchanges: impl IntoIterator<Item = Exchange>) -> Index {
    let mut index = Index::default();
    index.extend(exchanges);
    index
}

fn record(folder: &Path, url: &str, bytes: &[u8]) {
    let (recorder, mut body) = (
        Recorder::open(folder, &Default::default()).unwrap(),
        BodyWriter::default(),
    );
    recorder.write(&mut body, bytes).unwrap();
    recorder
        .add(exchange(get(url, &[]), 200, "a/b"), body)
        .unwrap();
}

fn replayed(folder: &Path, url: &str) -> Result<Vec<u8>> {
    let replay = Replay::open(folder)?;
    let body = replay.index.answer(&get(url, &[])).unwrap().body.unwrap();
    replay.read(body, 0..body.size)?.next_chunk()
}

fn only_file(folder: PathBuf) -> PathBuf {
    let paths: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|it| it.unwrap().path())
        .collect();
    let [path] = paths.try_into().unwrap();
    path
}

#[test]
fn answers_come_in_order_and_then_the_last_again() {
    let index = index([503, 200].map(|status| exchange(get("http://a/", &[]), status, "a/b")));
    let statuses = [(); 3].map(|()| index.answer(&get("http://a/", &[])).unwrap().status);
    assert_eq!(statuses, [503, 200, 200]);
}

#[test]
fn accept_range_and_authorization_pick_among_answers() {
    let index = index([
        exchange(
            get("http://a/", &[("accept", "text/html")]),
            201,
            "text/html",
        ),
        exchange(
            get("http://a/", &[("accept", "a/json")]),
            202,
            "a/json; v=1",
        ),
        exchange(get("http://a/part", &[("range", "bytes=0-1")]), 206, "a/b"),
        exchange(get("http://a/login", &[]), 401, "a/b"),
        exchange(
            get("http://a/login", &[("authorization", "one")]),
            200,
            "a/b",
        ),
    ]);
    let status = |url, pairs: &[_]| index.answer(&get(url, pairs)).map(|found| found.status);
    assert_eq!(status("http://a/", &[("accept", "text/html")]), Ok(201));
    assert_eq!(
        status("http://a/", &[("accept", "b/c, A/*;q=0.5")]),
        Ok(202)
    );
    assert!(
        status("http://a/", &[("accept", "b/c")])
            .unwrap_err()
            .contains("another Accept")
    );
    assert_eq!(status("http://a/part", &[("range", "bytes=0-1")]), Ok(206));
    assert!(
        status("http://a/part", &[])
            .unwrap_err()
            .contains("another Range")
    );
    assert_eq!(
        status("http://a/login", &[("authorization", "two")]),
        Ok(200)
    );
    assert_eq!(status("http://a/login", &[]), Ok(401));
    assert!(
        status("http://a/logout", &[])
            .unwrap_err()
            .ends_with("GET http://a/login")
    );
}

#[test]
fn an_inline_setting_picks_its_own_answer_and_a_credential_leaves_no_trace() {
    let request = |variable: &str, value: &str| {
        let secret = Secret {
            variable: variable.into(),
            value: value.into(),
            is_named: false,
        };
        Secrets::new(&[secret].into()).request(
            &Method::GET,
            &format!("http://a/{value}"),
            &headers(&[]),
        )
    };
    let recorded = [("task-0001", 201), ("task-0002", 202)];
    let index =
        index(recorded.map(|(task, status)| exchange(request("TASK", task), status, "a/b")));
    let status = |task: &str| {
        index
            .answer(&request("TASK", task))
            .map(|found| found.status)
    };
    assert_eq!(["task-0002", "task-0001"].map(status), [Ok(202), Ok(201)]);
    assert!(status("task-0003").is_ok() && status("").is_ok());
    assert_eq!(
        request("Api_Key", "first value"),
        request("Api_Key", "second value")
    );
}

#[test]
fn a_part_is_cut_from_a_whole_body() {
    let part = |pairs: &[_]| selection::part(&headers(pairs), &headers(&[("etag", "\"1\"")]), 10);
    for (range, expected) in [
        ("bytes=2-4", Some(2..5)),
        ("bytes=8-", Some(8..10)),
        ("bytes=-3", Some(7..10)),
        ("bytes=-30", Some(0..10)),
        ("bytes=5-18446744073709551615", Some(5..10)),
        ("bytes=10-", Some(10..10)),
        ("bytes=4-2", None),
        ("bytes=0-1,4-5", None),
    ] {
        assert_eq!(part(&[("range", range)]), expected, "{range}");
    }
    assert_eq!(part(&[("range", "bytes=2-"), ("if-range", "\"0\"")]), None);
}

#[test]
fn headers_lose_credentials_and_get_the_new_values_back() {
    let recorded = secrets(&[("KEY", "old key/1")]).scrub_headers(&headers(&[
        ("location", "https://me:pw@a/x@y?key=old+key%2F1"),
        ("set-cookie", "id=abc; Path=/"),
    ]));
    assert_eq!(recorded[0].1, "https://a/x@y?key=<secret:KEY>");
    assert_eq!(recorded[1].1, "id=scrubbed; Path=/");
    let restored = secrets(&[("KEY", "fresh")]).restore_headers(&recorded);
    assert_eq!(restored["location"], "https://a/x@y?key=fresh");
}

#[test]
fn runs_add_to_one_folder_and_share_bodies() {
    let folder = tempfile::tempdir().unwrap();
    let (path, urls) = (folder.path(), ["http://a/", "http://b/", "http://c/"]);
    std::thread::scope(|scope| {
        drop(urls.map(|url| scope.spawn(move || record(path, url, b"same"))))
    });
    assert!(
        urls.iter()
            .all(|url| replayed(path, url).unwrap() == b"same")
    );
    only_file(path.join("bodies"));
}

#[test]
fn a_folder_of_other_files_or_mirrors_is_refused_and_untouched() {
    let folder = tempfile::tempdir().unwrap();
    let notes = folder.path().join("notes");
    fs::write(&notes, "").unwrap();
    let opened = Recorder::open(folder.path(), &Default::default());
    assert!(matches!(opened, Err(Error::NotEmpty(_))));
    fs::remove_file(only_file(folder.path().into())).unwrap();

    record(folder.path(), "http://a/", b"text");
    let mirrors = MirrorSettings {
        variables: [("PIP_INDEX_URL".into(), "https://other/".into())].into(),
        shared: false,
    };
    let opened = Recorder::open(folder.path(), &mirrors);
    assert!(matches!(opened, Err(Error::OtherMirrors(_))));
}

#[test]
fn a_changed_body_or_a_link_is_damage() {
    let [folder, outside] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    record(folder.path(), "http://a/", b"text");
    let body = only_file(folder.path().join("bodies"));
    let problem = || {
        replayed(folder.path(), "http://a/")
            .unwrap_err()
            .to_string()
    };
    let moved = outside.path().join(body.file_name().unwrap());
    fs::copy(&body, &moved).unwrap();

    fs::write(&body, "TEXT").unwrap();
    assert!(problem().contains("digest"));
    fs::remove_file(&body).unwrap();
    assert!(problem().contains("missing"));
    symlink(&moved, &body).unwrap();
    assert!(problem().contains("no link"));
    fs::remove_dir_all(folder.path().join("bodies")).unwrap();
    symlink(outside.path(), folder.path().join("bodies")).unwrap();
    assert!(problem().contains("no link"));
}

#[test]
fn an_index_is_read_as_editors_save_it_and_wherever_a_kill_cuts_it() {
    let line = serde_json::to_string(&exchange(get("http://é/", &[]), 200, "a/b")).unwrap();
    let saved = format!("\u{feff}{line}\r\n\r\n{line}");
    assert_eq!(parse_index(saved.as_bytes()).unwrap().len(), 2);
    for cut in 1..line.len() {
        assert_eq!(
            parse_index(&saved.as_bytes()[..saved.len() - cut])
                .unwrap()
                .len(),
            1
        );
    }
    let hostile = line.replace(
        "\"headers\"",
        r#""body":{"sha256":"../../etc/passwd","size":1},"headers""#,
    );
    assert!(
        parse_index(hostile.as_bytes())
            .unwrap_err()
            .contains("64 hexadecimal")
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_digest_depends_on_neither_secrets_nor_boundaries_nor_chunks(
        text in "[a-c]{0,40}", values in ["[A-Z]{4,12}", "([A-Z]{4,12})?"], chunks in [1..9usize, 1..99usize],
    ) {
        let digest = |run: usize, text: &str| {
            let (value, kind) = (&values[run], format!("multipart/form-data; boundary=\"{run}{run}\""));
            let mut digest = secrets(&[("KEY", value)]).body_digest(&headers(&[("content-type", &kind)]));
            let body = format!("--{run}{run}\n{text}{value}{text}{value}\n--{run}{run}--");
            body.as_bytes().chunks(chunks[run]).for_each(|chunk| digest.update(chunk));
            let mut request = Request::default();
            digest.finish(&mut request);
            request
        };
        prop_assert_eq!(digest(0, &text), digest(1, &text));
        prop_assert_ne!(digest(0, &text), digest(0, &format!("{text}a")));
    }

    #[test]
    fn a_secret_is_found_wherever_chunks_divide_it(text in "[a-c]{0,20}", chunk in 1..9usize) {
        let find = |body: String| {
            let mut search = secrets(&[("KEY", "SECRET")]).search();
            body.as_bytes().chunks(chunk).find_map(|chunk| search.feed(chunk))
        };
        prop_assert_eq!(find(format!("{text}SECRET{text}")), Some("KEY".to_owned()));
        prop_assert_eq!(find(format!("{text}SECRE{text}-T")), None);
    }
}
