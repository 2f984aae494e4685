"""The libraries under test, and the interpreter that each runs in."""

import subprocess
import sys
import venv
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

# Ray looks for addresses beyond the machine, so it gets a network that has none.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


@dataclass(frozen=True)
class Library:
    name: str
    title: str
    runner: str
    requirements: tuple[str, ...] = ()
    is_isolated: bool = False

    def command(self, venvs: Path, package: str) -> list[str]:
        """What starts its runner in that package."""
        python = str(self._interpreter(venvs))
        return [*ISOLATED * self.is_isolated, python, "-m", f"{package}.{self.runner}"]

    def _interpreter(self, venvs: Path) -> Path:
        """This interpreter for asyncrl. For a peer, that of its venv, made first if need be."""
        if not self.requirements:
            return Path(sys.executable)
        folder = venvs.absolute() / self.name
        python = folder / "bin" / "python"
        if not python.exists():
            venv.create(folder, with_pip=True)

        torch = "torch==" + version("torch").partition("+")[0]
        requirements = [torch, "uvloop", *self.requirements]
        stamp = folder / "benchmark-requirements.txt"
        if not stamp.exists() or stamp.read_text().split() != requirements:
            print(f"Installing {self.title} in {folder}", file=sys.stderr)
            # torch goes in alone, so that the peer's dependencies have no say in which build.
            for batch in ([torch], requirements):
                install = [str(python), "-m", "pip", "install", "--quiet", *batch]
                subprocess.run(install, stdout=sys.stderr, check=True)
            stamp.write_text("\n".join(requirements))
        return python


ASYNCRL = Library("asyncrl", "asyncrl", "run_asyncrl")
ASYNCRL_GUEST = Library("asyncrl", "asyncrl, on the caller's loop", "run_asyncrl")
ASYNCRL_AGENT = Library("asyncrl", "asyncrl, PPOAgent", "run_agent")
ASYNCRL_CLI = Library("asyncrl", "asyncrl, command line", "run_cli")
SB3 = Library(
    "sb3",
    "SB3",
    "run_sb3",
    (
        "stable-baselines3==2.9.2",
        "sb3-contrib==2.9.2",
        "ale-py",
        "opencv-python-headless",
        "gymnasium[mujoco]",
        "mpe2",
    ),
)
SAMPLE_FACTORY = Library(
    "sf",
    "Sample Factory",
    "run_sample_factory",
    ("sample-factory==2.1.1", "numpy<2", "ale-py==0.10.2"),
)
TORCHRL = Library("torchrl", "TorchRL", "run_torchrl", ("torchrl==0.15.0", "gymnasium"))
RLLIB = Library("rllib", "RLlib", "run_rllib", ("ray[rllib]==2.61.0",), is_isolated=True)
LIBRARIES = (ASYNCRL, SB3, SAMPLE_FACTORY, TORCHRL, RLLIB)
