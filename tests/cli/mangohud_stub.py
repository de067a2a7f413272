"""A stub of the `mangohud` launcher, with the configuration rules and logs of $STUB_VERSION.

Its game runs at `fps_limit`, or else at 100 frames a second. On the pool, the last frame takes
50 ms longer.
"""

import os
import subprocess
import sys

VERSION = tuple(map(int, os.environ["STUB_VERSION"].split(".")))


def parse_settings(entries):
    pairs = (entry.split("=", 1) + ["1"] for entry in entries)
    return {key.strip(): value.strip() for key, value, *_ in pairs}


def is_on(value):
    return value.isdigit() and int(value) != 0


def read_settings():
    settings = {"legacy_layout": "1", "log_interval": "100" if VERSION < (0, 6, 9) else "0"}
    variable = os.environ.get("MANGOHUD_CONFIG")
    from_variable = parse_settings((variable or "").split(","))
    settings |= from_variable
    if variable is None or is_on(settings.get("read_cfg", "")):
        default_path = f"{os.environ['XDG_CONFIG_HOME']}/MangoHud/MangoHud.conf"
        with open(os.environ.get("MANGOHUD_CONFIGFILE", default_path), errors="replace") as file:
            settings |= parse_settings(line.split("#")[0] for line in file)
        if VERSION >= (0, 8) or is_on(settings["legacy_layout"]):
            settings |= from_variable
    return settings | parse_settings([os.environ.get("STUB_SCRIPT_SETTINGS", "")])


def format_log(settings):
    frame_ms = 1000 // int(settings.get("fps_limit", 100))
    hitch_ms = 50 * ("tinymemmgr" in os.environ.get("LD_PRELOAD", ""))
    lines = ["os,cpu,gpu", "Linux,Some CPU, with commas,llvmpipe"]
    if "log_versioning" in settings:
        lines = ["v1", "v0.0.0", "---SYSTEM INFO---", *lines, "---FRAME METRICS---"]
    lines.append("fps,frametime,cpu_load,elapsed")
    elapsed_ns, number_format = 0, os.environ.get("STUB_NUMBER_FORMAT", "")
    for time_ms in [frame_ms] * 100 + [frame_ms + hitch_ms]:
        elapsed_ns += (int(settings["log_interval"]) or time_ms) * 10**6
        frametime = time_ms * 1000 if VERSION < (0, 6, 9) else time_ms
        lines.append(f"{1000 / time_ms},{frametime},3.5,{elapsed_ns:{number_format}}")
    return lines


assert sys.argv[1] == "--dlsym"
settings = read_settings()
assert is_on(settings["autostart_log"]) and not is_on(settings.get("no_display", ""))
lines, name = format_log(settings), "game_2025-01-01_12-00-00"
files = {"launcher.csv": "\n".join([*lines[:9], ""]), f"{name}.csv": "\n".join([*lines, "100,1"])}
if is_on(settings["log_duration"]):
    files[f"{name}_summary.csv"] = "Average FPS\n" * 999
elif VERSION < (0, 6, 9):
    files = {}
game = subprocess.Popen(sys.argv[2:], stdout=subprocess.PIPE)
game.stdout.readline()
for name, text in files.items():
    with open(os.path.join(settings["output_folder"], name), "w") as file:
        file.write(text)
game.wait()
