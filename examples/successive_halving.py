"""Tune a small neural network by successive halving: train many briefly, and give the better half twice as long.

    python examples/successive_halving.py

It uses your cluster if you have one, and otherwise starts a private one. The seed alone decides the result.
"""

import argparse

import numpy as np

import remote

ARMS = 3
BATCH = 128
FIRST_STEPS = 100


def make_spirals(count, rng):
    """Return points on interleaved spiral arms, and the number of each point's arm."""
    arms, radius = rng.integers(ARMS, size=count), rng.uniform(0.1, 1, count)
    angle = 2 * np.pi * (1.5 * radius + arms / ARMS) + rng.normal(scale=0.25, size=count)
    return 3 * radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1), arms


class Network:
    """A classifier with one hidden layer, and all that it needs to go on training on another machine."""

    def __init__(self, width, learning_rate, momentum, seed):
        self.learning_rate, self.momentum, self.rng = learning_rate, momentum, np.random.default_rng(seed)
        first, second = self.rng.normal(size=(2, width)), self.rng.normal(scale=width**-0.5, size=(width, ARMS))
        self.weights = [first, self.rng.normal(size=width), second, np.zeros(ARMS)]
        self.velocities = [np.zeros_like(weight) for weight in self.weights]

    def forward(self, points):
        """Return the hidden layer, and the logarithm of each arm's probability."""
        hidden = np.tanh(points @ self.weights[0] + self.weights[1])
        scores = hidden @ self.weights[2] + self.weights[3]
        scores -= scores.max(axis=1, keepdims=True)
        return hidden, scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))

    def learn(self, points, arms):
        """Take one step of gradient descent on the cross-entropy."""
        hidden, log_probabilities = self.forward(points)
        outer = (np.exp(log_probabilities) - np.eye(ARMS)[arms]) / len(arms)
        inner = outer @ self.weights[2].T * (1 - hidden**2)
        gradients = points.T @ inner, inner.sum(axis=0), hidden.T @ outer, outer.sum(axis=0)
        for weight, velocity, gradient in zip(self.weights, self.velocities, gradients, strict=True):
            velocity[:] = self.momentum * velocity - self.learning_rate * gradient
            weight += velocity


# A function gets the result of each future among its arguments. If its machine dies, the call runs again elsewhere.
@remote.remote_function(retries=2)
def train(network, data, steps):
    points, arms = data
    for _ in range(steps):
        batch = network.rng.integers(len(arms), size=BATCH)
        network.learn(points[batch], arms[batch])
    return network


@remote.remote_function(retries=2)
def accuracy(network, data):
    points, arms = data
    return float(np.mean(network.forward(points)[1].argmax(axis=1) == arms))


def draw_config(rng):
    return {
        "width": int(2 ** rng.integers(2, 7)),
        "learning_rate": round(10 ** rng.uniform(-3, 0.5), 4),
        "momentum": float(rng.choice([0, 0.5, 0.9])),
    }


def search(configs, training, validation):
    """Return the best config, and the future of its trained network."""
    networks = {trial: Network(**config, seed=trial) for trial, config in enumerate(configs)}
    steps = FIRST_STEPS
    while len(networks) > 1:
        # Each network is scored as soon as it is trained. The program waits only for the scores.
        networks = {trial: train(network, training, steps) for trial, network in networks.items()}
        scores = remote.gather(accuracy(network, validation) for network in networks.values())
        print(f"{len(networks):3} trials, {steps:4} more steps: accuracy {min(scores):.3f} to {max(scores):.3f}")

        ranking = sorted(zip(scores, networks, strict=True), reverse=True)
        networks = {trial: networks[trial] for _, trial in ranking[: len(ranking) // 2]}
        steps *= 2
    ((trial, network),) = networks.items()
    return configs[trial], network


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=32)
    args = parser.parse_args()
    if args.seed < 0 or args.trials < 2:
        parser.error("the seed must be 0 or more, and the trials 2 or more")
    rng = np.random.default_rng(args.seed)
    configs = [draw_config(rng) for _ in range(args.trials)]

    with remote.connect():
        # However many calls read it, the training set is sent to each worker once, and its processes share one copy.
        training = remote.put(make_spirals(100_000, rng))
        validation = remote.put(make_spirals(5_000, rng))
        config, network = search(configs, training, validation)
        score = accuracy(network, make_spirals(5_000, rng)).get()

    print(f"The best is {config}, with accuracy {score:.3f} on new points.")


if __name__ == "__main__":
    main()
