//! The client against a hub that fails, and against caches that others have written.

mod mock;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use mock::{Answer, Mock, sha256};
use oarlock_hub::{Error, ErrorKind, Hub};

const MODEL: &str = "hf://owner/repo/model";
const FIRST: &str = "model 1, weights 1";
const SECOND: &str = "model 2, weights 2";
/// For requests that are never answered, so that it decides how long a test takes and not whether it passes.
const PATIENCE: Duration = Duration::from_millis(50);

fn published() -> Mock {
    let mock = Mock::start();
    mock.publish("main", 1);
    mock
}

/// What the named file and the `weights` beside it hold.
fn fetch(hub: &Hub, name: &str) -> Result<String, Error> {
    let path = hub.fetch_with(name, |_| Ok::<_, Error>(vec!["weights".into()]))?;
    let contents = [path.clone(), path.with_file_name("weights")].map(|path| fs::read_to_string(path).unwrap());
    Ok(contents.join(", "))
}

fn blob_of_weights(mock: &Mock) -> PathBuf {
    mock.cache.path().join("models--owner--repo/blobs").join(sha256(b"weights 1"))
}

#[test]
fn a_file_is_downloaded_once_however_many_ask_together() {
    let mock = published();
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(fetch(&mock.hub(), MODEL).unwrap(), FIRST));
        }
    });
    assert_eq!([mock.downloads_of("model"), mock.downloads_of("weights")], [1, 1]);
}

#[test]
fn nothing_but_the_file_itself_gets_into_the_cache() {
    type Spoiler = fn(Answer) -> Answer;
    let spoilers: [(Spoiler, ErrorKind); 5] = [
        (|_| Answer::page(403), ErrorKind::Refused),
        (|_| Answer::page(503), ErrorKind::Unavailable),
        (|_| Answer::page(200), ErrorKind::Damaged),
        (|answer| Answer { body: Vec::new(), ..answer }, ErrorKind::Unavailable),
        (|answer| Answer { body: b"weights 9".into(), ..answer }, ErrorKind::Damaged),
    ];
    for (spoil, kind) in spoilers {
        let mock = published();
        mock.fail(move |request, answer| Some(if request.downloads("weights") { spoil(answer) } else { answer }));
        let error = fetch(&mock.hub(), MODEL).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains("\"weights\" of owner/repo"), "{error}");
        assert!(!blob_of_weights(&mock).exists());
        mock.recover();
        assert_eq!(fetch(&mock.hub(), MODEL).unwrap(), FIRST);
    }
}

#[test]
fn a_download_that_keeps_breaking_goes_on_from_where_it_stopped() {
    let mock = published();
    mock.fail(|request, mut answer| {
        if request.downloads("weights") {
            answer.body.truncate(1);
        }
        Some(answer)
    });
    assert_eq!(fetch(&mock.hub(), MODEL).unwrap(), FIRST);
    assert_eq!(mock.downloads_of("weights"), "weights 1".len());
}

#[test]
fn a_busy_hub_is_asked_again() {
    let mock = published();
    let mut count = 0;
    mock.fail(move |_, answer| {
        count += 1;
        Some(if count % 3 == 0 { answer } else { Answer::page(429) })
    });
    assert_eq!(fetch(&mock.hub(), MODEL).unwrap(), FIRST);
}

#[test]
fn a_silent_hub_is_given_up_on() {
    let mock = published();
    mock.fail(|request, answer| (request.method == "HEAD").then_some(answer));
    let error = fetch(&mock.hub_with(|settings| settings.stall_timeout = PATIENCE), MODEL).unwrap_err();
    assert!(error.to_string().contains("did not answer in time"), "{error}");
}

#[test]
fn the_cache_stands_in_for_a_hub_that_is_busy_or_silent() {
    let mock = published();
    fetch(&mock.hub(), MODEL).unwrap();
    mock.fail(|_, _| Some(Answer::page(429)));
    assert_eq!(fetch(&mock.hub(), MODEL).unwrap(), FIRST);
    mock.fail(|_, _| None);
    assert_eq!(fetch(&mock.hub_with(|settings| settings.answer_timeout = PATIENCE), MODEL).unwrap(), FIRST);
}

#[test]
fn a_model_and_its_weights_come_from_one_commit() {
    let mock = published();
    let path = mock.hub().fetch_with(MODEL, |_| {
        mock.publish("main", 2);
        Ok::<_, Error>(vec!["weights".into()])
    });
    assert_eq!(fs::read(path.unwrap().with_file_name("weights")).unwrap(), b"weights 1");

    // The cache's record of the branch stays with the commit that it has whole.
    mock.fail(|request, answer| Some(if request.downloads("weights") { Answer::page(503) } else { answer }));
    assert!(fetch(&mock.hub(), MODEL).is_err());
    assert_eq!(fetch(&mock.hub_with(|settings| settings.offline = true), MODEL).unwrap(), FIRST);
    mock.recover();
    assert_eq!(fetch(&mock.hub(), MODEL).unwrap(), SECOND);
}

#[cfg(unix)]
#[test]
fn a_bad_blob_that_another_program_left_is_fetched_again() {
    let mock = published();
    fetch(&mock.hub(), MODEL).unwrap();
    fs::write(blob_of_weights(&mock), "forbidden").unwrap();
    fs::remove_dir_all(mock.cache.path().join(".locks")).unwrap();
    let offline = mock.hub_with(|settings| settings.offline = true);
    assert_eq!(fetch(&offline, MODEL).unwrap_err().kind(), ErrorKind::Damaged);
    assert_eq!(fetch(&mock.hub(), MODEL).unwrap(), FIRST);
}

#[test]
fn a_revision_may_hold_slashes() {
    let mock = published();
    mock.publish("refs%2Fpr%2F3", 2);
    mock.publish("release%2Fv2", 2);
    for hub in [mock.hub(), mock.hub_with(|settings| settings.offline = true)] {
        for revision in ["refs/pr/3", "refs%2Fpr%2F3", "release/v2", &"2".repeat(40)] {
            assert_eq!(fetch(&hub, &format!("hf://owner/repo@{revision}/model")).unwrap(), SECOND, "{revision}");
        }
    }
    assert_eq!(fetch(&mock.hub(), "hf://owner/repo@absent/model").unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn no_name_leads_out_of_the_cache() {
    let mock = published();
    for name in ["hf://owner/repo", "hf://owner/repo/../model", "hf://owner/repo@..%2F../model", "hf://../repo/model"] {
        assert_eq!(mock.hub().fetch(name).unwrap_err().kind(), ErrorKind::Address, "{name}");
    }
    let outcome = mock.hub().fetch_with(MODEL, |_| Ok::<_, Error>(vec!["../weights".into()]));
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Address);
}

#[test]
fn the_token_stays_with_the_endpoint() {
    let mock = published();
    let store = published();
    let elsewhere = store.endpoint.clone();
    mock.fail(move |request, answer| {
        let location = format!("Location: {elsewhere}/owner/repo/resolve/main/{}", request.file);
        Some(if request.method == "GET" { Answer { headers: vec![location], ..Answer::page(302) } } else { answer })
    });
    assert_eq!(fetch(&mock.hub_with(|settings| settings.token = Some("example".into())), MODEL).unwrap(), FIRST);
    assert!(mock.state().requests.iter().all(|request| request.headers["authorization"] == "Bearer example"));
    assert_eq!(store.downloads_of("weights"), 1);
    assert!(store.state().requests.iter().all(|request| !request.headers.contains_key("authorization")));
}
