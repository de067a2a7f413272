"""Prints the licence notices of the crates that are linked into a platform's release archive.

Usage: list_licenses.py host | macos | linux-x86_64 | linux-aarch64
"""

import json
import re
import subprocess
import sys
from pathlib import Path

TARGETS = {
    "host": ["host-tuple"],
    "macos": ["aarch64-apple-darwin", "x86_64-apple-darwin"],
    "linux-x86_64": ["x86_64-unknown-linux-gnu"],
    "linux-aarch64": ["aarch64-unknown-linux-gnu"],
}
SHIPPED_PACKAGES = ["tinymemmgr", "tinymemmgr-cli", "tinymemmgr-engine"]
NOTICE_FILE = re.compile(r"(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)
PREAMBLE = """The programs and libraries in this archive contain Rust's standard library (MIT OR Apache-2.0,
copyright the Rust Project Developers) and the unmodified crates below. The source of each crate is
available from its repository, and from the crate registry under its name and version."""


def run_cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], text=True)


def main() -> None:
    targets = TARGETS[sys.argv[1]]
    tree = run_cargo(
        "tree",
        "--edges=normal,no-proc-macro",
        "--prefix=none",
        *(f"--package={name}" for name in SHIPPED_PACKAGES),
        *(f"--target={target}" for target in targets),
    )
    linked = set(re.findall(r"^(\S+) v(\S+)", tree, re.MULTILINE))
    filters = (f"--filter-platform={target}" for target in targets)
    print(PREAMBLE)
    for package in json.loads(run_cargo("metadata", "--format-version=1", *filters))["packages"]:
        if package["source"] is None or (package["name"], package["version"]) not in linked:
            continue
        print(f"\n{'=' * 80}\n{package['name']} {package['version']} ({package['license']})")
        print(*filter(None, [package["repository"], *package["authors"]]), sep="\n")
        for path in sorted(Path(package["manifest_path"]).parent.iterdir()):
            if path.is_file() and NOTICE_FILE.match(path.name):
                print(f"\n--- {path.name}\n\n{path.read_text(encoding='utf-8').rstrip()}")


if __name__ == "__main__":
    main()
