import sys

import pytest

from exporter.cli import main
from models import architectures
from tests.checkpoints import word_tokenizer


@pytest.fixture
def command(capsys):
    """Runs the command, checks its status, and returns what it printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        actual = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert actual == status, printed.err
        assert "Traceback" not in printed.err
        return printed

    return run


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a tiny model, with a tokenizer whose words are w3 to w127."""
    root = tmp_path_factory.mktemp("saved modèles")

    def save(name):
        if not (root / name).exists():
            model = architectures.build(name)
            model.save_pretrained(root / name)
            if model.main_input_name == "input_ids":
                word_tokenizer().save_pretrained(root / name)
        return root / name

    return save


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """An empty working folder. What a user's script adds to the import path goes away afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path
