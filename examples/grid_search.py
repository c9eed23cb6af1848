"""Tune a support vector machine on scikit-learn's digits, with every fit running on the cluster.

    python examples/grid_search.py

It uses your cluster if you have one, and otherwise starts a private one.
"""

from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import remote

GRID = {"C": [0.1, 1, 10], "gamma": [0.0001, 0.001]}


def main():
    images, digits = load_digits(return_X_y=True)
    search = GridSearchCV(SVC(), GRID, cv=3, n_jobs=-1)

    # The executor grows to as many actors as the cluster holds. A fit whose machine dies runs again.
    with remote.connect(), remote.Executor(retries=1) as executor, executor.joblib():
        search.fit(images, digits)

    print(f"The best of {len(search.cv_results_['params'])} is {search.best_params_}: {search.best_score_:.4f}")


if __name__ == "__main__":
    main()
