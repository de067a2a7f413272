#!/bin/sh
# Gives a copy of a directory a history, then merges, packs, clones and reads it.
set -eu
export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1
export GIT_AUTHOR_NAME=test GIT_AUTHOR_EMAIL=test@example.invalid GIT_AUTHOR_DATE='1700000000 +0000'
export GIT_COMMITTER_NAME=test GIT_COMMITTER_EMAIL=$GIT_AUTHOR_EMAIL GIT_COMMITTER_DATE="$GIT_AUTHOR_DATE"

commit_lines() {
    for line; do
        sed -i "${line}s/^/ /" src/*.rs
        git commit --quiet --all --message "Indent line $line"
    done
}

cp -R "$1" origin
cd origin
git init --quiet --initial-branch main
git add .
git commit --quiet --message Start
git branch side
commit_lines 1 2 3 4 5 6 7 8 9 10
git switch --quiet side
commit_lines 21 22 23 24 25 26 27 28 29 30
git merge --quiet --no-edit main
git -c pack.threads=4 gc --quiet --aggressive
git clone --quiet --no-local . ../clone
cd ../clone
git fsck --strict
git log --patch --stat --find-copies-harder | cksum
git blame -C src/lib.rs | cksum
git grep --threads 4 -E 'fn [a-z_]+' | cksum
git rev-parse HEAD
