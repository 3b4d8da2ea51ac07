"""Finds the real programs that tests/peers/install.sh installs."""

import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
GRANTGATE = str(Path(sys.executable).with_name("grantgate"))
PATH = os.pathsep.join(
    [
        str(Path(sys.executable).parent),
        str(ROOT / "tests/peers/node_modules/.bin"),
        str(ROOT / ".tools/node/bin"),
        os.environ["PATH"],
        *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)),
        "/usr/sbin",
    ]
)


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing, and CI must test against it")
    pytest.skip(f"{what} is missing; see tests/peers/install.sh")


def need(*names):
    """The path of the first of these programs that is installed."""
    for name in names:
        if path := shutil.which(name, path=PATH):
            return path
    return missing(names[0])


def npm_program(name):
    """Only the pinned copy will do, never one that happens to be on the PATH."""
    path = ROOT / "tests/peers/node_modules/.bin" / name
    return str(path) if path.exists() else missing(name)
