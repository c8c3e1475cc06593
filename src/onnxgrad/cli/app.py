"""The commands, and the one place where errors become messages."""

import io
import sys
import warnings

import typer

from onnxgrad.cli import check, demo, inspect, profile, run, train
from onnxgrad.cli.common import note
from onnxgrad.distributed import speaks
from onnxgrad.errors import Error

app = typer.Typer(
    help="Differentiate, train and run ONNX models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo.demo, inspect.inspect, train.train, run.run, check.check, profile.profile):
    app.command()(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' names may be beyond the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
    try:
        app(prog_name="onnxgrad")
    except Error as error:
        if speaks(error):
            print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
