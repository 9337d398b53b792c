"""The Python in the manual runs: each page's blocks, in order, as one script."""

import os
import re
import subprocess
import sys

import pytest

from manual import PAGES, ROOT, python_blocks

# Each takes a new interpreter, so all but the README's wait for the slow tests.
SCRIPTS = [
    pytest.param(page, id=page.name, marks=[] if page.name == "README.md" else pytest.mark.slow)
    for page in filter(python_blocks, PAGES)
]


@pytest.mark.parametrize("page", SCRIPTS)
def test_code_runs(page, tmp_path):
    script = "\n".join(python_blocks(page))
    for optional in re.findall(r"^import (faiss|transformers)$", script, re.MULTILINE):
        pytest.importorskip(optional)
    (tmp_path / "page.py").write_text(script)
    command = [sys.executable, "page.py"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    if "init_process_group" in script:  # One rank of what torchrun would start, on a free port.
        environment |= {"RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
