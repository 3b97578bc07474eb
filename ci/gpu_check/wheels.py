"""Download the small dependencies that GPU images often lack, and install them there with no network."""

import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from ci.gpu_check.environment import ROOT

# Each is imported by this name. They go without their own dependencies: soxr and gguf need NumPy and
# PyYAML, as transformers does, and num2words needs docopt, which has no wheel, only for its command line.
PACKAGES = (
    "av",
    "cachetools",
    "gguf",
    "llguidance",
    "msgspec",
    "num2words",
    "psutil",
    "pytest_reportlog",
    "soxr",
)
MAX_BYTES = 60 << 20
_PYTHONS = ("3.11", "3.12")
# pip matches a manylinux_2_N tag exactly. It prefers the earlier ones, so the oldest glibc comes first.
_PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 40)))


def _pip(*arguments: str | Path) -> bool:
    command = [sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps", "--disable-pip-version-check"]
    return subprocess.run(command).returncode == 0


def _download(folder: Path) -> None:
    options = [f"--platform={platform}" for platform in _PLATFORMS]
    options += ["--only-binary=:all:", f"--constraint={ROOT / 'constraints.txt'}", f"--dest={folder}"]
    for python in _PYTHONS:
        if not _pip("download", f"--python-version={python}", *options, *PACKAGES):
            sys.exit(f"pip could not download the wheels for Python {python}")


def fetch(folder: Path) -> int:
    """Replace the wheels in `folder` by the pinned ones, and return its size. Exit if that is too large."""
    with tempfile.TemporaryDirectory() as fresh:
        _download(Path(fresh))
        for stale in folder.glob("*.whl"):
            stale.unlink()
        folder.mkdir(parents=True, exist_ok=True)
        for wheel in Path(fresh).iterdir():
            shutil.move(wheel, folder)
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    if size >= MAX_BYTES:
        sys.exit(f"{folder} holds {size / 2**20:.1f} MiB, but must stay under {MAX_BYTES >> 20}")
    return size


def install_missing(folder: Path, target: Path) -> None:
    """Install into `target`, from the wheels in `folder`, the packages that this Python lacks."""
    missing = [name for name in PACKAGES if find_spec(name) is None]
    options = ["--isolated", "--no-index", "--no-cache-dir", f"--find-links={folder}", f"--target={target}"]
    if missing and not _pip("install", *options, *missing):
        sys.exit(
            f"This Python lacks {', '.join(missing)}: "
            f"run ci/gpu.sh --fetch where there is a network, and bring {folder}/"
        )
