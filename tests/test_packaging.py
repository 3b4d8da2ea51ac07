"""The demo works away from the checkout, from a built wheel and from a git URL."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from grantgate.main import COMMANDS
from tests.support.peers import ROOT, need

pytestmark = pytest.mark.timeout(400)

EACH_HELP = """
import sys
from grantgate.main import main
for command in sys.argv[1:]:
    sys.argv = ["grantgate", command, "--help"]
    try:
        assert not main()
    except SystemExit as exit:
        assert not exit.code
    print(end="\\0")
"""


def run(*command, **options):
    # Or each command would compile all that it imports again.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=env, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The tracked files as they are now, committed to a repository of their own."""
    git, folder = need("git"), tmp_path_factory.mktemp("repository")
    for name in run(git, "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    run(git, "init", "--quiet", cwd=folder)
    run(git, "add", "--all", cwd=folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    run(git, *author, "commit", "--quiet", "--message=snapshot", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder


def install(venv, what):
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    if (venv / "bin/grantgate").exists():
        run(*pip, "uninstall", "--yes", "grantgate")
    run(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", what)


def check_demo(venv, folder):
    output = run(venv / "bin/grantgate", "demo", cwd=folder)
    verdicts = [line.split(maxsplit=1) for line in output.splitlines() if line.startswith(("   ALLOWED", "   DENIED"))]
    assert [verdict for verdict, _ in verdicts] == ["ALLOWED", "DENIED", "DENIED", "ALLOWED", "DENIED"]
    for (_, text), words in zip(verdicts, ["sent 25000", "maximum", "not granted", "closed", "revoked"], strict=True):
        assert words in text
    assert "ok: 5 records" in output
    assert list(folder.iterdir()) == []


def test_from_a_wheel(repository, venv, tmp_path_factory, tmp_path):
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", dist, repository)
    [wheel] = dist.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {f"daemon_runtime/schemas/{path.name}" for path in (ROOT / "schemas").iterdir()} <= set(names)
    install(venv, wheel)
    check_demo(venv, tmp_path)
    # Without the extras, too.
    commands = [name for commands in COMMANDS.values() for name in commands]
    helps = run(venv / "bin/python", "-I", "-c", EACH_HELP, *commands).split("\0")[:-1]
    for command, text in zip(commands, helps, strict=True):
        assert f"grantgate {command}" in text


def test_from_a_git_url(repository, venv, tmp_path):
    install(venv, f"git+{repository.as_uri()}")
    check_demo(venv, tmp_path)
