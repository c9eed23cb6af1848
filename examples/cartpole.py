"""Train CartPole with evolution strategies, playing the episodes on remote actors.

    python examples/cartpole.py

It uses your cluster if you have one, and otherwise starts a private one. The seed alone decides the result.
"""

import argparse
import sys
import time

import gymnasium
import numpy as np

import remote

TARGET = 475  # the mean return at which Gymnasium counts CartPole-v1 as solved; an episode gives at most 500
ACTORS = 4
PAIRS = 24  # each random change to the policy is tried in both directions
NOISE = 0.2
LEARNING_RATE = 0.1


# With wait=False methods return futures, so the actors play in parallel. Each books a quarter of a CPU, so all
# four fit even on one CPU.
@remote.remote_class(wait=False, n_cpu=1 / ACTORS)
class Player:
    def __init__(self):
        self.env = gymnasium.make("CartPole-v1")

    def play(self, weights, seed):
        """The return of one episode under a linear policy."""
        observation, _ = self.env.reset(seed=seed)
        total, over = 0.0, False
        while not over:
            observation, reward, fell, timed_out, _ = self.env.step(int(weights @ observation > 0))
            total, over = total + reward, fell or timed_out
        return total


def play_all(players, policies, rng):
    """Play each policy on an episode of its own."""
    futures = [
        players[number % len(players)].play(weights, int(rng.integers(2**63)))
        for number, weights in enumerate(policies)
    ]
    return np.array(remote.gather(futures))


def train(players, generations, rng):
    """Returns the policy, and for each generation the mean returns of the population and of the policy."""
    weights, history = rng.normal(scale=0.5, size=4), []
    for generation in range(1, generations + 1):
        noise = rng.normal(size=(PAIRS, len(weights)))
        noise = np.concatenate([noise, -noise])
        returns = play_all(players, weights + NOISE * noise, rng)
        score = play_all(players, [weights] * 20, rng).mean()
        history.append((returns.mean(), score))
        print(f"generation {generation:3}  mean return {score:5.1f}  {'#' * int(score / 12.5)}", flush=True)
        if returns.mean() >= TARGET:  # by now even the policy's noisy copies succeed
            break

        advantages = (returns - returns.mean()) / (returns.std() + 1e-8)
        weights = weights + LEARNING_RATE * advantages @ noise / (len(noise) * NOISE)
    return weights, history


def plot(history, path):
    from matplotlib.figure import Figure  # here, so that the workers need no matplotlib

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(history) + 1), history, marker=".", label=["noisy population", "policy"])
    axes.axhline(TARGET, color="grey", linestyle="--", label=f"solved ({TARGET})")
    axes.set(title="CartPole-v1 with evolution strategies", xlabel="generation", ylabel="mean return", ylim=(0, 520))
    axes.locator_params(axis="x", integer=True)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--generations", type=int, default=100, help="the most to train for")
    args = parser.parse_args()
    if args.seed < 0 or args.generations < 1:
        parser.error("the seed must be 0 or more, and the generations 1 or more")
    rng, began = np.random.default_rng(args.seed), time.monotonic()

    with remote.connect():
        players = [Player() for _ in range(ACTORS)]
        weights, history = train(players, args.generations, rng)
        score = play_all(players, [weights] * 100, rng).mean()

    plot(history, "cartpole.png")
    print(f"Mean return {score:.1f} on 100 fresh episodes, after {time.monotonic() - began:.1f} s. See cartpole.png.")
    if score < TARGET:
        sys.exit(f"That misses the target of {TARGET}.")


if __name__ == "__main__":
    main()
