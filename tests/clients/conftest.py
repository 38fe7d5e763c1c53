import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from exporter.cli import main

ROOT = Path(__file__).parents[2]
ENVIRONMENT = Path(os.environ.get("ONNX_OPS_CLIENTS", ROOT / ".clients")).absolute()
BLOCK = re.compile(r"^## ([^\n]+)\n(?:(?!^## ).)*?```(python|js)\n(.*?)```", re.DOTALL | re.MULTILINE)
BLOCKS = {title: (language, code) for title, language, code in BLOCK.findall((ROOT / "docs/clients.md").read_text())}


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("exported")

    def export(source, *flags):
        folder = root / re.sub(r"\W+", "-", " ".join([str(source), *flags]))
        if not folder.exists():
            assert main(["export", str(source), "-o", str(folder), "--no-verify", *flags]) == 0
        return folder

    yield export
    shutil.rmtree(root)


@pytest.fixture
def client(tmp_path):
    """Runs the block under a heading of docs/clients.md on a folder, and returns an expression's value after it."""
    assert (ENVIRONMENT / "bin/python").exists(), f"run tests/clients/install.sh {ENVIRONMENT} first"

    def run(title, folder, expression, replacing=None, **given):
        language, code = BLOCKS[title]
        for old, new in (replacing or {}).items():
            assert old in code
            code = code.replace(old, new)
        for name in ("embedder", "decoder", "translator", "whisper", "painter"):
            (tmp_path / name).unlink(missing_ok=True)
            (tmp_path / name).symlink_to(folder)
        values = [f"{name} = {json.dumps(value)}" for name, value in given.items()]
        if language == "python":
            lines = [*values, code, "import json", f"print(json.dumps({expression}, default=lambda one: one.tolist()))"]
            command = [ENVIRONMENT / "bin/python", "-I", "-"]
        else:
            if not (tmp_path / "node_modules").exists():
                (tmp_path / "node_modules").symlink_to(ENVIRONMENT / "node_modules")
            lines = [*(f"const {value};" for value in values), code, f"console.log(JSON.stringify({expression}));"]
            command = ["node", "--input-type=module", "-"]
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}
        done = subprocess.run(
            command, input="\n".join(lines), capture_output=True, text=True, cwd=tmp_path, env=offline
        )
        if done.returncode:
            raise ChildProcessError(done.stderr[-3000:])
        return json.loads(done.stdout.splitlines()[-1])

    return run
