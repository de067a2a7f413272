//! Resolves a program name to an executable file.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};

use super::{bundle, directory, steam};
use crate::os::host::Host;
use crate::text::quote;

/// A program's file, found as a shell would find it, or within a bundle.
#[derive(Clone, Debug)]
pub struct Program {
    pub executable: PathBuf,
    /// The `.app` directory, if the executable is in one.
    pub bundle: Option<PathBuf>,
    /// The program's `argv[0]`.
    pub first_argument: OsString,
}

impl Program {
    /// `name` is a command on `PATH`, a path or a bundle.
    ///
    /// # Errors
    /// If there is no such program, the cause is an [`io::ErrorKind::NotFound`].
    pub fn find(name: &OsStr) -> Result<Self> {
        let path = Path::new(name);
        if name.as_bytes().contains(&b'/') || bundle::is_named_as_bundle(path) {
            return Self::from_path(path);
        }
        let executable = which::which(name).map_err(|_| {
            let hint =
                if path.exists() { "; put ./ before a file in the current directory" } else { "" };
            io::Error::new(io::ErrorKind::NotFound, format!("command not found{hint}"))
        });
        let executable = executable.with_context(|| path.display().to_string())?;
        Ok(Self { first_argument: name.to_owned(), ..Self::from_path(&executable)? })
    }

    pub fn from_path(path: &Path) -> Result<Self> {
        if path.is_dir() && !bundle::is_bundle(path) {
            let game = Self::from_directory(path)?;
            bail!(
                "{} is a directory, not a bundle; try {}",
                path.display(),
                quote(game.outermost_path())
            );
        }
        let executable =
            if path.is_dir() { bundle::find_executable(path)? } else { path.to_owned() };
        let metadata =
            fs::metadata(&executable).with_context(|| executable.display().to_string())?;
        ensure!(metadata.is_file(), "{} is not a regular file", executable.display());
        let bundle = bundle::find_enclosing(&executable);
        Ok(Self { first_argument: executable.clone().into(), executable, bundle })
    }

    /// Like [`Self::from_path`], but a directory resolves to the game that is installed in it.
    pub fn from_path_or_directory(path: &Path) -> Result<Self> {
        if path.is_dir() && !bundle::is_bundle(path) {
            Self::from_directory(path)
        } else {
            Self::from_path(path)
        }
    }

    fn from_directory(path: &Path) -> Result<Self> {
        let game = directory::find_game(path, Host::current());
        Self::from_path(
            &game
                .with_context(|| format!("the directory {} contains no program", path.display()))?,
        )
    }

    /// Returns the game that `arguments` start: this program, unless it is a Steam launcher.
    pub fn resolve_game(&self, arguments: &[OsString]) -> Result<Self> {
        match steam::find_game(self.executable.as_os_str(), arguments) {
            Some(game) => Self::find(game),
            None => Ok(self.clone()),
        }
    }

    /// Returns the bundle, which is the unit of signing, or else the executable.
    pub fn outermost_path(&self) -> &Path {
        self.bundle.as_ref().unwrap_or(&self.executable)
    }
}
