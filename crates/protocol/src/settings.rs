//! The `TINYMEMMGR_*` settings and their grammar.

use crate::modules::{MAX_NAMES, Names};

/// What every setting's name starts with.
pub const PREFIX: &str = "TINYMEMMGR_";
/// The largest block that has a size class.
pub const MAX_CLASS_SIZE: usize = 256 << 10;
/// The largest block that the injected library can serve.
pub const MAX_SIZE_LIMIT: usize = if cfg!(target_os = "linux") { 32 << 20 } else { MAX_CLASS_SIZE };
const MAX_SIZE_RANGE: &str = cfg_select! {
    target_os = "linux" => "a number of bytes from 0 to 33554432",
    _ => "a number of bytes from 0 to 262144",
};
/// The longest path or list that a setting may hold.
pub const MAX_TEXT_BYTES: usize = 1000;

/// Where the statistics go at exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stats<'a> {
    Off,
    Summary,
    /// A path, in which `%p` stands for the process id.
    Json(&'a [u8]),
}

/// One field per variable, named as the variable is after [`PREFIX`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings<'a> {
    pub off: bool,
    pub stats: Stats<'a>,
    pub zero: bool,
    /// `None` follows glibc's mmap threshold on Linux, and is [`MAX_SIZE_LIMIT`] elsewhere.
    pub max_size: Option<usize>,
    pub children: bool,
    pub check: bool,
    /// `None` selects the pool's default, here and in `release_delay_ms`.
    pub huge_pages: Option<bool>,
    pub release_delay_ms: Option<u32>,
    /// The directory in which each process leaves its [`Record`](crate::record::Record).
    pub record: Option<&'a [u8]>,
    /// Count every call into the record, as `stats` does, but print nothing.
    pub count: bool,
    /// The modules to pool, if not all of them.
    pub only: Option<Names<'a>>,
    /// Sample allocations and their call stacks into a [`Profile`](crate::profile::Profile).
    pub profile: bool,
}

/// The valid values of a setting, worded to follow "expected".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expected(pub &'static str);

impl<'a> Settings<'a> {
    pub const DEFAULT: Self = Self {
        off: false,
        stats: Stats::Off,
        zero: cfg!(target_os = "macos"),
        max_size: None,
        children: true,
        check: false,
        huge_pages: None,
        release_delay_ms: None,
        record: None,
        count: false,
        only: None,
        profile: false,
    };

    /// Applies the variable `PREFIX` + `name`. An empty value counts as unset. An unknown name is
    /// ignored, since scripts and tests share the prefix.
    ///
    /// # Errors
    /// A bad value changes nothing.
    pub fn apply(&mut self, name: &[u8], value: &'a [u8]) -> Result<(), Expected> {
        match name {
            _ if value.is_empty() => {}
            b"OFF" => self.off = parse_switch(value)?,
            b"STATS" => {
                self.stats = match parse_switch(value) {
                    Ok(true) => Stats::Summary,
                    Ok(false) => Stats::Off,
                    Err(_) => Stats::Json(parse_text(value)?),
                }
            }
            b"ZERO" => self.zero = parse_switch(value)?,
            b"MAX_SIZE" => {
                let size = parse_number(value).filter(|&size| size <= MAX_SIZE_LIMIT);
                self.max_size = Some(size.ok_or(Expected(MAX_SIZE_RANGE))?);
            }
            b"CHILDREN" => self.children = parse_switch(value)?,
            b"CHECK" => self.check = parse_switch(value)?,
            b"HUGE_PAGES" => self.huge_pages = Some(parse_switch(value)?),
            b"RELEASE_DELAY_MS" => {
                let expected = Expected("a number of milliseconds from 0 to 4294967295");
                self.release_delay_ms = Some(parse_number(value).ok_or(expected)?);
            }
            b"RECORD" => self.record = Some(parse_text(value)?),
            b"COUNT" => self.count = parse_switch(value)?,
            b"ONLY" => self.only = Some(parse_names(value)?),
            b"PROFILE" => self.profile = parse_switch(value)?,
            _ => {}
        }
        Ok(())
    }

    /// Whether every call is counted, which disables the fast paths.
    pub fn counts_calls(&self) -> bool {
        self.count || self.stats != Stats::Off
    }
}

fn parse_switch(value: &[u8]) -> Result<bool, Expected> {
    let is_any = |words: [&str; 4]| {
        words.iter().any(|word| value.trim_ascii().eq_ignore_ascii_case(word.as_bytes()))
    };
    if is_any(["1", "true", "yes", "on"]) {
        Ok(true)
    } else if is_any(["0", "false", "no", "off"]) {
        Ok(false)
    } else {
        Err(Expected("0 or 1"))
    }
}

fn parse_number<T: core::str::FromStr>(value: &[u8]) -> Option<T> {
    str::from_utf8(value.trim_ascii()).ok()?.parse().ok()
}

fn parse_text(value: &[u8]) -> Result<&[u8], Expected> {
    if value.len() <= MAX_TEXT_BYTES { Ok(value) } else { Err(Expected("at most 1000 bytes")) }
}

fn parse_names(value: &[u8]) -> Result<Names<'_>, Expected> {
    let names = Names(parse_text(value)?);
    let is_in_bounds = (1..=MAX_NAMES).contains(&names.iter().count());
    is_in_bounds.then_some(names).ok_or(Expected("1 to 64 names, with commas or colons between"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn apply_to_defaults<'a>(name: &str, value: &'a str) -> Result<Settings<'a>, Expected> {
        let mut settings = Settings::DEFAULT;
        let result = settings.apply(name.as_bytes(), value.as_bytes());
        assert!(result.is_ok() || settings == Settings::DEFAULT);
        result.map(|()| settings)
    }

    #[test]
    fn switches_accept_boolean_words() {
        for word in ["1", "true", "YES", " on\r"] {
            assert!(apply_to_defaults("OFF", word).unwrap().off);
        }
        assert!(!apply_to_defaults("CHILDREN", "No").unwrap().children);
        assert_eq!(apply_to_defaults("OFF", "2"), Err(Expected("0 or 1")));
    }

    #[test]
    fn stats_is_a_switch_or_a_path() {
        assert_eq!(apply_to_defaults("STATS", "0").unwrap().stats, Stats::Off);
        assert_eq!(apply_to_defaults("STATS", "1").unwrap().stats, Stats::Summary);
        assert_eq!(apply_to_defaults("STATS", "a b.json").unwrap().stats, Stats::Json(b"a b.json"));
    }

    #[test]
    fn numbers_are_bounded() {
        assert_eq!(apply_to_defaults("MAX_SIZE", "256").unwrap().max_size, Some(256));
        for bad in ["33554433", "-1", "1k", "99999999999999999999999"] {
            assert!(apply_to_defaults("MAX_SIZE", bad).is_err());
        }
        assert_eq!(apply_to_defaults("RELEASE_DELAY_MS", "0").unwrap().release_delay_ms, Some(0));
    }

    #[test]
    fn an_empty_value_is_unset() {
        assert_eq!(apply_to_defaults("MAX_SIZE", ""), Ok(Settings::DEFAULT));
    }
}
