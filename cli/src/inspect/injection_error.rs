//! The conditions that prevent injection, each with its reason and its fix.

use std::path::PathBuf;

use super::locate::Program;
use crate::os::host::{Cpu, System};
use crate::text::quote;
use InjectionError::*;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InjectionError {
    NotExecutable,
    /// Has an execute bit, but not for this user or on this mount.
    NotPermitted,
    MissingInterpreter(PathBuf),
    InterpreterLoop,
    MissingLoader(PathBuf),
    /// Libraries, or versions of them.
    MissingLibraries(Vec<String>),
    WindowsLineEndings,
    /// Setuid, setgid or file capabilities.
    Privileged,
    Sanitizer,
    ThirtyTwoBit,
    WrongProcessor,
    WrongSystem(System),
    /// Wine's loader, which accepts the library but runs Windows programs.
    Wine,
    Static,
    Musl,
    Arm64e,
    /// The library has no code for the processor that the program runs on.
    MissingSlice(Cpu),
    /// Holds the missing entitlements.
    HardenedRuntime(Vec<&'static str>),
    RestrictedSignature,
    RestrictSegment,
    ProtectedPath,
    ProtectedInterpreter(PathBuf),
    Quarantined(PathBuf),
    /// dyld kills a program if it refuses an inserted library.
    QuarantinedLibrary(PathBuf),
    FailedCheck {
        library: PathBuf,
        check: &'static str,
        reason: String,
    },
}

impl InjectionError {
    /// Whether the library can stay in the preload list, so that child processes load it.
    pub fn allows_injection(&self) -> bool {
        self.allows_children() || matches!(self, Quarantined(_))
    }

    /// Whether the error affects only this program, which may be the game's launcher.
    pub fn allows_children(&self) -> bool {
        matches!(self, Static | ThirtyTwoBit)
    }

    /// Whether the program cannot start, with the pool or without.
    pub fn is_fatal(&self) -> bool {
        self.is_missing_file()
            || matches!(self, NotExecutable | NotPermitted | InterpreterLoop | WindowsLineEndings)
    }

    /// Whether a container, such as Steam's runtime, could supply the missing file.
    pub fn is_missing_file(&self) -> bool {
        matches!(self, MissingInterpreter(_) | MissingLoader(_) | MissingLibraries(_))
    }

    /// The reason and the fix, on one line.
    pub fn describe(&self, program: &Program) -> String {
        format!("{}. {}", self.get_reason(), self.get_fix(program))
    }

    /// A stable name, for scripts.
    pub fn id(&self) -> &'static str {
        match self {
            NotExecutable | NotPermitted => "not-executable",
            InterpreterLoop => "interpreter-loop",
            MissingLoader(_) => "missing-loader",
            MissingLibraries(_) => "missing-library",
            MissingInterpreter(_) => "missing-interpreter",
            WindowsLineEndings => "windows-line-endings",
            Privileged => "setuid",
            Sanitizer => "sanitizer",
            ThirtyTwoBit => "32-bit",
            WrongProcessor => "wrong-processor",
            WrongSystem(System::Windows) | Wine => "windows",
            WrongSystem(System::DotNet) => "dotnet",
            WrongSystem(_) => "wrong-system",
            Static => "static",
            Musl => "musl",
            Arm64e => "arm64e",
            MissingSlice(_) => "missing-slice",
            HardenedRuntime(_) => "hardened-runtime",
            RestrictedSignature => "restricted-signature",
            RestrictSegment => "restrict-segment",
            ProtectedPath => "protected-path",
            ProtectedInterpreter(_) => "protected-interpreter",
            Quarantined(_) | QuarantinedLibrary(_) => "quarantine",
            FailedCheck { .. } => "failed-check",
        }
    }

    /// Returns a clause whose subject, "it", is the program.
    pub fn get_reason(&self) -> String {
        match self {
            NotExecutable => "it is not marked as executable".into(),
            MissingInterpreter(path) => {
                let state = if path.exists() { "cannot be run" } else { "does not exist" };
                format!("its interpreter {} {state}", quote(path))
            }
            NotPermitted => "you may not run it, or its disk is mounted noexec".into(),
            InterpreterLoop => "its interpreters are scripts nested more than 5 deep".into(),
            MissingLoader(path) => format!("its loader {} does not exist", path.display()),
            MissingLibraries(names) => {
                format!("it needs {}, which the loader does not find", names.join(", "))
            }
            WindowsLineEndings => "its lines end in carriage returns, as on Windows".into(),
            Privileged => "it is setuid, setgid or has file capabilities, and the loader \
                                 inserts no library into a program that gains privileges"
                .into(),
            Sanitizer => "it uses a sanitizer, which must be the only allocator".into(),
            ThirtyTwoBit => {
                "it is a 32-bit program, so only 64-bit ones that it starts can be pooled".into()
            }
            WrongProcessor => "it has no code for this machine's processor".into(),
            WrongSystem(System::Windows) => {
                "it is a Windows program, and Proton and Wine serve its heap without malloc".into()
            }
            Wine => "it is Wine, which serves a Windows program's heap without malloc".into(),
            WrongSystem(System::DotNet) => {
                "it is a .NET assembly, which a runtime has to start".into()
            }
            WrongSystem(system) => format!("it is a {system} program"),
            Static => {
                "it is statically linked, so only programs that it starts can be pooled".into()
            }
            Musl => "it is built for musl, and the library needs glibc".into(),
            Arm64e => "it has an arm64e slice, which cannot load an arm64 library".into(),
            MissingSlice(cpu) => {
                format!("it runs as {cpu}, and the library has no such code")
            }
            HardenedRuntime(missing) => {
                format!("it has the hardened runtime without {}", missing.join(" and "))
            }
            RestrictedSignature => "its signature refuses inserted libraries".into(),
            RestrictSegment => {
                "it has a __RESTRICT segment, so dyld ignores inserted libraries".into()
            }
            ProtectedPath => "System Integrity Protection (SIP) covers it".into(),
            ProtectedInterpreter(path) => format!(
                "it is a script, and System Integrity Protection (SIP) makes {} drop the injection",
                path.display()
            ),
            FailedCheck { check, reason, .. } => {
                format!("the library failed the \"{check}\" check on this machine ({reason})")
            }
            Quarantined(path) | QuarantinedLibrary(path) => {
                format!("{} is in quarantine, so macOS may refuse to load it", path.display())
            }
        }
    }

    /// Returns a sentence that ends with the command to type, if there is one.
    pub fn get_fix(&self, program: &Program) -> String {
        let codesign =
            format!("codesign --force --deep --sign - {}", quote(program.outermost_path()));
        let program = quote(&program.executable);
        match self {
            NotExecutable => format!("Type: chmod +x {program}"),
            MissingInterpreter(_) => "Install it, or correct the script's first line.".into(),
            NotPermitted => "Run a copy of your own, on another disk.".into(),
            InterpreterLoop => "Correct the script's first line.".into(),
            MissingLoader(_) => "Install the C library that it was built for.".into(),
            MissingLibraries(_) => "Install what is missing, unless the game's start script or Steam supplies it.".into(),
            WindowsLineEndings => format!("Type: perl -pi -e 's/\\r\\n?/\\n/g' {program}"),
            Privileged => format!("Run a plain copy. Type: cat {program} > copy && chmod +x copy"),
            Sanitizer => "Use a build without -fsanitize.".into(),
            ThirtyTwoBit => "Use the 64-bit build, if there is one.".into(),
            WrongProcessor => "Use the build for this machine.".into(),
            WrongSystem(System::DotNet) => format!(
"Use the game's native launcher, or a runtime outside Wine and Proton. Only native \
                 code gains, since objects are in the runtime's own heap. Type: tinymemmgr run \
                 mono {program}"
),
WrongSystem(_) | Wine => "Use the native build, if there is one.".into(),
            Static => "Use a dynamically linked build, or link the pool in from source.".into(),
            Musl => "Use the build for glibc.".into(),
            Arm64e => format!(
                "Run a copy without that slice. Type: lipo {program} -remove arm64e -output copy \
                 && codesign --force --sign - copy"
            ),
            MissingSlice(_) => "Use the release archive, which is universal, or install again \
                                      after: rustup target add x86_64-apple-darwin aarch64-apple-darwin"
                .into(),
            HardenedRuntime(_) => format!(
                "If you build it, sign it with both entitlements. Otherwise keep a backup and \
                 replace its signature. Type: {codesign}"
            ),
            RestrictedSignature => {
                format!("Keep a backup and replace its signature. Type: {codesign}")
            }
            RestrictSegment => "Link it without -sectcreate __RESTRICT __restrict.".into(),
            ProtectedPath => "Use a build from outside the system, such as Homebrew's. If it only starts the game, as a shell does, wrap the game's own command instead.".into(),
            ProtectedInterpreter(_) => {
                let own_path = quote(std::env::current_exe().unwrap_or_else(|_| "tinymemmgr".into()));
                format!("Wrap the script's final command instead: exec {own_path} run -- GAME \"$@\"")
            }
            FailedCheck { library, .. } => {
                format!("For a full report, type: tinymemmgr doctor --library {}", quote(library))
            }
            Quarantined(path) | QuarantinedLibrary(path) => {
                format!("Type: xattr -dr com.apple.quarantine {}", quote(path))
            }
        }
    }
}
