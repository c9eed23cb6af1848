"""K-means over data that stays on the cluster. Each round, only the centres go out and only sums come back.

    python examples/kmeans.py                  # scikit-learn's digits, from an array
    python examples/kmeans.py --parquet DIR    # a file or folder whose columns are all numbers
    python examples/kmeans.py --gpu            # as a CUDA kernel; the workers need CuPy

It starts from the first k rows, and uses your cluster if you have one.
"""

import argparse

import numpy as np

import remote

# One thread for each row. Row c of `totals` is the sum of centre c's rows, their number, and their squared distances.
KERNEL = """
extern "C" __global__ void assign(
    const double* rows, const double* centres, double* totals, long long n, long long width, long long k)
{
    long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    const double* row = rows + i * width;
    long long nearest = 0;
    double least = 0;
    for (long long c = 0; c < k; c++) {
        double distance = 0;
        for (long long j = 0; j < width; j++) {
            double gap = row[j] - centres[c * width + j];
            distance += gap * gap;
        }
        if (c == 0 || distance < least) {
            nearest = c;
            least = distance;
        }
    }
    double* total = totals + nearest * (width + 2);
    for (long long j = 0; j < width; j++) atomicAdd(total + j, row[j]);
    atomicAdd(total + width, 1.0);
    atomicAdd(total + width + 1, least);
}
"""
THREADS = 256


def as_rows(part):
    """A part of an array is an array. A part of Parquet files is an Arrow table."""
    if not isinstance(part, np.ndarray):
        part = np.column_stack([column.to_numpy() for column in part.columns])
    return np.ascontiguousarray(part, np.float64)


class Shard:
    def __init__(self, part):
        self.rows = as_rows(part)

    def step(self, centres):
        """For each centre: the sum of the rows nearest to it, their number, and their squared distances."""
        distances = np.stack([((self.rows - centre) ** 2).sum(axis=1) for centre in centres])
        addends = np.column_stack([self.rows, np.ones(len(self.rows)), distances.min(axis=0)])
        nearest = distances.argmin(axis=0)
        return np.stack([addends[nearest == number].sum(axis=0) for number in range(len(centres))])


@remote.remote_class(n_gpu=1)
class CudaShard:
    def __init__(self, part):
        import cupy  # only the workers need it

        self.rows = cupy.asarray(as_rows(part))  # stays on the GPU for the whole run
        self.assign = cupy.RawKernel(KERNEL, "assign")  # compiled for that GPU at its first call

    def step(self, centres):
        import cupy

        (n, width), k = self.rows.shape, len(centres)
        totals = cupy.zeros((k, width + 2), np.float64)
        if n:  # CUDA refuses a grid of no blocks
            blocks = (n + THREADS - 1) // THREADS
            self.assign((blocks,), (THREADS,), (self.rows, cupy.asarray(as_rows(centres)), totals, n, width, k))
        return cupy.asnumpy(totals)


def move(centres, totals):
    """Moves each centre to the mean of its rows. A centre with no rows stays where it is."""
    sums, counts = totals[:, :-2], totals[:, -2:-1]
    moved = np.where(counts > 0, sums / np.maximum(counts, 1), centres)
    return moved, np.allclose(moved, centres, rtol=1e-10, atol=1e-12)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parquet", metavar="PATH", help="the data, where both this machine and the workers see it")
    parser.add_argument("-k", type=int, default=10, help="the number of centres")
    parser.add_argument("--shards", type=int, default=4)
    parser.add_argument("--gpu", action="store_true", help="give each shard's actor a GPU")
    parser.add_argument("--checkpoint", metavar="FILE", help="store each round there, and go on from it")
    parser.add_argument("--output", metavar="FILE.npy", help="save the centres")
    args = parser.parse_args()
    if args.k < 1:
        parser.error("-k must be 1 or more")
    if args.parquet:
        from pyarrow.dataset import dataset

        data, start = args.parquet, as_rows(dataset(args.parquet, partitioning="hive").head(args.k))
    else:
        from sklearn.datasets import load_digits

        data = load_digits().data
        start = data[: args.k]

    remote.connect()
    shard = CudaShard if args.gpu else Shard
    result = remote.iterate(
        shard, data, start, combine=np.add, update=move, shards=args.shards, max_rounds=300, checkpoint=args.checkpoint
    )

    counts, inertia = result.total[:, -2].astype(int), result.total[:, -1].sum()
    print(f"{'Converged' if result.converged else 'Stopped'} after {result.rounds} rounds, with inertia {inertia:.1f}")
    print("Rows for each centre:", *counts)
    if args.output:
        np.save(args.output, result.state)


if __name__ == "__main__":
    main()
