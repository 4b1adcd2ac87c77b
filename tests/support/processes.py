"""Run Python in a new process, for tests of what importing does."""

import os
import subprocess
import sys
from pathlib import Path

import tilewright

PACKAGE = Path(tilewright.__file__).parent


def run_python(code):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = str(PACKAGE.parent)
    process = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.split()
