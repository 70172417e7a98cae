//! Where the hub and its cache are, and the environment variables that say so.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

/// The default of both time limits, which is that of `huggingface_hub`.
const USUAL_TIMEOUT: Duration = Duration::from_secs(10);
/// Very large numbers are used to mean "no limit", and would overflow a deadline.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

/// How a [`Hub`](crate::Hub) reaches the hub and its cache. It has no `Debug`, so that no log shows the token.
#[derive(Clone)]
#[non_exhaustive]
pub struct Settings {
    /// The URL of the hub, or of a mirror.
    pub endpoint: String,
    /// The cache's folder.
    pub cache: PathBuf,
    /// The token for private and gated repositories.
    pub token: Option<String>,
    /// Whether only the cache is read.
    pub offline: bool,
    /// How long the hub may take to describe a file.
    pub answer_timeout: Duration,
    /// How long a download may stand still.
    pub stall_timeout: Duration,
    /// The pause before a failed request is first made again. Each later pause is twice the one before.
    pub retry_pause: Duration,
    /// Whether downloads draw a progress bar on standard error, if that is a terminal.
    pub progress: bool,
    /// The `User-Agent` header.
    pub user_agent: String,
}

impl Settings {
    /// The public hub with this cache and no token, whatever the `HF_` variables say.
    pub fn new(cache: impl Into<PathBuf>) -> Self {
        Self {
            endpoint: "https://huggingface.co".into(),
            cache: cache.into(),
            token: None,
            offline: false,
            answer_timeout: USUAL_TIMEOUT,
            stall_timeout: USUAL_TIMEOUT,
            retry_pause: Duration::from_millis(500),
            progress: true,
            user_agent: concat!("oarlock/", env!("CARGO_PKG_VERSION")).into(),
        }
    }

    /// What the environment says, by the variables in the [crate's documentation](crate).
    pub fn from_env() -> Self {
        let user_cache = path("XDG_CACHE_HOME").unwrap_or_else(|| user_home().join(".cache"));
        let home = path("HF_HOME").unwrap_or_else(|| user_cache.join("huggingface"));
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        let mut settings = Self::new(cache.unwrap_or_else(|| home.join("hub")));
        if let Some(endpoint) = text("HF_ENDPOINT") {
            settings.endpoint = endpoint;
        }
        if !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
            let file = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
            settings.token = text("HF_TOKEN").or_else(|| trimmed(&std::fs::read_to_string(file).ok()?));
        }
        if let Some(origin) = text("HF_HUB_USER_AGENT_ORIGIN") {
            settings.user_agent += &format!("; origin/{origin}");
        }
        settings.offline = is_on("HF_HUB_OFFLINE");
        settings.answer_timeout = timeout("HF_HUB_ETAG_TIMEOUT");
        settings.stall_timeout = timeout("HF_HUB_DOWNLOAD_TIMEOUT");
        settings.progress = !is_on("HF_HUB_DISABLE_PROGRESS_BARS");
        settings
    }
}

fn trimmed(text: &str) -> Option<String> {
    match text.trim() {
        "" => None,
        text => Some(text.into()),
    }
}

fn text(variable: &str) -> Option<String> {
    trimmed(&env::var(variable).ok()?)
}

fn is_on(variable: &str) -> bool {
    text(variable).is_some_and(|value| matches!(value.to_ascii_lowercase().as_str(), "1" | "on" | "yes" | "true"))
}

fn timeout(variable: &str) -> Duration {
    match text(variable).and_then(|value| value.parse::<f64>().ok()) {
        Some(seconds) if seconds > 0.0 => Duration::from_secs_f64(seconds.min(LONGEST_TIMEOUT.as_secs_f64())),
        _ => USUAL_TIMEOUT,
    }
}

fn user_home() -> PathBuf {
    env::home_dir().unwrap_or_else(env::temp_dir)
}

/// A variable that names a path. `huggingface_hub` expands a leading `~`, and both must find the same cache.
fn path(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(variable).filter(|value| !value.is_empty())?);
    match path.strip_prefix("~") {
        Ok(below_home) => Some(user_home().join(below_home)),
        Err(_) => Some(path),
    }
}
