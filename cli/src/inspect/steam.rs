//! Parses Steam's `%command%` on Linux: a chain of Steam's launchers that ends with the game.

use std::ffi::{OsStr, OsString};
use std::path::Path;

/// Each of these executes the arguments after its `--`.
const LAUNCHERS: [&str; 6] = [
    "steam-launch-wrapper",
    "reaper",
    "steam-runtime-launch-client",
    "_v2-entry-point",
    "scout-on-soldier-entry-point-v2",
    "pressure-vessel-unruntime",
];

/// Returns the game that `program` starts, if `program` is one of Steam's launchers.
pub fn find_game<'a>(program: &OsStr, arguments: &'a [OsString]) -> Option<&'a OsStr> {
    let skipped = match Path::new(program).file_name()?.to_str()? {
        // Its first argument is a verb.
        "proton" => 1,
        name if LAUNCHERS.contains(&name) => {
            arguments.iter().position(|argument| argument == "--")? + 1
        }
        _ => return None,
    };
    let (next, rest) = arguments.get(skipped..)?.split_first()?;
    Some(find_game(next, rest).unwrap_or(next))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn game(line: &str) -> Option<String> {
        let arguments: Vec<OsString> = line.split(' ').map(Into::into).collect();
        find_game(&arguments[0], &arguments[1..]).map(|game| game.display().to_string())
    }

    #[test]
    fn the_chain_ends_at_the_game_whatever_its_arguments() {
        let chain = "/s/steam-launch-wrapper -- /s/reaper SteamLaunch AppId=1 -- \
                     /r/_v2-entry-point --verb=waitforexitandrun --";
        assert_eq!(game(&format!("{chain} /g/game -- x")).unwrap(), "/g/game");
        assert_eq!(game(&format!("{chain} /p/proton waitforexitandrun g.exe")).unwrap(), "g.exe");
        assert_eq!(game("/g/game -- x"), None);
        assert_eq!(game("reaper song.rpp"), None);
    }
}
