"""Check that `fill` takes a large Parquet file in bounded memory and proportional time.

    python -m benchmarks.large_file [--rows 5000000] [--series 1]

The data is the simulated plant: 7 channels, 10% missing. Needs a Unix, for `wait4`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.fleet import MISSING, wide_plant

CHANNELS = 7
MEMORY_LIMIT_MB = 2000
# How much more a row may cost in the largest file than in one a quarter of its size.
GROWTH_LIMIT = 1.3
_PIECE_ROWS = 250_000


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float


def write(path: Path, rows: int, series: int, missing: float = MISSING) -> None:
    """In pieces, because a child's peak memory is never reported as less than its parent's."""
    writer = None
    for first in range(0, rows, _PIECE_ROWS):
        row = np.arange(first, min(first + _PIECE_ROWS, rows))
        values = wide_plant(len(row), CHANNELS, first)
        lost = np.random.default_rng(first).random(values.shape) < missing
        columns = {"time": (1_767_225_600 + row // series * 60).astype("datetime64[s]")}
        if series > 1:
            columns["series"] = np.char.add("pump-", (row % series).astype(str))
        columns |= {f"c{i}": pa.array(values[:, i], mask=lost[:, i]) for i in range(CHANNELS)}
        writer = writer or pq.ParquetWriter(path, pa.table(columns).schema)
        writer.write_table(pa.table(columns))
    if writer:
        writer.close()


def run(*arguments: object) -> Cost:
    began = time.perf_counter()
    command = [sys.executable, "-m", "dts_stream", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    peak_mb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, peak_mb)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--series", type=int, default=1)
    parser.add_argument("--budget", type=float, default=20, help="seconds of training")
    options = parser.parse_args()

    costs = {}
    with tempfile.TemporaryDirectory() as scratch:
        source, out, model = (Path(scratch, name) for name in ("in.parquet", "out.parquet", "m"))
        write(source, 20_000, 1)
        run("train", source, "--out", model, "--budget", options.budget)
        for rows in (100, options.rows // 4, options.rows):
            write(source, rows, max(options.series * rows // options.rows, 1))
            costs[rows] = run("fill", source, "--model", model, "--out", out)
            if pq.read_metadata(out).num_rows != rows:
                sys.exit(f"the output of {rows:,} rows has another length")

    start_up, per_row = costs.pop(100), []
    print(f"{'rows':>10} {'wall s':>8} {'CPU s':>8} {'peak MB':>8} {'rows/s less start-up':>21}")
    for rows, cost in costs.items():
        per_row.append((cost.cpu_s - start_up.cpu_s) / rows)
        rate = rows / (cost.wall_s - start_up.wall_s)
        print(f"{rows:10,} {cost.wall_s:8.1f} {cost.cpu_s:8.1f} {cost.peak_mb:8.0f} {rate:21,.0f}")
    growth, peak_mb = per_row[1] / per_row[0], costs[options.rows].peak_mb
    print(f"start-up: {start_up.wall_s:.1f} s, {start_up.peak_mb:.0f} MB")
    print(f"CPU time a row grew {growth:.2f} times (limit {GROWTH_LIMIT})")
    sys.exit(growth > GROWTH_LIMIT or peak_mb > MEMORY_LIMIT_MB)


if __name__ == "__main__":
    main()
