"""The package installs outside the checkout, and the README's first example runs there.

Builds are unoptimised and leave out CUDA to save time, and reuse this environment's torch.
"""

import os
import subprocess
import sys
from functools import partial

import pytest

from manual import ROOT, python_blocks

pytestmark = pytest.mark.slow
PIP_FLAGS = ["-q", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
# Takes the dispatcher's CUDA route, which needs no GPU.
CUDA_CALL = """
import pytest, torch, torchpq
cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
with pytest.raises(RuntimeError, match="built without CUDA.*nvcc.*rebuild"):
    torch.ops.torchpq.argmax.default.redispatch(cuda, torch.ones(3))
"""


def run(*command, cwd, **environment):
    environment = os.environ | {"TORCHPQ_CUDA": "0", "CXXFLAGS": "-O0"} | environment
    subprocess.run(command, cwd=cwd, env=environment, check=True)


python = partial(run, sys.executable)


def install_and_run(source, folder):
    site = folder / "site"
    python("-m", "pip", "install", *PIP_FLAGS, "--target", site, source, cwd=folder)
    assert (site / "torchpq" / "py.typed").exists()
    assert [*site.glob("torchpq_ops-*.dist-info/licenses/LICENSE")]
    assert sorted(path.name[:8] for path in site.iterdir()) == ["torchpq", "torchpq_"]
    is_that_copy = f"import torchpq; assert torchpq.library_path().is_relative_to({str(site)!r})\n"
    script = is_that_copy + CUDA_CALL + python_blocks(ROOT / "README.md")[0]
    python("-c", script, cwd=folder, PYTHONPATH=str(site))


def test_from_a_wheel_built_from_the_sdist(tmp_path):
    here = [f"PYTHON={sys.executable}", f"RUN={sys.executable}", "VENV=none"]
    installed = ["--assume-old=none/has-build", "--assume-old=none/has-wheel"]
    run("make", "wheel", f"DIST={tmp_path}", *here, *installed, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assert "-manylinux_" in wheel.name
    install_and_run(wheel, tmp_path)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_from_git(tmp_path):
    install_and_run(f"git+{ROOT.as_uri()}", tmp_path)
