"""The command line: a thin layer on `Trainer`."""

import sys
import traceback

import gymnasium
from cyclopts import App, Parameter

from asyncrl.cli.jobs import actor, learner, status, tell
from asyncrl.cli.results import evaluate, export, plot
from asyncrl.cli.serve import keygen, serve
from asyncrl.cli.train import train
from asyncrl.errors import AsyncRLError, EnvError

app = App(
    name="asyncrl",
    help="Train, evaluate and serve reinforcement-learning policies.",
    default_parameter=Parameter(negative=()),
)
app.command(train)
app.command(evaluate, name="eval")
app.command(export)
app.command(plot)
app.command(serve)
app.command(keygen)
app.command(learner)
app.command(actor)
app.command(status)
app.command(tell)


def main() -> None:
    sys.path.append("")  # for envs such as my_module:make_env
    try:
        app()
    except AsyncRLError as error:
        cause = error.__cause__
        if isinstance(error, EnvError) and not isinstance(cause, gymnasium.error.Error | None):
            traceback.print_exception(cause)
        sys.exit("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]))
