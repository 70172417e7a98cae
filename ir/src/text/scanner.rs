//! Cuts text into words, strings and punctuation on demand, and makes errors that point into it.

use crate::Error;

pub type Result<T> = std::result::Result<T, Error>;

/// A place in a text, which is always at the start of a token. A copy remembers the place.
#[derive(Clone, Copy)]
pub struct Scanner<'a> {
    text: &'a str,
    offset: usize,
    /// How many brackets are open. Inside them, a line's end is only a space.
    brackets: usize,
}

const LINE_ENDS: [char; 2] = ['\n', '\r'];

pub fn is_word(character: char) -> bool {
    character.is_alphanumeric() || matches!(character, '_' | '.' | '-' | '+')
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut scanner = Self { text: text.strip_prefix('\u{feff}').unwrap_or(text), offset: 0, brackets: 0 };
        scanner.skip_lines();
        scanner
    }

    fn rest(&self) -> &'a str {
        &self.text[self.offset..]
    }

    pub fn peek(&self) -> Option<char> {
        self.rest().chars().next()
    }

    /// Moves past a token of this many bytes, and any spaces and comments after it.
    fn advance(&mut self, length: usize) {
        let mut rest = &self.rest()[length..];
        loop {
            rest = rest.trim_start_matches(|next: char| {
                next.is_whitespace() && (self.brackets > 0 || !LINE_ENDS.contains(&next))
            });
            if !rest.starts_with('#') {
                break;
            }
            rest = rest.trim_start_matches(|next| !LINE_ENDS.contains(&next));
        }
        self.offset = self.text.len() - rest.len();
    }

    fn skip_lines(&mut self) {
        self.advance(0);
        while LINE_ENDS.iter().any(|&end| self.eat(end)) {}
    }

    /// Moves past the end of this line, where nothing must be left, and past any empty lines.
    pub fn end_line(&mut self) -> Result<()> {
        if self.peek().is_some_and(|next| !LINE_ENDS.contains(&next)) {
            return Err(self.expected("the end of the line"));
        }
        self.skip_lines();
        Ok(())
    }

    /// Takes this punctuation if it comes next.
    pub fn eat(&mut self, mark: char) -> bool {
        let found = self.peek() == Some(mark);
        if found {
            match mark {
                '(' | '[' => self.brackets += 1,
                ')' | ']' => self.brackets = self.brackets.saturating_sub(1),
                _ => {}
            }
            self.advance(mark.len_utf8());
        }
        found
    }

    pub fn expect(&mut self, mark: char) -> Result<()> {
        if self.eat(mark) { Ok(()) } else { Err(self.expected(&format!("`{mark}`"))) }
    }

    /// The word that comes next, which is empty if something else does.
    pub fn peek_word(&self) -> &'a str {
        self.rest().split(|next| !is_word(next)).next().unwrap_or_default()
    }

    /// Takes this word if it comes next.
    pub fn eat_word(&mut self, word: &str) -> bool {
        let found = self.peek_word() == word;
        if found {
            self.advance(word.len());
        }
        found
    }

    /// Takes a word that `read` makes sense of. Otherwise, the error says that `wanted` was expected.
    pub fn word<T>(&mut self, wanted: &str, read: impl FnOnce(&'a str) -> Option<T>) -> Result<T> {
        let word = self.peek_word();
        let value = Some(word).filter(|word| !word.is_empty()).and_then(read).ok_or_else(|| self.expected(wanted))?;
        self.advance(word.len());
        Ok(value)
    }

    /// Takes the name of one of `all`.
    pub fn choice<T: Copy>(&mut self, all: &[T], name: fn(T) -> &'static str) -> Result<T> {
        all.iter().copied().find(|&one| self.eat_word(name(one))).ok_or_else(|| {
            self.expected(&format!("one of {}", all.iter().map(|&one| name(one)).collect::<Vec<_>>().join(", ")))
        })
    }

    /// Takes a string in double quotes, with Rust's escapes.
    pub fn string(&mut self) -> Result<String> {
        let mut rest = self.rest().strip_prefix('"').ok_or_else(|| self.expected("a string in double quotes"))?.chars();
        let mut string = String::new();
        loop {
            let here = Self { offset: self.text.len() - rest.as_str().len(), ..*self };
            match rest.next() {
                None | Some('\n' | '\r') => return Err(self.error("this string does not end on its line")),
                Some('"') => break,
                Some('\\') => string.push(unescape(&mut rest).ok_or_else(|| {
                    here.error(r#"unknown escape: the known ones are \\, \", \n, \r, \t, \0 and \u{hex}"#)
                })?),
                Some(plain) => string.push(plain),
            }
        }
        self.advance(self.rest().len() - rest.as_str().len());
        Ok(string)
    }

    /// Takes items between a pair of brackets, with commas between them and perhaps after the last.
    pub fn list<T>(
        &mut self,
        [open, close]: [char; 2],
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.expect(open)?;
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(',') && self.peek() != Some(close) {
                return Err(self.expected(&format!("`,` or `{close}`")));
            }
        }
        Ok(items)
    }

    /// Moves past one word or string, a group in brackets, or a type.
    pub fn skip_value(&mut self) -> Result<()> {
        let start = *self;
        loop {
            match self.peek() {
                Some('"') => drop(self.string()?),
                Some(next) if is_word(next) => {
                    self.advance(self.peek_word().len());
                    if self.peek() == Some('[') {
                        continue;
                    }
                }
                Some(next) if matches!(next, '(' | '[') || self.brackets > start.brackets => _ = self.eat(next),
                None if self.brackets > start.brackets => return Err(start.error("this bracket is never closed")),
                _ => return Err(self.expected("a value")),
            }
            if self.brackets == start.brackets {
                return Ok(());
            }
        }
    }

    pub fn expected(&self, wanted: &str) -> Error {
        let found = match self.peek() {
            None => "the end of the text".into(),
            Some('\n' | '\r') => "the end of the line".into(),
            Some(next) if is_word(next) => format!("`{:.40}`", self.peek_word()),
            Some(next) if next.is_control() => format!("`{}`", next.escape_debug()),
            Some(next) => format!("`{next}`"),
        };
        self.error(format!("expected {wanted}, but found {found}"))
    }

    /// An error that shows this place in its line.
    pub fn error(&self, message: impl ToString) -> Error {
        const SHOWN: usize = 80;
        let passed = &self.text[..self.offset];
        let before = passed.rsplit(LINE_ENDS).next().unwrap_or_default();
        let column = before.chars().count();
        let line = before.chars().chain(self.rest().split(LINE_ENDS).next().unwrap_or_default().chars());
        let visible = |character: char| if character.is_control() { ' ' } else { character };
        let shown: String = line.skip(column.saturating_sub(SHOWN)).take(2 * SHOWN).map(visible).collect();
        Error::Parse {
            line: passed.matches(LINE_ENDS).count() - passed.matches("\r\n").count() + 1,
            column: column + 1,
            message: message.to_string(),
            excerpt: format!("  {}\n  {}^", shown.trim_end(), " ".repeat(column.min(SHOWN))),
        }
    }
}

fn unescape(rest: &mut std::str::Chars<'_>) -> Option<char> {
    Some(match rest.next()? {
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        '0' => '\0',
        same @ ('\\' | '"') => same,
        'u' => {
            let (digits, after) = rest.as_str().strip_prefix('{')?.split_once('}')?;
            *rest = after.chars();
            char::from_u32(u32::from_str_radix(digits, 16).ok()?)?
        }
        _ => return None,
    })
}
