//! `oarlock inspect --html`: one page that shows where a run's time and memory go.
//!
//! The page is a fixed script and a block of JSON. Names from the model are only in the JSON, and the script only ever
//! makes text of them.

mod arena;
mod data;
mod quickest;
mod waits;

use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use oarlock_executor::text::escape_line;
use oarlock_executor::{Error, Outputs, Profile, Report, Span};

use self::quickest::Quickest;
use crate::inputs::Inputs;
use crate::{output, values};

/// After the first run, which is cold, the fastest of this many is shown, or of as many as start within a second.
const MOST_RUNS: usize = 5;
/// Even a slow model runs this often, so that a disturbance of one run blames no instruction.
const FEWEST_RUNS: usize = 3;

/// Where a page goes, and what it is about.
#[derive(Clone, Copy)]
pub struct Page<'a> {
    pub path: &'a Path,
    pub model: &'a Path,
    pub inputs: &'a Inputs,
}

/// One profiled run.
struct Run {
    /// In the order in which they started.
    spans: Vec<Span>,
    duration: Duration,
}

impl Run {
    fn measure(run: impl Fn(&Profile) -> Result<Outputs, Error>) -> Result<Self> {
        let start = Instant::now();
        let profile = Profile::new();
        let _outputs = run(&profile)?;
        let duration = start.elapsed();
        let mut spans = profile.take_spans();
        spans.sort_by_key(|span| span.start);
        Ok(Self { spans, duration })
    }
}

impl Page<'_> {
    /// Times the model and writes the page. `plans` has one report for each stage.
    pub fn save(&self, plans: &[Report], run: impl Fn(&Profile) -> Result<Outputs, Error>) -> Result<()> {
        Run::measure(&run)?;
        let start = Instant::now();
        let mut fastest = Run::measure(&run)?;
        let mut quickest = Quickest::default();
        quickest.add_run(&fastest.spans);
        let mut runs = 1;
        while runs < FEWEST_RUNS || (runs < MOST_RUNS && start.elapsed() < Duration::from_secs(1)) {
            let next = Run::measure(&run)?;
            quickest.add_run(&next.spans);
            fastest = std::cmp::min_by_key(fastest, next, |run| run.duration);
            runs += 1;
        }
        let mut data = data::describe(plans, &fastest, &quickest);
        let input = |(name, tensor): &(String, _)| format!("{} {}", escape_line(name), values::type_of(tensor));
        data["model"] = escape_line(&self.model.to_string_lossy()).into();
        data["inputs"] = self.inputs.0.iter().map(input).collect();
        data["runs"] = runs.into();
        // Inside a script element, only `<` can start markup.
        let data = data.to_string().replace('<', "\\u003c");
        output::write_whole(self.path, |file| {
            Ok(writeln!(
                file,
                "{}<style>\n{}</style>\n<script id=\"data\" type=\"application/json\">{data}</script>\n\
                 <script type=\"module\">\n{}{}</script>",
                include_str!("page.html"),
                include_str!("page.css"),
                include_str!("chart.js"),
                include_str!("page.js"),
            )?)
        })
    }
}
