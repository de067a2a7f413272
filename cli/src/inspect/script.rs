//! A script's `#!` line, as the kernel and `env` read it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::names::is_shell;
use crate::os::host::System;

pub struct Script<'a> {
    pub interpreter: &'a Path,
    /// The rest of the line.
    argument: &'a [u8],
}

impl<'a> Script<'a> {
    /// `head` is the text after `#!`. `execvp` runs a file without an interpreter with `/bin/sh`.
    pub fn parse(head: &'a [u8]) -> Self {
        let line = trim_blanks(head.split(|byte| b"\n\0".contains(byte)).next().unwrap_or(head));
        let (field, rest) = line.split_at(line.iter().position(is_blank).unwrap_or(line.len()));
        let interpreter = OsStr::from_bytes(if field.is_empty() { b"/bin/sh" } else { field });
        Self { interpreter: interpreter.as_ref(), argument: trim_blanks(rest) }
    }

    /// Returns the command that `env` will search for, unless options or variables precede it.
    /// Linux passes the rest of the line as one argument, and macOS splits it.
    pub fn get_env_command(&self, system: System) -> Option<&'a OsStr> {
        let command = match system {
            System::MacOs => self.argument.split(is_blank).next()?,
            _ => self.argument,
        };
        let is_plain = !matches!(command, [] | [b'-', ..]) && !command.contains(&b'=');
        (self.interpreter.ends_with("env") && is_plain).then(|| OsStr::from_bytes(command))
    }

    /// Whether a carriage return ends up in a path or in a shell's options. Perl accepts one.
    pub fn has_carriage_return(&self, system: System) -> bool {
        let options = self.argument.split(|&byte| byte == b'#').next();
        let fields = [
            Some(self.interpreter.as_os_str().as_bytes()),
            self.get_env_command(system).map(OsStr::as_bytes),
            options.filter(|_| is_shell(self.interpreter)),
        ];
        fields.into_iter().flatten().any(|field| field.contains(&b'\r'))
    }
}

fn is_blank(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

fn trim_blanks(text: &[u8]) -> &[u8] {
    let end = text.iter().rposition(|byte| !is_blank(byte)).map_or(0, |last| last + 1);
    &text[text[..end].iter().position(|byte| !is_blank(byte)).unwrap_or(end)..end]
}
