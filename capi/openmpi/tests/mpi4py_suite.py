#!/usr/bin/env python3
"""mpi4py's own tests, from a copy that is fetched and built once for each version of Open MPI."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from jobs import MPICC, VERSION

RELEASE = "4.1.2"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ofi-mtl"
HOME = CACHE / f"mpi4py-{RELEASE}-openmpi-{VERSION}"
SOURCE = HOME / f"mpi4py-{RELEASE}"

POINT_TO_POINT = [
    *["status", "request", "grequest", "msgzero", "util_pkl5"],
    *["p2p_obj", "p2p_obj_matched", "p2p_buf", "p2p_buf_matched"],
]
EVERYTHING = [
    *POINT_TO_POINT,
    *["comm", "comm_inter", "threads", "cco_obj", "cco_obj_inter", "cco_ngh_obj", "cco_ngh_buf"],
    *["cco_buf", "cco_nb_buf", "cco_vec", "cco_nb_vec", "cco_buf_inter", "cco_vec_inter"],
]


def install() -> None:
    if (HOME / "complete").exists():
        return
    print(f"building mpi4py {RELEASE} in {HOME}", flush=True)
    subprocess.run([sys.executable, "-m", "venv", "--clear", HOME], check=True)

    def pip(*arguments: str | Path) -> None:
        # Optimising it would take several minutes more.
        variables = os.environ | {"MPICC": MPICC, "CFLAGS": "-O0 -g0"}
        command: list[str | Path] = [HOME / "bin/pip", "-q", "--disable-pip-version-check", *arguments]
        subprocess.run(command, env=variables, check=True, timeout=1800)

    pip("download", "--no-deps", "--no-binary", "mpi4py", "-d", HOME, f"mpi4py=={RELEASE}")
    shutil.unpack_archive(HOME / f"mpi4py-{RELEASE}.tar.gz", HOME)
    pip("install", "numpy", SOURCE)
    (HOME / "complete").touch()


def command(modules: list[str]) -> list[str | Path]:
    return [HOME / "bin/python", SOURCE / "test/main.py", "-q", *(f"test_{module}" for module in modules)]


def download(folder: str, python_version: str) -> None:
    """Fetches all that `install` needs, for another Python that is to install it offline."""
    with tempfile.TemporaryDirectory() as tools:
        subprocess.run([sys.executable, "-m", "venv", tools], check=True)
        fetch = [f"{tools}/bin/pip", "-q", "--disable-pip-version-check", "download", "-d", folder]
        subprocess.run([*fetch, "--no-deps", "--no-binary", "mpi4py", f"mpi4py=={RELEASE}"], check=True)
        wheels = ["build", "cython", "setuptools", "wheel", "numpy"]
        subprocess.run([*fetch, "--only-binary", ":all:", "--python-version", python_version, *wheels], check=True)


if __name__ == "__main__":
    download(*sys.argv[1:])
