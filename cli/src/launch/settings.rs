//! A flag for each of the library's settings, checked by the library's own grammar.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Arg, ArgAction, ArgMatches, Args, FromArgMatches};
use tinymemmgr_protocol::modules::{Names, UNMATCHED};
use tinymemmgr_protocol::settings::{Expected, PREFIX, Settings, Stats};

use crate::store::records::{ProcessRecord, RecordDirectory};
use crate::store::{history, library};
use crate::text;

/// How a flag takes its value, and the value's name in the help.
enum Value {
    /// After `=`. The flag alone means 1.
    Optional(&'static str),
    Required(&'static str),
    /// Each use adds to a list.
    Repeated(&'static str),
}

const SWITCH: Value = Value::Optional("0|1");

/// Each flag is its variable's name in lower case.
const FLAGS: [(&str, Value, &str); 11] = [
    ("off", SWITCH, "Forward every call to the system allocator"),
    ("stats", Value::Optional("FILE"), "Print statistics at exit, or write them as JSON"),
    ("zero", SWITCH, "Zero small blocks (default: 1 on macOS, 0 on Linux)"),
    ("max-size", Value::Required("BYTES"), "The largest block to pool"),
    ("only", Value::Repeated("MODULE"), "Pool only what this library or executable allocates"),
    ("children", SWITCH, "Pool child processes too (default: 1)"),
    ("check", SWITCH, "Catch invalid frees and writes after free"),
    ("huge-pages", SWITCH, "Back the pool with huge pages (Linux)"),
    ("release-delay-ms", Value::Required("MS"), "How long unused pages stay resident"),
    ("record", Value::Required("DIR"), "Where each process writes its record"),
    ("count", SWITCH, "Count every call in the record, which is slower"),
];

/// The settings that were given as flags. They override the environment.
#[derive(Clone, Default)]
pub struct SettingFlags {
    values: Vec<(&'static str, OsString)>,
}

/// The flags of every subcommand that starts a program.
#[derive(Args, Clone, Default)]
pub struct PoolFlags {
    /// Insert this build of the library instead of the embedded one
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// Under Rosetta, leave a universal program translated too
    #[arg(long)]
    pub keep_rosetta: bool,
    #[command(flatten)]
    pub settings: SettingFlags,
}

impl PoolFlags {
    pub fn get_library_path(&self) -> Result<PathBuf> {
        self.library.clone().map_or_else(library::install_for_launch, Ok)
    }

    /// Returns these flags, overridden by those in `changes`.
    pub fn with_overrides(&self, changes: &Self) -> Self {
        let mut changed = changes.clone();
        changed.library = changed.library.or(self.library.clone());
        let is_kept =
            |(flag, _): &&(&str, _)| changes.settings.values.iter().all(|it| it.0 != *flag);
        changed.settings.values.extend(self.settings.values.iter().filter(is_kept).cloned());
        changed
    }
}

impl SettingFlags {
    pub fn apply_to(&self, command: &mut Command) {
        command.envs(self.values.iter().map(|(flag, value)| (get_variable_name(flag), value)));
    }

    /// Returns the setting's effective value, from its flag or else from the environment.
    pub fn get_value(&self, flag: &str) -> Option<OsString> {
        let value = self.values.iter().find(|(name, _)| *name == flag).map(|(_, value)| value);
        value
            .cloned()
            .or_else(|| std::env::var_os(get_variable_name(flag)))
            .filter(|text| !text.is_empty())
    }

    /// Sets `command`'s record directory: the user's, else `default`, else a temporary one. A
    /// nested launch shares the outer launch's directory only if that one counts calls or waits.
    pub fn set_record_directory(
        &self,
        command: &mut Command,
        default: Option<PathBuf>,
    ) -> Result<RecordDirectory> {
        let chosen = self.get_value("record").map(PathBuf::from);
        let chosen = chosen
            .filter(|directory| !history::is_record_directory(directory) || self.counts_calls());
        let records = RecordDirectory::create(chosen.or(default))?;
        command.env(get_variable_name("record"), records.path());
        Ok(records)
    }

    /// Describes the `--only` names that matched in no process of the run. Returns `None` while any
    /// process is alive, since it may still load the module.
    pub fn describe_unmatched_names(&self, processes: &[ProcessRecord]) -> Option<String> {
        let list =
            self.get_value("only").filter(|_| !processes.iter().any(ProcessRecord::is_alive))?;
        let matched =
            processes.iter().filter_map(ProcessRecord::matched_names).reduce(|a, b| a | b)?;
        let names = Names(list.as_bytes()).outside(matched);
        let names: Vec<_> = names.map(|name| text::quote(OsStr::from_bytes(name))).collect();
        let hint = "tinymemmgr profile lists those that can";
        (!names.is_empty())
            .then(|| format!("--only {} {UNMATCHED}; {hint}", names.join(" --only ")))
    }

    /// Whether the program would count every call, and so run slower than it can.
    pub fn counts_calls(&self) -> bool {
        ["stats", "count"].into_iter().any(|flag| {
            let value = self.get_value(flag).unwrap_or_default();
            parse(flag, &value).is_ok_and(|settings| settings.counts_calls())
        })
    }
}

pub fn has_optional_value(flag: &str) -> bool {
    FLAGS.iter().any(|(name, value, _)| *name == flag && matches!(value, Value::Optional(_)))
}

/// The name of a flag's environment variable.
pub fn get_variable_name(flag: &str) -> String {
    format!("{PREFIX}{}", flag.to_uppercase().replace('-', "_"))
}

fn parse<'a>(flag: &str, value: &'a OsStr) -> Result<Settings<'a>, String> {
    let mut settings = Settings::DEFAULT;
    let applied =
        settings.apply(&get_variable_name(flag).as_bytes()[PREFIX.len()..], value.as_bytes());
    applied.map(|()| settings).map_err(|Expected(expected)| format!("expected {expected}"))
}

/// Validates `value`, and makes a path absolute, since the program may change its directory.
fn validate_value(flag: &str, mut value: OsString) -> Result<OsString, String> {
    let settings = parse(flag, &value)?;
    if matches!(settings.stats, Stats::Json(_)) || settings.record.is_some() {
        value = std::path::absolute(&value).map_err(|error| error.to_string())?.into();
        parse(flag, &value)?;
    }
    Ok(value)
}

impl Args for SettingFlags {
    fn augment_args(command: clap::Command) -> clap::Command {
        command.args(FLAGS.map(|(flag, value, help)| {
            let argument =
                Arg::new(flag).long(flag).help(help).help_heading("Settings").value_parser(
                    OsStringValueParser::new().try_map(move |text| validate_value(flag, text)),
                );
            match value {
                Value::Required(name) => argument.value_name(name),
                Value::Repeated(name) => argument.value_name(name).action(ArgAction::Append),
                Value::Optional(name) => argument
                    .value_name(name)
                    .num_args(0..=1)
                    .require_equals(true)
                    .default_missing_value("1"),
            }
        }))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for SettingFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let get_values = |flag| {
            let values: Vec<OsString> = matches.get_many(flag)?.cloned().collect();
            Some((flag, values.join(OsStr::new(":"))))
        };
        Ok(Self { values: FLAGS.iter().filter_map(|(flag, ..)| get_values(*flag)).collect() })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
