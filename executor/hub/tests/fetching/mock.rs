//! A hub on the loopback interface, which can be told to fail as real ones do.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use oarlock_hub::{Hub, Settings};

#[derive(Clone)]
pub struct Request {
    pub method: String,
    /// As it is written in the URL, with its slashes escaped.
    pub revision: String,
    pub file: String,
    pub headers: HashMap<String, String>,
}

impl Request {
    pub fn downloads(&self, file: &str) -> bool {
        self.method == "GET" && self.file == file
    }
}

pub struct Answer {
    pub status: u16,
    pub headers: Vec<String>,
    pub body: Vec<u8>,
}

impl Answer {
    pub fn page(status: u16) -> Self {
        Self { status, headers: Vec::new(), body: b"try again later".into() }
    }
}

/// Changes the answer to a request. `None` leaves the request waiting until the client gives up.
type Fault = Box<dyn FnMut(&Request, Answer) -> Option<Answer> + Send>;

#[derive(Default)]
pub struct State {
    /// The commit of each revision.
    revisions: HashMap<String, String>,
    /// The contents of each file, by commit and then by name.
    commits: HashMap<String, HashMap<String, Vec<u8>>>,
    fault: Option<Fault>,
    pub requests: Vec<Request>,
}

pub struct Mock {
    pub endpoint: String,
    pub cache: tempfile::TempDir,
    state: Arc<Mutex<State>>,
}

pub fn sha256(bytes: &[u8]) -> String {
    ring::digest::digest(&ring::digest::SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Mock {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::<Mutex<State>>::default();
        let served = state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let served = served.clone();
                std::thread::spawn(move || serve(&stream, &served));
            }
        });
        Self { endpoint, cache: tempfile::tempdir().unwrap(), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Moves a revision to a new commit, in which `model` and `weights` hold their own names and this digit.
    pub fn publish(&self, revision: &str, digit: u8) {
        let commit = digit.to_string().repeat(40);
        let files = ["model", "weights"].map(|name| (name.into(), format!("{name} {digit}").into()));
        let mut state = self.state();
        state.revisions.insert(revision.into(), commit.clone());
        state.commits.insert(commit, files.into());
    }

    pub fn fail(&self, fault: impl FnMut(&Request, Answer) -> Option<Answer> + Send + 'static) {
        self.state().fault = Some(Box::new(fault));
    }

    pub fn recover(&self) {
        self.state().fault = None;
    }

    pub fn downloads_of(&self, file: &str) -> usize {
        self.state().requests.iter().filter(|request| request.downloads(file)).count()
    }

    pub fn hub_with(&self, change: impl FnOnce(&mut Settings)) -> Hub {
        let mut settings = Settings::new(self.cache.path());
        settings.endpoint = self.endpoint.clone();
        settings.retry_pause = Duration::ZERO;
        settings.progress = false;
        change(&mut settings);
        Hub::new(settings)
    }

    pub fn hub(&self) -> Hub {
        self.hub_with(|_| ())
    }
}

impl State {
    fn answer(&self, request: &Request) -> Option<Answer> {
        let commit = self.revisions.get(&request.revision).unwrap_or(&request.revision);
        let contents = self.commits.get(commit)?.get(&request.file)?;
        let mut headers = vec![format!("ETag: \"{}\"", sha256(contents)), format!("X-Repo-Commit: {commit}")];
        let Some(range) = request.headers.get("range") else {
            return Some(Answer { status: 200, headers, body: contents.clone() });
        };
        let start: usize = range.trim_start_matches("bytes=").trim_end_matches('-').parse().unwrap();
        headers.push(format!("Content-Range: bytes {start}-{}/{}", contents.len() - 1, contents.len()));
        Some(Answer { status: 206, headers, body: contents[start..].into() })
    }
}

/// Answers one request for `/OWNER/REPO/resolve/REVISION/FILE`.
fn serve(mut stream: &TcpStream, state: &Mutex<State>) {
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
    let Some(first) = lines.next() else { return };
    let words: Vec<&str> = first.split(' ').collect();
    let parts: Vec<&str> = words[1].splitn(6, '/').collect();
    let mut headers = HashMap::new();
    for line in lines.by_ref().take_while(|line| !line.is_empty()) {
        let (name, value) = line.split_once(": ").unwrap();
        headers.insert(name.to_ascii_lowercase(), value.to_owned());
    }
    let request = Request { method: words[0].into(), revision: parts[4].into(), file: parts[5].into(), headers };

    let mut state = state.lock().unwrap();
    state.requests.push(request.clone());
    let usual = state.answer(&request).unwrap_or_else(|| Answer::page(404));
    let answer = match &mut state.fault {
        Some(fault) => fault(&request, usual),
        None => Some(usual),
    };
    drop(state);

    let Some(Answer { status, headers, body }) = answer else { return lines.for_each(drop) };
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    let length = body.len();
    let head = format!("HTTP/1.1 {status} \r\nConnection: close\r\nContent-Length: {length}\r\n{headers}\r\n");
    let body = if request.method == "GET" { &body[..] } else { &[] };
    stream.write_all(&[head.as_bytes(), body].concat()).ok();
}
