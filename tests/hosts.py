"""Programs that tests need, and a network namespace for those that may look beyond loopback."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.toys import ROOT


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        (pytest.fail if "CI" in os.environ else pytest.skip)(f"needs {', '.join(missing)}")


def run_isolated(folder, *arguments):
    """The output of a Python command that must succeed, with no network but its own loopback."""
    require("unshare", "ip")
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up; exec "$@"']
    (folder / "log").touch()
    result = subprocess.run(
        [*command, "sh", sys.executable, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-6000:] + (folder / "log").read_text()[-3000:]
    return result.stdout
