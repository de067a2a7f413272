//! Starts a universal program as a given architecture, through `arch(1)`.

use std::{collections::BTreeMap, env, process::Command};

use super::host::Cpu;

/// Wraps `command` in `arch`. As a system program, `arch` would drop dyld's variables or be killed
/// for them, so they are passed as `-e` arguments.
pub fn run_as(cpu: Cpu, command: &Command) -> Command {
    let mut variables: BTreeMap<_, _> = env::vars_os().map(|it| (it.0, Some(it.1))).collect();
    variables.extend(command.get_envs().map(|it| (it.0.into(), it.1.map(Into::into))));
    let mut arch = Command::new("/usr/bin/arch");
    arch.arg(format!("-{cpu}")).env_clear();
    for (name, value) in variables.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        match name.as_encoded_bytes().starts_with(b"DYLD_") {
            true => arch.arg("-e").arg([name, value].join("=".as_ref())),
            false => arch.env(name, value),
        };
    }
    arch.arg(command.get_program()).args(command.get_args());
    arch
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arch_gets_the_list_as_an_argument_and_never_loads_it() {
        let mut game = Command::new("/a b/game");
        game.arg("-x").env("DYLD_INSERT_LIBRARIES", "/p.dylib").env("KEPT", "1");
        let arch = run_as(Cpu::Arm64, &game);
        let arguments: Vec<_> = arch.get_args().collect();
        assert_eq!(arguments[0], "-arm64");
        assert!(arguments.windows(2).any(|pair| pair == ["-e", "DYLD_INSERT_LIBRARIES=/p.dylib"]));
        assert!(arguments.ends_with(&["/a b/game".as_ref(), "-x".as_ref()]));
        assert!(arch.get_envs().any(|(name, _)| name == "KEPT"));
        assert!(arch.get_envs().all(|(name, _)| name != "DYLD_INSERT_LIBRARIES"));
    }
}
