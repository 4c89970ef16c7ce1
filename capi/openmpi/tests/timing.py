#!/usr/bin/env python3
"""Prints the wall times of HPC Challenge and LAMMPS on the component and on ob1, through shared memory."""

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

HPCC_ORDER = 3000
LAMMPS_STEPS = 5000
# What every job pays for starting and ending.
EMPTY_JOB = "LAMMPS with no input"


def timed(application: str, route: Route, ranks: int, folder: Path) -> tuple[float, object]:
    """The seconds from mpirun's start to its end, and the results."""
    results: Callable[[], object]
    if application == "hpcc":
        command = applications.prepare_hpcc(folder, ranks, HPCC_ORDER)
        results = partial(applications.hpcc_results, folder, HPCC_ORDER)
    elif application == "LAMMPS":
        command = applications.prepare_lammps(folder, LAMMPS_STEPS)
        results = partial(applications.lammps_results, folder)
    else:
        command, results = ["lmp", "-in", os.devnull, "-log", "none", "-screen", "none"], tuple
    began = time.monotonic()
    job = jobs.launch(route, ranks, command, folder)
    seconds = time.monotonic() - began
    require(job.returncode == 0, f"{application} failed on {route.name}", job.stderr)
    return seconds, results()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    rounds = parser.parse_args().rounds
    print(f"Seconds from mpirun's start to its end: the median of {rounds} alternating runs, and their range.\n")
    print("| program | ranks | ofi-mtl | ob1 |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for application in [EMPTY_JOB, "hpcc", "LAMMPS"]:
            for ranks in [2, 4]:
                runs = [timed(application, route, ranks, Path(folder)) for route in [SHARED_MEMORY, OB1] * rounds]
                require(all(results == runs[0][1] for _, results in runs), "the results differ", str(runs))
                columns = [[seconds for seconds, _ in runs[side::2]] for side in range(2)]
                cells = [f"{statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f})" for times in columns]
                print(f"| {application} | {ranks} | {cells[0]} | {cells[1]} |", flush=True)


if __name__ == "__main__":
    main()
