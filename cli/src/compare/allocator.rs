//! The allocators in a comparison, and how each is injected.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;

use crate::compare::Role;
use crate::inspect::{Format, Image, InjectionError};
use crate::launch::Launch;
use crate::launch::settings::{PoolFlags, SettingFlags, get_variable_name};

/// The pool with some flags changed.
#[derive(Clone, Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
pub struct Variant {
    #[arg(skip)]
    text: String,
    #[command(flatten)]
    flags: PoolFlags,
}

pub struct AllocatorConfig {
    pub name: String,
    pub role: Role,
    library: Option<PathBuf>,
    /// For the pool and its variants.
    pub settings: Option<SettingFlags>,
    /// The injection error of the first program, which may be only a launcher.
    pub injection_error: Option<InjectionError>,
}

impl Variant {
    pub fn parse(text: &str) -> Result<Self> {
        let arguments = shlex::split(text).context("a quote is not closed")?;
        ensure!(!arguments.is_empty(), "expected flags, such as '--max-size 512'");
        let parsed = Self::try_parse_from(arguments).map_err(|error| {
            let message = error.to_string();
            let first = message.lines().next().unwrap_or_default().trim_start_matches("error: ");
            anyhow::anyhow!("{first}; expected flags, such as '--max-size 512'")
        })?;
        Ok(Self { text: text.trim().into(), ..parsed })
    }
}

impl AllocatorConfig {
    /// The system, the pool, its variants and the rivals, in that order.
    pub fn list_all(
        launch: &Launch,
        pool: &PoolFlags,
        variants: &[Variant],
        rivals: &[PathBuf],
    ) -> Result<Vec<Self>> {
        let (name, role) = ("system".into(), Role::System);
        let system = Self { name, role, library: None, settings: None, injection_error: None };
        let mut all = vec![system, Self::for_pool(launch, "tinymemmgr".into(), Role::Pool, pool)?];
        for Variant { text, flags } in variants {
            let (name, flags) = (format!("tinymemmgr {text}"), pool.with_overrides(flags));
            all.push(Self::for_pool(launch, name, Role::Variant, &flags)?);
        }
        for library in rivals {
            let duplicates = rivals.iter().filter(|other| other.file_name() == library.file_name());
            let name = library.file_name().filter(|_| duplicates.count() == 1);
            let name = name.unwrap_or(library.as_os_str()).display().to_string();
            all.push(Self::for_rival(launch, name, library)?);
        }
        Ok(all)
    }

    fn for_pool(launch: &Launch, name: String, role: Role, flags: &PoolFlags) -> Result<Self> {
        ensure!(
            !flags.settings.counts_calls(),
            "counting calls slows the pool, so a comparison takes neither --stats nor --count, \
             nor their variables; use --report"
        );
        let library = flags.get_library_path()?;
        let (injection_error, settings) =
            (check_injection(launch, &library)?, Some(flags.settings.clone()));
        Ok(Self { name, role, library: Some(library), settings, injection_error })
    }

    /// Another allocator writes no record, so check in advance that it will be in use.
    fn for_rival(launch: &Launch, name: String, library: &Path) -> Result<Self> {
        let injection_error = check_injection(launch, library)?;
        if let Some(injection_error) =
            injection_error.as_ref().filter(|error| !error.allows_injection())
        {
            bail!("--against cannot reach the program: {}", injection_error.get_reason());
        }
        let image = Image::open(library)?;
        let format = image.parse_format()?;
        // On macOS an allocator may take over by a zone, which does not show in its symbols.
        let replaces_malloc = matches!(format, Format::MachO(_)) || format.defines_malloc();
        ensure!(replaces_malloc, "{} does not replace malloc", library.display());
        Ok(Self {
            name,
            role: Role::Rival,
            library: Some(library.into()),
            settings: None,
            injection_error,
        })
    }

    pub fn build_command(&self, launch: &Launch) -> Result<Command> {
        let is_safe = self.injection_error.as_ref().is_none_or(InjectionError::allows_injection);
        let mut command = launch.build_command(self.library.as_deref().filter(|_| is_safe))?;
        match &self.settings {
            Some(settings) => settings.apply_to(&mut command),
            // The program may link the pool, or be a script that inserts it.
            None => _ = command.env(get_variable_name("off"), "1"),
        }
        Ok(command)
    }
}

/// Fails if `library` cannot be injected. If a child of the program could still load it, returns
/// the most severe error instead.
fn check_injection(launch: &Launch, library: &Path) -> Result<Option<InjectionError>> {
    let errors = launch.find_launch_errors(library)?;
    let is_final = |error: &&InjectionError| {
        !error.allows_injection() && !matches!(error, InjectionError::ProtectedInterpreter(_))
    };
    if let Some(injection_error) = errors.iter().find(is_final) {
        let game = launch.game.outermost_path().display();
        bail!("cannot compare {game}: {}", injection_error.describe(&launch.game));
    }
    Ok(errors.into_iter().min_by_key(InjectionError::allows_injection))
}
