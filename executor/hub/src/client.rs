//! The two requests that the hub is sent: one describes a file, and the other gives its bytes.

use std::io::Read;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{Method, Request, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::Settings;
use crate::address::{Address, is_commit, is_plain_name};
use crate::error::{Error, ErrorKind, Result};

type Response = ureq::http::Response<Body>;

/// A longer chain of redirects is taken to be a loop.
const MOST_REDIRECTS: usize = 10;
/// What is escaped in one segment of a URL's path.
const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// What is escaped in several segments.
const PATH: &AsciiSet = &SEGMENT.remove(b'/');

/// What the hub says of a file.
pub struct Entry {
    /// The commit that the revision is at.
    pub commit: String,
    /// The name of the contents, which is their hash unless a mirror has its own scheme.
    pub tag: String,
    pub size: Option<u64>,
}

/// A file's bytes as they arrive, from the byte `start` on.
pub struct Stream {
    pub start: u64,
    pub bytes: Box<dyn Read>,
}

/// Makes single requests, with their redirects. It never tries again.
pub struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    answer_timeout: Duration,
    stall_timeout: Duration,
}

impl Client {
    pub fn new(settings: &Settings) -> Self {
        #[allow(deprecated, reason = "rustls's other provider adds minutes to a build, for post-quantum key exchange")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
        // Redirects are followed here, as the first answer describes the file and the token must stay behind.
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(&settings.user_agent)
            .http_status_as_error(false)
            .max_redirects(0);
        Self {
            agent: config.build().new_agent(),
            endpoint: settings.endpoint.trim_end_matches('/').into(),
            token: settings.token.clone(),
            answer_timeout: settings.answer_timeout,
            stall_timeout: settings.stall_timeout,
        }
    }

    /// Asks for a file's commit, tag and size.
    pub fn describe(&self, file: &Address) -> Result<Entry> {
        // A redirect to where large files are stored describes the file itself. The store's own tag is not the hash.
        let response = self.follow(Method::HEAD, file, 0, |response| header(response, "x-linked-etag").is_some())?;
        let lacks = |what: &str| {
            Error::new(ErrorKind::Refused, format!("{} does not answer as a hub does: it gives no {what}", self.host()))
        };
        let commit = header(&response, "x-repo-commit").filter(|commit| is_plain_name(commit));
        let commit = commit.ok_or_else(|| lacks("commit"))?;
        if is_commit(&file.revision) && commit != file.revision {
            let cause = format!("{} offers it from the commit {commit:?}, not from {}", self.host(), file.revision);
            return Err(Error::new(ErrorKind::Refused, cause));
        }
        let tag = header(&response, "x-linked-etag").or(header(&response, "etag")).unwrap_or_default();
        let tag = tag.trim_start_matches("W/").trim_matches('"');
        if !is_plain_name(tag) {
            return Err(lacks("ETag"));
        }
        let mut size = header(&response, "x-linked-size");
        if size.is_none() && response.status().is_success() {
            size = header(&response, "content-length");
        }
        Ok(Entry { commit: commit.into(), tag: tag.into(), size: size.and_then(|size| size.parse().ok()) })
    }

    /// Asks for a file's bytes from `start` on. A server may answer with all of them instead.
    pub fn open(&self, file: &Address, start: u64) -> Result<Stream> {
        let response = self.follow(Method::GET, file, start, |_| false)?;
        let range = header(&response, "content-range").unwrap_or_default();
        let start = match response.status() {
            StatusCode::OK => 0,
            StatusCode::PARTIAL_CONTENT if range.starts_with(&format!("bytes {start}-")) => start,
            other => return Err(Error::new(ErrorKind::Damaged, format!("the answer is {other}, and not the file"))),
        };
        Ok(Stream { start, bytes: Box::new(response.into_body().into_reader()) })
    }

    /// Follows redirects up to a success, or to a redirect that `is_enough`.
    fn follow(&self, method: Method, file: &Address, start: u64, is_enough: fn(&Response) -> bool) -> Result<Response> {
        let mut url = self.url(file)?;
        let endpoint = origin(&url);
        for _ in 0..=MOST_REDIRECTS {
            let token = if origin(&url) == endpoint { self.token.as_deref() } else { None };
            let response = self.send(&method, &url, token, start)?;
            let status = response.status();
            if status.is_success() || (status.is_redirection() && is_enough(&response)) {
                return Ok(response);
            }
            match header(&response, "location") {
                Some(location) if status.is_redirection() => url = resolve(&url, location)?,
                _ => return Err(refusal(&url, &response)),
            }
        }
        Err(Error::new(ErrorKind::Refused, format!("{} redirects more than {MOST_REDIRECTS} times", self.host())))
    }

    fn send(&self, method: &Method, url: &Uri, token: Option<&str>, start: u64) -> Result<Response> {
        // Compression would change the sizes that are compared.
        let mut request = Request::builder().method(method).uri(url).header("accept-encoding", "identity");
        if let Some(token) = token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        let request = request.body(()).map_err(|_| {
            Error::new(ErrorKind::Refused, "the token holds a character that cannot be sent; check HF_TOKEN")
        })?;
        let mut config = self.agent.configure_request(request);
        if is_local(url) {
            config = config.proxy(None);
        }
        let config = if method == Method::HEAD {
            config.timeout_global(Some(self.answer_timeout))
        } else {
            let limit = Some(self.stall_timeout);
            config.timeout_resolve(limit).timeout_connect(limit).timeout_per_write(limit).timeout_per_read(limit)
        };
        self.agent.run(config.build()).map_err(|cause| {
            let host = url.host().unwrap_or_default();
            let message = match cause {
                ureq::Error::Timeout(_) => format!("{host} did not answer in time"),
                cause => format!("{host} cannot be reached ({cause})"),
            };
            Error::new(ErrorKind::Unavailable, message)
        })
    }

    fn url(&self, file: &Address) -> Result<Uri> {
        let url = format!(
            "{}/{}/{}/resolve/{}/{}",
            self.endpoint,
            utf8_percent_encode(&file.owner, SEGMENT),
            utf8_percent_encode(&file.repository, SEGMENT),
            utf8_percent_encode(&file.revision, SEGMENT),
            utf8_percent_encode(&file.path, PATH),
        );
        parse(&url).ok_or_else(|| Error::new(ErrorKind::Address, "HF_ENDPOINT is not an http:// or https:// URL"))
    }

    /// The endpoint as messages name it, which is without any password that its URL holds.
    fn host(&self) -> String {
        parse(&self.endpoint).and_then(|url| url.host().map(String::from)).unwrap_or_default()
    }
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn parse(url: &str) -> Option<Uri> {
    url.parse::<Uri>().ok().filter(|url| matches!(url.scheme_str(), Some("http" | "https")))
}

/// Whether a URL names this machine, which a proxy would take to mean itself.
fn is_local(url: &Uri) -> bool {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// A URL's scheme, host and port.
fn origin(url: &Uri) -> String {
    let authority = url.authority().map_or("", |authority| authority.as_str());
    format!("{}://{authority}", url.scheme_str().unwrap_or_default())
}

/// Where a redirect from `base` leads.
fn resolve(base: &Uri, location: &str) -> Result<Uri> {
    let url = if location.starts_with("//") {
        parse(&format!("{}:{location}", base.scheme_str().unwrap_or_default()))
    } else if location.starts_with('/') {
        parse(&format!("{}{location}", origin(base)))
    } else {
        let folder = base.path().rsplit_once('/').map_or("", |(folder, _)| folder);
        parse(location).or_else(|| parse(&format!("{}{folder}/{location}", origin(base))))
    };
    url.ok_or_else(|| Error::new(ErrorKind::Refused, "a redirect leads to something that is not a URL"))
}

/// The error for an answer that is neither a success nor a redirect.
fn refusal(url: &Uri, response: &Response) -> Error {
    let status = response.status();
    let mut message = format!("{} answers {status}", url.host().unwrap_or_default());
    if let Some(reason) = header(response, "x-error-message") {
        message += &format!(", {reason:?}");
    }
    let kind = match status.as_u16() {
        401 | 403 => {
            message += "; check the name, and set HF_TOKEN if the repository is private or gated";
            ErrorKind::Refused
        }
        404 => ErrorKind::NotFound,
        416 => ErrorKind::Damaged,
        408 | 429 | 500.. => ErrorKind::Unavailable,
        _ => ErrorKind::Refused,
    };
    let mut error = Error::new(kind, message);
    error.retry_after = header(response, "retry-after").and_then(|text| text.parse().ok()).map(Duration::from_secs);
    error
}
