//! Times and sizes, as people write and read them.

use std::time::Duration;

pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or("write it as a number of seconds, such as 0.5")
}

pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    const HOW: &str = "write it as a number with a unit: B, KiB, MiB, GiB, TiB, KB, MB, GB or TB";
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit: u64 = match unit.to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "kib" => 1 << 10,
        "mib" => 1 << 20,
        "gib" => 1 << 30,
        "tib" => 1 << 40,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "tb" => 1_000_000_000_000,
        _ => return Err(HOW),
    };
    let number = number.trim().parse::<f64>().ok().filter(|&number| number >= 0.0).ok_or(HOW)?;
    Ok((number * unit as f64) as usize)
}

pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

/// A number of bytes in the largest unit that it fills.
pub fn bytes_text(bytes: usize) -> String {
    let units = [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
    match units.into_iter().find(|&(_, size)| bytes >= size) {
        Some((unit, size)) => format!("{:.1} {unit}", bytes as f64 / size as f64),
        None => format!("{bytes} B"),
    }
}
