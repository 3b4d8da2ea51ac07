#!/bin/sh
# Installs the real programs that the tests run against. What cannot be installed is named here, and its tests are
# then skipped; under CI they fail.
set -eu
cd "$(dirname "$0")"
tools="$(cd ../.. && pwd)/.tools"
PATH="$tools/node/bin:$PATH"

has() { command -v "$1" >/dev/null 2>&1; }
node_major() { node -p 'parseInt(process.versions.node)' 2>/dev/null || echo 0; }

# The MCP conformance suite needs Node 22, which is newer than Debian's.
if [ "$(node_major)" -lt 22 ] && has micromamba; then
  micromamba create --quiet --yes --prefix "$tools/node" --channel conda-forge 'nodejs=24'
  hash -r
fi

missing=""
has npm || missing="$missing nodejs npm"
has git || missing="$missing git"
has curl || missing="$missing curl"
has gpg && has gpg-agent || missing="$missing gnupg"
if grep -qx ID=debian /etc/os-release 2>/dev/null; then
  has chromium-headless-shell || missing="$missing chromium-headless-shell"
else
  has chromium || has chromium-browser || has google-chrome || missing="$missing chromium"
fi
has initdb || ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || missing="$missing postgresql"
has pgbouncer || [ -x /usr/sbin/pgbouncer ] || missing="$missing pgbouncer"
has zsh || missing="$missing zsh"
has bwrap || missing="$missing bubblewrap"
has socat || missing="$missing socat"
# srt, which the benchmark of the sandbox is compared with, needs this too.
has rg || missing="$missing ripgrep"

if [ -n "$missing" ]; then
  as_root=""
  [ "$(id -u)" = 0 ] || as_root="sudo"
  if has apt-get && { [ -z "$as_root" ] || has sudo; }; then
    echo "Installing test peers:$missing"
    { $as_root apt-get update -qq && $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y $missing; } ||
      echo "Could not install:$missing" >&2
  else
    echo "Install these for the tests that need them:$missing" >&2
  fi
fi

if has npm && ! cmp -s package-lock.json node_modules/.installed; then
  npm ci --ignore-scripts --no-audit --no-fund --loglevel=error
  # Puts the native `claude` binary, which npm has already fetched, in its place.
  node node_modules/@anthropic-ai/claude-code/install.cjs
  cp package-lock.json node_modules/.installed
fi
