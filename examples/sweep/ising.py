"""The two-dimensional Ising model at one temperature, by Metropolis sampling. It needs only Python.

    python3 ising.py T2.00.json

The input holds `temperature`, `size`, `sweeps` and `seed`. The output is table.csv, with the magnetisation after each
sweep, and summary.json, with its mean beside Onsager's exact value for an infinite lattice.
"""

import json
import math
import random
import sys
from pathlib import Path
from statistics import fmean


def magnetisations(temperature, size, sweeps, seed):
    draw, sites = random.Random(seed).random, size * size
    spins = [1] * sites
    neighbours = [
        (row * size + (column + 1) % size, row * size + (column - 1) % size, (site + size) % sites, site - size)
        for site in range(sites)
        for row, column in [divmod(site, size)]
    ]
    chance = {alignment: math.exp(-2 * alignment / temperature) for alignment in range(-4, 5)}
    for _ in range(sweeps):
        for site, (right, left, below, above) in enumerate(neighbours):
            if draw() < chance[spins[site] * (spins[right] + spins[left] + spins[below] + spins[above])]:
                spins[site] *= -1
        yield abs(sum(spins)) / sites


def onsager(temperature):
    return max(1 - math.sinh(2 / temperature) ** -4, 0) ** (1 / 8)


def main(path):
    settings, values = json.loads(Path(path).read_text()), []
    print(f"Simulating {settings}", flush=True)
    with open("table.csv", "w") as table:
        print("sweep,magnetisation", file=table)
        for sweep, value in enumerate(magnetisations(**settings), 1):
            print(f"{sweep},{value}", file=table)
            values.append(value)
    temperature = settings["temperature"]
    warm = values[len(values) // 5 :]
    summary = {
        "temperature": temperature,
        "magnetisation": round(fmean(warm), 4),
        "exact": round(onsager(temperature), 4),
    }
    Path("summary.json").write_text(json.dumps(summary) + "\n")
    print(summary)


if __name__ == "__main__":
    main(sys.argv[1])
