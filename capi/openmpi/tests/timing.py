#!/usr/bin/env python3
"""Prints the wall times of HPC Challenge and LAMMPS at two ranks on one host, on the component and on ob1."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import applications
import jobs
from jobs import OB1, SHARED_MEMORY, Route, require

RANKS = 2
HPCC_ORDER = 2000
LAMMPS_STEPS = 5000
# What every job pays for starting and ending.
EMPTY_JOB = "LAMMPS with no input"


def timed(application: str, route: Route, folder: Path) -> tuple[float, object]:
    """The seconds from mpirun's start to its end, and the results."""
    results: Callable[[], object]
    if application == "hpcc":
        command = applications.prepare_hpcc(folder, RANKS, HPCC_ORDER)
        results = partial(applications.hpcc_results, folder, HPCC_ORDER)
    elif application == "LAMMPS":
        command = applications.prepare_lammps(folder, LAMMPS_STEPS)
        results = partial(applications.lammps_results, folder)
    else:
        command, results = ["lmp", "-in", os.devnull, "-log", "none", "-screen", "none"], tuple
    began = time.monotonic()
    job = jobs.launch(route, RANKS, command, folder)
    seconds = time.monotonic() - began
    require(job.returncode == 0, f"{application} failed on {route.name}", job.stderr)
    return seconds, results()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    rounds = parser.parse_args().rounds
    print(f"Seconds from mpirun's start to its end: the median of {rounds} alternating runs, and their range.\n")
    print("| program | ofi-mtl | ob1 |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for application in [EMPTY_JOB, "hpcc", "LAMMPS"]:
            runs = [timed(application, route, Path(folder)) for route in [SHARED_MEMORY, OB1] * rounds]
            require(all(results == runs[0][1] for _, results in runs), "the results differ", str(runs))
            columns = [[seconds for seconds, _ in runs[side::2]] for side in range(2)]
            cells = [f"{statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f})" for times in columns]
            print(f"| {application} | {cells[0]} | {cells[1]} |", flush=True)


if __name__ == "__main__":
    main()
