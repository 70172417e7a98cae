//! Turns a regular expression in RE2's syntax into a table of states, so that matching is one look-up for each byte.

use indexmap::IndexSet;
use oarlock_ir::Constant;
use regex_automata::dfa::{Automaton, StartKind, dense};
use regex_automata::nfa::thompson;
use regex_automata::util::{start, syntax};
use regex_automata::{Anchored, MatchKind};

use crate::error::{Result, invalid, unsupported};

const LONGEST: usize = 1 << 16;
const MOST_STATES: usize = 1 << 14;
/// Bounds each step of the construction, and so its time.
const MOST_BYTES: usize = 1 << 23;

/// The `u16[states, 256]` transitions from state 0, and for each state whether a string that ends there matches as a whole.
pub fn automaton(pattern: &str) -> Result<[Constant; 2]> {
    if pattern.len() > LONGEST {
        return Err(invalid!("its pattern is over the limit of {LONGEST} bytes"));
    }
    let too_large = || unsupported!("a pattern that needs over {MOST_STATES} states or {} MiB", MOST_BYTES >> 20);
    let captures = thompson::Config::new().which_captures(thompson::WhichCaptures::None);
    let nfa = thompson::Compiler::new()
        .syntax(syntax::Config::new().octal(true))
        .configure(captures.nfa_size_limit(Some(MOST_BYTES)))
        .build(&translate(pattern))
        .map_err(|cause| match std::error::Error::source(&cause) {
            Some(reason) => {
                invalid!("the pattern {pattern:?}: {}", reason.to_string().lines().last().unwrap_or_default())
            }
            None => too_large(),
        })?;
    let config = dense::Config::new().match_kind(MatchKind::All).start_kind(StartKind::Anchored).accelerate(false);
    let dfa = dense::Builder::new()
        .configure(config.dfa_size_limit(Some(MOST_BYTES)).determinize_size_limit(Some(MOST_BYTES)))
        .build_from_nfa(&nfa)
        .map_err(|_| too_large())?;
    let first = dfa.start_state(&start::Config::new().anchored(Anchored::Yes)).map_err(|cause| invalid!("{cause}"))?;
    let mut states = IndexSet::from([first]);
    let mut transitions = Vec::new();
    let mut accepting = Vec::new();
    while let Some(&state) = states.get_index(accepting.len()) {
        transitions.extend((0..=u8::MAX).map(|byte| states.insert_full(dfa.next_state(state, byte)).0 as u16));
        accepting.push(dfa.is_match_state(dfa.next_eoi_state(state)));
        if states.len() > MOST_STATES {
            return Err(too_large());
        }
    }
    Ok([Constant::new(&[states.len(), 256], &transitions)?, Constant::vector(&accepting)])
}

/// A regular expression in the syntax of `regex-automata`, whose shorthand classes are Unicode's rather than ASCII's, and which
/// gives a meaning to marks that RE2 takes literally.
fn translate(pattern: &str) -> String {
    let literal = |character: char| format!("\\x{{{:x}}}", u32::from(character));
    let mut all = String::new();
    let mut rest = pattern;
    let mut class = None::<Class>;
    while let Some(character) = rest.chars().next() {
        let after = &rest[character.len_utf8()..];
        let through = |end: &str| rest.find(end).map_or(rest.len(), |at| at + end.len());
        // How much of the pattern is one token, and what stands for it if not itself.
        let (length, replacement): (usize, Option<String>) = match (character, after.chars().next()) {
            ('\\', Some('Q')) => {
                let quoted = &rest[2..through("\\E")];
                (2 + quoted.len(), Some(quoted.strip_suffix("\\E").unwrap_or(quoted).chars().map(literal).collect()))
            }
            ('\\', Some('p' | 'P' | 'x')) if after[1..].starts_with('{') => {
                let name = &rest[..through("}")];
                let opposite = if name.starts_with("\\p") { 'P' } else { 'p' };
                (name.len(), name[3..].strip_prefix('^').map(|negated| format!("\\{opposite}{{{negated}")))
            }
            ('\\', Some(next)) => {
                let replacement = match next {
                    'd' => Some("[0-9]".into()),
                    'D' => Some("[^0-9]".into()),
                    'w' => Some("[0-9A-Za-z_]".into()),
                    'W' => Some("[^0-9A-Za-z_]".into()),
                    's' => Some(r"[\t\n\f\r ]".into()),
                    'S' => Some(r"[^\t\n\f\r ]".into()),
                    'b' | 'B' => Some(format!("(?-u:\\{next})")),
                    '<' | '>' => Some(literal(next)),
                    _ => None,
                };
                (1 + next.len_utf8(), replacement)
            }
            ('[', Some(':')) if class.is_some() && after.contains(":]") => (through(":]"), None),
            ('[', next) if class.is_none() => {
                let opening = if next == Some('^') { "[^" } else { "[" };
                all += opening;
                rest = &rest[opening.len()..];
                class = Some(Class::Empty);
                continue;
            }
            (']', _) if class.is_some_and(|class| class != Class::Empty) => {
                class = None;
                (1, None)
            }
            ('-', next) if class == Some(Class::AfterCharacter) && next != Some(']') => {
                all.push('-');
                rest = after;
                class = Some(Class::InRange);
                continue;
            }
            ('[' | ']' | '&' | '~' | '-', _) if class.is_some() => (1, Some(literal(character))),
            ('{', _) if !is_count(after) => (1, Some(literal(character))),
            _ => (character.len_utf8(), None),
        };
        let token = &rest[..length];
        let is_set =
            token.starts_with("[:") || matches!(token.as_bytes(), [b'\\', kind, ..] if b"dDwWsSpP".contains(kind));
        class =
            class.map(|class| if is_set || class == Class::InRange { Class::AfterSet } else { Class::AfterCharacter });
        all += replacement.as_deref().unwrap_or(token);
        rest = &rest[length..];
    }
    all
}

/// What a class in brackets has met last.
#[derive(Clone, Copy, PartialEq)]
enum Class {
    Empty,
    AfterCharacter,
    InRange,
    AfterSet,
}

/// Whether what follows an opening brace is a count of repeats.
fn is_count(text: &str) -> bool {
    let rest = text.trim_start_matches(|next: char| next.is_ascii_digit() || next == ',');
    rest.starts_with('}') && text.starts_with(|first: char| first.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    #[test]
    fn patterns_mean_what_they_do_in_re2() {
        for (pattern, matching, other) in [
            ("a|ab", "ab", "abc"),
            ("", "", "a"),
            (r"\d+\s\w", "12 _", "١٢ é"),
            (r"[^\W]\S.", "aéé", "éaa"),
            (r"\bé|a\b\.", "a.", "é"),
            (r"(?i)\p{Greek}É\p{^L}", "λé1", "λéa"),
            (r"\Q.*\E+\<", ".**<", "ab<"),
            ("[]a&&b[]+", "]&[", "c"),
            ("[+--][a-c-e][[:digit:]-]", ",--", ",d-"),
            (r"a{,2}b{2}\101", "a{,2}bbA", "aabbA"),
            ("^a$", "a", "a\n"),
        ] {
            let [transitions, accepting] = super::automaton(pattern).unwrap();
            let transitions = transitions.to_vec::<u16>().unwrap();
            let accepting = accepting.to_vec::<bool>().unwrap();
            let step = |state: usize, byte: u8| transitions[256 * state + usize::from(byte)].into();
            assert_eq!([matching, other].map(|text| accepting[text.bytes().fold(0, step)]), [true, false], "{pattern}");
        }
        for pattern in ["(", r"\", "[a", "(?=a)", ".*a.{40}", &format!("[{}]", "[:".repeat(1 << 20))] {
            assert!(super::automaton(pattern).is_err(), "{pattern:.20}");
        }
    }
}
