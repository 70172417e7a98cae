//! Text to and from people, for every front end: the command, Python, or a program of your own.

/// Whether a terminal may obey it: a control, or a mark that breaks a line or turns the direction of writing.
fn is_obeyed(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Text that stays on one line, and cannot move the cursor or change the terminal's state.
pub fn escape_line(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if is_obeyed(character) {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// Text that keeps its line breaks, and otherwise cannot move the cursor or change the terminal's state.
pub fn escape_lines(text: &str) -> String {
    text.split('\n').map(escape_line).collect::<Vec<_>>().join("\n")
}

/// One line of JSON with the same meaning, which a terminal can show. JSON itself escapes only the lowest controls.
pub fn escape_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for character in json.chars() {
        if is_obeyed(character) {
            safe += &format!("\\u{:04x}", u32::from(character));
        } else {
            safe.push(character);
        }
    }
    safe
}

/// A number of bytes from text such as `512MiB` or `2 GB`. The error says how to write one.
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
    match number.trim().parse::<f64>() {
        Ok(number) if number >= 0.0 => Ok((number * unit as f64) as usize),
        _ => Err(HOW),
    }
}
