//! Applies `NAME=value` strings to the settings, and checks the result against the documented grammar.

#![no_main]

use tinymemmgr_protocol::settings::{MAX_SIZE_LIMIT, MAX_TEXT_BYTES, Settings, Stats};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut settings = Settings::DEFAULT;
    for entry in bytes.split(|&byte| byte == 0) {
        let mut parts = entry.splitn(2, |&byte| byte == b'=');
        check_setting(
            &mut settings,
            parts.next().unwrap_or_default(),
            parts.next().unwrap_or_default(),
        );
    }
});

fn check_setting<'a>(settings: &mut Settings<'a>, name: &[u8], value: &'a [u8]) {
    let before = *settings;
    let accepted = settings.apply(name, value).is_ok();
    assert!(accepted || *settings == before, "a rejected value changed the settings");
    if value.is_empty() {
        assert!(accepted && *settings == before, "an empty value counts as unset");
    } else if let Some(expected) = get_expected_settings(before, name, value) {
        assert_eq!(accepted.then_some(*settings), expected);
    }
    let mut reapplied = *settings;
    assert_eq!((reapplied.apply(name, value).is_ok(), reapplied), (accepted, *settings));
}

/// Returns the expected settings, `Some(None)` for an invalid `value`, or `None` for another `name`.
fn get_expected_settings<'a>(
    old: Settings<'a>,
    name: &[u8],
    value: &'a [u8],
) -> Option<Option<Settings<'a>>> {
    let flag = match &*value.trim_ascii().to_ascii_lowercase() {
        b"1" | b"true" | b"yes" | b"on" => Some(true),
        b"0" | b"false" | b"no" | b"off" => Some(false),
        _ => None,
    };
    let text = (value.len() <= MAX_TEXT_BYTES).then_some(value);
    Some(match name {
        b"OFF" => flag.map(|off| Settings { off, ..old }),
        b"ZERO" => flag.map(|zero| Settings { zero, ..old }),
        b"CHILDREN" => flag.map(|children| Settings { children, ..old }),
        b"CHECK" => flag.map(|check| Settings { check, ..old }),
        b"HUGE_PAGES" => flag.map(|is_on| Settings { huge_pages: Some(is_on), ..old }),
        b"COUNT" => flag.map(|count| Settings { count, ..old }),
        b"PROFILE" => flag.map(|profile| Settings { profile, ..old }),
        b"RECORD" => text.map(|directory| Settings { record: Some(directory), ..old }),
        b"STATS" => flag
            .map(|on| if on { Stats::Summary } else { Stats::Off })
            .or(text.map(Stats::Json))
            .map(|stats| Settings { stats, ..old }),
        b"MAX_SIZE" => parse_number(value, MAX_SIZE_LIMIT as u64)
            .map(|size| Settings { max_size: Some(size as usize), ..old }),
        b"RELEASE_DELAY_MS" => parse_number(value, u32::MAX.into())
            .map(|ms| Settings { release_delay_ms: Some(ms as u32), ..old }),
        _ => return None,
    })
}

fn parse_number(value: &[u8], max: u64) -> Option<u64> {
    let value = value.trim_ascii();
    let digits = Some(value.strip_prefix(b"+").unwrap_or(value)).filter(|rest| !rest.is_empty())?;
    digits.iter().try_fold(0, |sum, &digit| {
        digit.is_ascii_digit().then(|| sum * 10 + u64::from(digit - b'0')).filter(|&n| n <= max)
    })
}
