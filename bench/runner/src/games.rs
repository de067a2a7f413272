//! The games, headless. A server listens on loopback only, and announces nothing.
//!
//! The three main games each have a long form, which runs for 15 s or more so that pages age as in
//! real play, and a short form of a second or two, which loads at full speed.

use std::fs;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use tinymemmgr_workloads::Input;

use crate::dependencies::get_project_path;
use crate::workload::Program;

pub const GODOT: Program = Program {
    result_marker: "checksum",
    ..Program::new("godot", |command, input, _| set_up_godot(command.env("PACED", "1"), input))
};
pub const GODOT_SHORT: Program =
    Program { setup: |command, input, _| set_up_godot(command.env("PACED", "0"), input), ..GODOT };

fn set_up_godot(command: &mut Command, input: Input) -> Result<()> {
    command.env("SEED", input.seed.to_string()).env("SCALE", input.scale.to_string());
    command.env("ACTOR_SCRIPT", input.select("actor", "vehicle"));
    command.arg("--path").arg(get_project_path("bench/games/godot")).args(["--fixed-fps", "60"]);
    Ok(())
}

/// Not paced: it takes about 8 s of CPU time, and so twice that in a pair.
pub const WESNOTH: Program =
    Program::new("wesnoth", |command, input, _| set_up_wesnoth(command, input, 120));
pub const WESNOTH_SHORT: Program =
    Program::new("wesnoth", |command, input, _| set_up_wesnoth(command, input, 8));

/// Plays `match_count` matches of one turn each, because longer matches diverge between runs.
fn set_up_wesnoth(command: &mut Command, input: Input, match_count: usize) -> Result<()> {
    let (map, first_side, second_side) =
        input.select(("The_Freelands", "Loyalists", "Undead"), ("Den_of_Onis", "Drakes", "Rebels"));
    let arguments = format!(
        "--nogui --nosound --nomusic --nocache --nodelay --rng-seed {} --multiplayer \
         --scenario multiplayer_{map} --controller 1:ai --controller 2:ai --side 1:{first_side} \
         --side 2:{second_side} --turns 1 --multiplayer-repeat {} --exit-at-end",
        input.seed,
        input.scaled(match_count),
    );
    command.env("SDL_VIDEODRIVER", "dummy").args(arguments.split(' '));
    Ok(())
}

pub const MINETEST: Program = Program {
    result_marker: "generated",
    ..Program::new("minetest", |command, input, home| {
        set_up_minetest(command, input, home, 30, 0.5)
    })
};
pub const MINETEST_SHORT: Program = Program {
    setup: |command, input, home| set_up_minetest(command, input, home, 14, 0.0),
    ..MINETEST
};

/// Generates `chunk_count` map chunks of about 4 MiB, `interval_seconds` apart.
fn set_up_minetest(
    command: &mut Command,
    input: Input,
    home: &Path,
    chunk_count: usize,
    interval_seconds: f64,
) -> Result<()> {
    let settings = format!(
        "bind_address = 127.0.0.1\nipv6_server = false\nserver_announce = false\n\
         fixed_map_seed = {}\nnum_emerge_threads = 1\nmg_name = {}\n\
         bench_chunks = {}\nbench_interval = {interval_seconds}\n",
        input.seed,
        input.select("v7", "valleys"),
        input.scaled(chunk_count),
    );
    fs::write(home.join("minetest.conf"), settings)?;
    fs::create_dir_all(home.join("world/worldmods"))?;
    fs::write(home.join("world/world.mt"), "gameid = minetest\nbackend = sqlite3\n")?;
    symlink(get_project_path("bench/games/minetest"), home.join("world/worldmods/bench"))?;
    let port = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    command.args(format!("--config minetest.conf --world world --port {port}").split(' '));
    Ok(())
}

pub const FREECIV: Program = Program {
    result_marker: "Removing player",
    refuses_root: true,
    ..Program::new("freeciv", |command, input, home| {
        let script = format!(
            "rulesetdir {}\nset gameseed {seed}\nset mapseed {seed}\nset aifill 7\nset minplayers 0\n\
             set timeout -1\nset endturn {}\nset autosaves \"\"\nhard\nstart\n",
            input.select("civ2civ3", "classic"),
            input.scaled(input.select(18, 11)),
            seed = input.seed,
        );
        fs::write(home.join("game.serv"), script)?;
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        command.args(["--bind", "127.0.0.1", "--Announce", "none", "--port", &port.to_string()]);
        command.args(["--read", "game.serv", "--exit-on-end"]);
        Ok(())
    })
};

/// Plays the busy map behind the title screen, with no video, sound or server.
pub const OPENTTD: Program = Program::new("openttd", |command, input, _| {
    command.args(["-v", &format!("null:ticks={}", input.scaled(600)), "-s", "null", "-m", "null"]);
    command.args(["-G", &input.seed.to_string(), "-x", "-Q", "-c", "./openttd.cfg"]);
    Ok(())
});
