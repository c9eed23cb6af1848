"""Train one model on several actors with torch.distributed, each on its own share of the data.

    python examples/data_parallel.py                              # two ranks, wherever they fit
    python examples/data_parallel.py --ranks 2 --per_worker 1     # on two machines
    python examples/data_parallel.py --ranks 4 --gpus             # a GPU for each rank

It uses your cluster if you have one, and otherwise starts a private one.
"""

import argparse

import torch

import remote

ROWS = 2048


def two_rings():
    """Points, and whether each lies on the outer ring. Every rank makes the same ones."""
    generator = torch.Generator().manual_seed(0)
    outer = torch.randint(2, (ROWS, 1), generator=generator).float()
    directions = torch.nn.functional.normalize(torch.randn(ROWS, 2, generator=generator))
    return directions * (1 + outer) + 0.1 * torch.randn(ROWS, 2, generator=generator), outer


class Trainer:
    def __init__(self):
        # A rank sees only its own GPU, so that GPU is always cuda:0, and LOCAL_RANK is 0.
        device, backend = ("cuda:0", "nccl") if torch.cuda.is_available() else ("cpu", "gloo")
        torch.distributed.init_process_group(backend)  # reads the variables that remote.group has set
        rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self.points, self.labels = (tensor[rank::size].to(device) for tensor in two_rings())
        torch.manual_seed(0)
        network = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
        self.model = torch.nn.parallel.DistributedDataParallel(network.to(device))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.03)

    def train(self, steps):
        for _ in range(steps):
            loss = torch.nn.functional.binary_cross_entropy_with_logits(self.model(self.points), self.labels)
            self.optimizer.zero_grad()
            loss.backward()  # averages the gradients over all ranks
            self.optimizer.step()
        return loss.item()

    def network(self):
        return self.model.module  # its tensors arrive on the CPU

    def close(self):
        torch.distributed.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--per_worker", type=int, help="how many ranks share a worker (default: wherever they fit)")
    parser.add_argument("--gpus", action="store_true", help="give each rank a GPU")
    args = parser.parse_args()
    resources = {"n_gpu": 1} if args.gpus else {"n_cpu": 0.5}

    with remote.connect():
        ranks = remote.group(Trainer, args.ranks, per_worker=args.per_worker, **resources)
        print("Ranks run on", ", ".join(remote.info(rank).host for rank in ranks))
        for epoch in range(1, 6):
            losses = remote.broadcast(ranks, "train", 20)  # in parallel: each rank needs the others' gradients
            print(f"epoch {epoch}  loss {sum(losses) / len(losses):.4f}", flush=True)
        networks = remote.broadcast(ranks, "network")
        remote.broadcast(ranks, "close")

    points, labels = two_rings()
    outputs = [network(points) for network in networks]
    print(f"Accuracy {((outputs[0] > 0) == labels).float().mean():.3f}.")
    print("The ranks' models are", "equal." if all(outputs[0].equal(other) for other in outputs) else "NOT equal.")


if __name__ == "__main__":
    main()
