"""The command line, as a user with no GPU meets it."""

import pytest
import torch

from tilewright.commands.cli import main


@pytest.fixture
def tilewright(capsys, monkeypatch, tmp_path):
    """Run a command in this process, in an empty folder; gives its status, output and errors."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.chdir(tmp_path)

    def run(command):
        with pytest.raises(SystemExit) as ending:
            main(command.split())
        return ending.value.code, *capsys.readouterr()

    return run
