//! The programs that benchmarks run, and their arguments.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;
use tinymemmgr_workloads::Input;

use crate::dependencies::get_project_path;

/// Adds a program's arguments and environment, and writes its files into the run's home directory.
pub type Setup = fn(&mut Command, Input, &Path) -> Result<()>;

#[derive(Clone, Copy)]
pub enum Workload {
    /// The `workload` program, with these arguments.
    Synthetic(&'static str),
    /// Its Mach-O build, through the command in `TINYMEMMGR_MACHO_RUNNER`.
    MachO(&'static str),
    /// The `direct` program, which has allocators linked in.
    Direct(&'static str),
    Program(Program),
}

/// An external program, which prints no report of the allocator that served it.
#[derive(Clone, Copy)]
pub struct Program {
    /// Its name in `provide.sh`.
    pub name: &'static str,
    pub setup: Setup,
    /// If not empty, only the lines of output with this text are compared, and there must be one.
    pub result_marker: &'static str,
    pub refuses_root: bool,
}

impl Program {
    pub const fn new(name: &'static str, setup: Setup) -> Self {
        Self { name, setup, result_marker: "", refuses_root: false }
    }
}

impl Workload {
    /// Its name in `provide.sh`.
    pub fn get_program_name(self) -> &'static str {
        match self {
            Self::Synthetic(_) => "workload",
            Self::MachO(_) => "macho-workload",
            Self::Direct(_) => "direct",
            Self::Program(program) => program.name,
        }
    }

    pub fn set_up(self, command: &mut Command, input: Input, home: &Path) -> Result<()> {
        match self {
            Self::Synthetic(arguments) | Self::MachO(arguments) | Self::Direct(arguments) => {
                let mix = input.mix.to_possible_value().expect("every mix has a name");
                command.arg(format!("--seed={}", input.seed));
                command.arg(format!("--scale={}", input.scale));
                command.args(["--mix", mix.get_name()]).args(arguments.split(' '));
                Ok(())
            }
            Self::Program(program) => (program.setup)(command, input, home),
        }
    }
}

pub const EMPTY: Program = Program::new("empty", |_, _, _| Ok(()));
pub const CONTAINERS: Program =
    Program::new("containers", |it, input, _| add_seed_and_scale(it, input));
pub const OGRE: Program = Program { name: "ogre", ..CONTAINERS };

pub const CMAKE: Program = Program::new("cmake", |command, input, _| {
    command.arg(format!("-DSEED={}", input.seed));
    command.arg(format!("-DROUNDS={}", input.scaled(6000)));
    add_source(command.arg("-P"), "assets.cmake");
    Ok(())
});

pub const LUA: Program = Program::new("lua", |command, input, _| {
    add_seed_and_scale(add_source(command, "entities.lua"), input)
});

pub const PYTHON: Program = Program::new("python", |command, input, _| {
    command.env("PYTHONMALLOC", "malloc").env("PYTHONHASHSEED", input.seed.to_string());
    add_seed_and_scale(add_source(command, "quests.py"), input)
});

pub const PERL: Program = Program::new("perl", |command, input, _| {
    command.env("PERL_HASH_SEED", input.seed.to_string());
    add_seed_and_scale(add_source(command, "dialogue.pl"), input)
});

pub const JQ: Program = Program::new("jq", |command, input, _| {
    command.args(["-n", "--argjson", "seed", &input.seed.to_string()]);
    command.args(["--argjson", "scale", &input.scale.to_string()]);
    add_source(command.arg("-f"), "scores.jq");
    Ok(())
});

/// The source is the same at every seed and scale.
pub const CLANG: Program = Program::new("clang", |command, _, _| {
    add_source(command.args(["-std=c++17", "-O1", "-S", "-o", "-"]), "containers.cpp");
    Ok(())
});
pub const GCC: Program = Program { name: "gcc", ..CLANG };

fn add_seed_and_scale(command: &mut Command, input: Input) -> Result<()> {
    command.args([input.seed.to_string(), input.scale.to_string()]);
    Ok(())
}

fn add_source<'a>(command: &'a mut Command, file: &str) -> &'a mut Command {
    command.arg(get_project_path("bench/programs").join(file))
}
