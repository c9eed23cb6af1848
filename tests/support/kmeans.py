"""The k-means example, and what scikit-learn makes of the same data from the same start."""

import functools
import runpy
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import remote
from tests.support.machine import CHECKOUT

EXAMPLE = CHECKOUT / "examples/kmeans.py"
example = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))  # so its classes travel by value, as a script's do


@functools.cache
def digits():
    from sklearn.datasets import load_digits

    return load_digits().data


@functools.cache
def lloyd():
    from sklearn.cluster import KMeans

    return KMeans(10, init=digits()[:10], n_init=1, tol=0, algorithm="lloyd").fit(digits())


def write_digits(folder):
    """As files of uneven size, with row groups that the shards' bounds do not follow."""
    folder.mkdir()
    for number, rows in enumerate(np.split(digits(), [1000, 1001])):
        table = pa.table({f"pixel{column}": values for column, values in enumerate(rows.T)})
        pq.write_table(table, folder / f"{number}.parquet", row_group_size=300)
    return folder


def cluster_digits(shard, data, shards, update=example.move):
    return remote.iterate(shard, data, digits()[:10], combine=np.add, update=update, shards=shards)


def check_against_lloyd(result):
    np.testing.assert_allclose(result.state, lloyd().cluster_centers_, rtol=0, atol=1e-9)
    assert result.total[:, -2].tolist() == np.bincount(lloyd().labels_).tolist()
    np.testing.assert_allclose(result.total[:, -1].sum(), lloyd().inertia_)
    assert (result.converged, result.rounds) == (True, lloyd().n_iter_)
