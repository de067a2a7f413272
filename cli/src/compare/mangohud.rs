//! Reads frame times from MangoHud's log, for an OpenGL or Vulkan game that prints none.
//!
//! This follows the configuration rules and log formats of MangoHud 0.6.8 to 0.8.5.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use super::frames::Frames;
use crate::store::directories;

const SETTINGS_VARIABLE: &str = "MANGOHUD_CONFIG";
const FILE_VARIABLE: &str = "MANGOHUD_CONFIGFILE";
/// The suffix of the file that MangoHud writes when it closes a log.
const SUMMARY_SUFFIX: &str = "_summary.csv";
/// The time that a game may take to draw its first frame.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(120);

pub struct MangoHud {
    launcher: PathBuf,
}

/// One run's log.
pub struct Log {
    directory: TempDir,
    /// MangoHud takes whole seconds.
    duration_seconds: Option<u64>,
}

struct LogRow {
    elapsed_seconds: f64,
    /// The reciprocal of the last frame's time. The `frametime` column changed its unit in 0.6.9.
    frame_rate: f64,
}

impl MangoHud {
    pub fn find() -> Result<Self> {
        let launcher = which::which("mangohud").ok().context(
            "--frames needs MangoHud, which is not installed, or a pattern for the time that the \
             game prints for each frame, as in --frames='frame: ([0-9.]+) ms'",
        )?;
        Ok(Self { launcher })
    }

    /// Makes `command` log every frame of `game` after the first second, for `duration` or until it
    /// exits. The player's other settings, such as `fps_limit`, stay in effect.
    pub fn start_log(
        &self,
        command: &mut Command,
        game: &Path,
        duration: Option<Duration>,
    ) -> Result<Log> {
        // This path has none of the characters that MangoHud's two parsers treat as special.
        let directory = tempfile::tempdir_in(directories::get_fallback_directory()?)?;
        let duration_seconds = duration.map(|duration| duration.as_secs_f64().ceil() as u64);
        let overrides = format!(
            "output_folder={},autostart_log=1,log_interval=0,no_display=0,log_duration={}",
            directory.path().display(),
            duration_seconds.unwrap_or(0)
        );

        let mut wrapped = Command::new(&self.launcher);
        // Before version 0.8, only this flag reaches a game that loads OpenGL with `dlopen`.
        wrapped.arg("--dlsym").arg(command.get_program()).args(command.get_args());
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => wrapped.env(name, value),
                None => wrapped.env_remove(name),
            };
        }
        // The last value of a key wins in both the file and the variable, and both need the
        // overrides. A variable without `read_cfg` disables the file, and before version 0.8 a
        // file with `legacy_layout=0` overrides the variable.
        let config_path = directory.path().join("MangoHud.conf");
        let lines = format!("\n{}\n", overrides.replace(',', "\n"));
        fs::write(&config_path, [read_player_config(game), lines.into_bytes()].concat())?;
        wrapped.env(FILE_VARIABLE, config_path);
        if let Some(mut settings) = env::var_os(SETTINGS_VARIABLE) {
            settings.push(if settings.is_empty() { overrides } else { format!(",{overrides}") });
            wrapped.env(SETTINGS_VARIABLE, settings);
        }
        *command = wrapped;
        Ok(Log { directory, duration_seconds })
    }
}

/// Reads the first file that exists in MangoHud's search order for `game`. Versions before 0.7 do
/// not search `/etc`.
fn read_player_config(game: &Path) -> Vec<u8> {
    if let Some(path) = env::var_os(FILE_VARIABLE) {
        return fs::read(path).unwrap_or_default();
    }
    let game = fs::canonicalize(game).unwrap_or_else(|_| game.into());
    let config_home = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
    let config_home = config_home.or_else(|| Some(env::home_dir()?.join(".config")));
    let directory = config_home.unwrap_or_default().join("MangoHud");
    let paths = [
        game.with_file_name("MangoHud.conf"),
        directory.join(game.file_name().unwrap_or_default()).with_added_extension("conf"),
        "/etc/MangoHud.conf".into(),
        directory.join("MangoHud.conf"),
    ];
    paths.iter().find_map(|path| fs::read(path).ok()).unwrap_or_default()
}

impl Log {
    /// Returns the time after which a log that is still incomplete is abandoned.
    pub fn get_timeout(&self) -> Option<Duration> {
        Some(Duration::from_secs(self.duration_seconds?).saturating_add(STARTUP_TIMEOUT))
    }

    /// Version 0.6.8 may write the summary before the last rows.
    pub fn is_complete(&self) -> bool {
        let Some(seconds) = self.duration_seconds else { return false };
        let is_last = |row: &LogRow| row.elapsed_seconds >= seconds as f64;
        self.list_files().any(|file| is_summary(&file))
            && self.read_rows().map_or(true, |rows| rows.last().is_some_and(is_last))
    }

    pub fn read_frames(&self) -> Result<Frames> {
        let rows = self.read_rows()?;
        let get_interval =
            |[before, row]: &[LogRow; 2]| row.elapsed_seconds - before.elapsed_seconds;
        // With a nonzero `log_interval`, rows are periodic samples that each span several frames.
        let spans_frames = |pair: &&[LogRow; 2]| get_interval(pair) * pair[1].frame_rate > 1.5;
        ensure!(
            rows.array_windows().filter(spans_frames).count() <= rows.len() / 2,
            "MangoHud did not log every frame; remove log_interval from the settings that the \
             game's start script gives it"
        );
        Frames::new(rows.array_windows().map(get_interval).collect()).context(
            "MangoHud logged no frames. It starts a second after an OpenGL or Vulkan game begins to \
             draw, and before version 0.6.9 it needs a --duration that the game outlasts",
        )
    }

    /// Reads the longest log, since a launcher's window has one too.
    fn read_rows(&self) -> Result<Vec<LogRow>> {
        let logs = self.list_files().filter(|file| !is_summary(file));
        let longest = logs.max_by_key(|file| file.metadata().map_or(0, |it| it.len()));
        let bytes = longest.map(fs::read).transpose()?.unwrap_or_default();
        parse_log(&String::from_utf8_lossy(&bytes)).context("cannot read MangoHud's log")
    }

    fn list_files(&self) -> impl Iterator<Item = PathBuf> {
        let entries = fs::read_dir(&self.directory).into_iter().flatten().flatten();
        entries.map(|entry| entry.path()).filter(|path| path.extension() == Some("csv".as_ref()))
    }
}

fn is_summary(file: &Path) -> bool {
    file.as_os_str().as_encoded_bytes().ends_with(SUMMARY_SUFFIX.as_bytes())
}

/// Parses the rows after the column header. The lines before it and the columns between `fps` and
/// `elapsed`, which is in nanoseconds, vary by version and with `log_versioning`.
fn parse_log(log: &str) -> Result<Vec<LogRow>> {
    // A terminated game may leave a partial line.
    let log = &log[..log.rfind('\n').map_or(0, |end| end + 1)];
    let mut lines = (1..).zip(log.lines().map(str::trim)).filter(|(_, line)| !line.is_empty());
    let is_header = |line: &str| line.starts_with("fps,") && line.ends_with(",elapsed");
    let Some((_, header)) = lines.find(|(_, line)| is_header(line)) else {
        ensure!(log.is_empty(), "it has no header with the columns fps and elapsed");
        return Ok(Vec::new());
    };
    let column_count = header.split(',').count();
    let parse_row = |line: &str| {
        let fields: Vec<_> = line.split(',').collect();
        let elapsed_ns: u64 =
            fields.last().filter(|_| fields.len() == column_count)?.parse().ok()?;
        Some(LogRow {
            elapsed_seconds: elapsed_ns as f64 / 1e9,
            frame_rate: fields[0].parse().ok()?,
        })
    };
    let mut rows: Vec<LogRow> = Vec::new();
    for (line_number, line) in lines {
        let Some(row) = parse_row(line) else {
            bail!(
                "line {line_number} is not {column_count} plain numbers: {line:?}; if the game \
                 sets a locale, put LC_ALL=C before it"
            );
        };
        let is_later = rows.last().is_none_or(|it| it.elapsed_seconds <= row.elapsed_seconds);
        ensure!(is_later, "elapsed decreases at line {line_number}, so two logs share the file");
        rows.push(row);
    }
    Ok(rows)
}
