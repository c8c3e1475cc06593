"""A process that takes calls. It may have its own interpreter and environment variables."""

import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path


class Failure(Exception):
    """A call raised an exception or ended its process. The last line says why."""


class Worker:
    def __init__(self, python=sys.executable, **environment):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.worker"],
            cwd=Path(__file__).parent.parent,
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()
        self._log.close()

    def send(self, target, *arguments, **options):
        """Call a function; or a class, whose instance the worker keeps; or its method, by name."""
        pickle.dump((target, arguments, options), self._process.stdin)
        self._process.stdin.flush()

    def receive(self):
        try:
            result, error = pickle.load(self._process.stdout)
        except EOFError:
            self._log.seek(0)
            log = self._log.read().decode(errors="replace")
            raise Failure(f"{log}\nthe process ended with status {self._process.wait()}") from None
        if error:
            raise Failure(error)
        return result

    def call(self, target, *arguments, **options):
        self.send(target, *arguments, **options)
        return self.receive()


def serve():
    replies, kept = os.fdopen(os.dup(1), "wb"), None
    os.dup2(2, 1)  # What an engine prints must not reach the replies.
    while sys.stdin.buffer.peek(1):
        result = error = None
        try:
            target, arguments, options = pickle.load(sys.stdin.buffer)
            if isinstance(target, type):
                kept = target(*arguments, **options)
            else:
                function = getattr(kept, target) if isinstance(target, str) else target
                result = function(*arguments, **options)
        except Exception as cause:
            summary = " ".join(f"{type(cause).__name__}: {cause}".split())
            error = traceback.format_exc() + summary
        pickle.dump((result, error), replies)
        replies.flush()


if __name__ == "__main__":
    serve()
