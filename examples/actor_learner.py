"""Train CartPole with policy gradients: a pool of CPU samplers plays, and a torch learner takes a GPU if there is one.

    python examples/actor_learner.py

A sampler that dies is replaced, its replacement gets the latest weights, and its episodes are played again.
"""

import argparse
import sys

import gymnasium
import numpy as np
import torch

import remote
from remote.exceptions import ResourceError

EPISODES = 16  # for each update
DISCOUNT = 0.99


class Sampler:
    """Plays episodes. It runs the policy in NumPy, which is quicker than torch for one observation at a time."""

    def __init__(self):
        self.env = gymnasium.make("CartPole-v1")

    def set_weights(self, weights):
        self.weights = weights

    def play(self, seed):
        """One episode's observations, actions, and discounted returns from each step on."""
        hidden, hidden_bias, output, output_bias = self.weights
        rng, (observation, _) = np.random.default_rng(seed), self.env.reset(seed=seed)
        observations, actions, over = [], [], False
        while not over:
            (logit,) = output @ np.tanh(hidden @ observation + hidden_bias) + output_bias
            observations.append(observation)
            actions.append(int(rng.logistic() < logit))
            observation, _, fell, timed_out, _ = self.env.step(actions[-1])
            over = fell or timed_out
        returns = np.cumsum(DISCOUNT ** np.arange(len(actions)))[::-1]  # every step is worth 1
        return np.array(observations), np.array(actions), returns


@remote.remote_class
class Learner:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"  # an actor sees only the GPUs that it booked
        layers = torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
        self.policy = torch.nn.Sequential(*layers).to(self.device)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=0.02)

    def weights(self):
        return [parameter.detach().cpu().numpy() for parameter in self.policy.parameters()]

    def learn(self, episodes):
        observations, actions, returns = (
            torch.as_tensor(np.concatenate(part), dtype=torch.float32, device=self.device)
            for part in zip(*episodes, strict=True)
        )
        advantages = (returns - returns.mean()) / (returns.std() + 1e-8)
        choice = torch.distributions.Bernoulli(logits=self.policy(observations).squeeze(1))
        self.optimizer.zero_grad()
        (-choice.log_prob(actions) * advantages).mean().backward()
        self.optimizer.step()


def new_learner(seed):
    try:
        return Learner.options(n_gpu=1)(seed)
    except ResourceError:  # raised at once if no worker has a GPU
        return Learner.options(n_cpu=0.5)(seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samplers", type=int, default=4, help="the most to use; it starts with those that fit")
    parser.add_argument("--target", type=float, default=475, help="the mean return at which to stop")
    parser.add_argument("--updates", type=int, default=300, help="the most to train for")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)

    with remote.connect():
        learner = new_learner(args.seed)
        print(f"The learner runs on {learner.device}.")
        with remote.Pool(Sampler, args.samplers, n_cpu=0.5) as samplers:
            for update in range(1, args.updates + 1):
                samplers.set_state("set_weights", learner.weights())
                episodes = samplers.map("play", rng.integers(2**31, size=EPISODES).tolist(), retries=2)
                score = np.mean([len(actions) for _, actions, _ in episodes])
                print(f"update {update:3}  mean return {score:5.1f}", flush=True)
                if score >= args.target:
                    return
                learner.learn(episodes)
    sys.exit(f"That misses the target of {args.target:g}.")


if __name__ == "__main__":
    main()
