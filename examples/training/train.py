"""An ordinary training script, moved to the cluster by the two lines that say `remote`.

It reads its flags, logs to TensorBoard, saves a checkpoint after each epoch, and resumes from it when it is run
again. The output and the files are the same as without those lines, whether or not the worker shares this folder.

    python train.py --epochs 2
    python train.py --epochs 4
    tensorboard --logdir runs
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import remote

parser = argparse.ArgumentParser(description="Learn to tell two spirals apart.")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, default=Path("runs/spirals"))
args = parser.parse_args()
CHECKPOINT = args.out / "checkpoint.pt"


def spirals(count):
    labels, radii = torch.randint(2, (count,)), torch.rand(count)
    angles = 6 * radii + torch.pi * labels
    return torch.stack([radii * angles.cos(), radii * angles.sin()], dim=1), labels


@remote.remote_class
class Trainer:
    def __init__(self):
        torch.manual_seed(args.seed)
        self.inputs, self.labels = spirals(2048)
        self.model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
        self.optimizer = torch.optim.Adam(self.model.parameters(), args.lr)
        self.writer, self.epoch = SummaryWriter(args.out), 0
        if CHECKPOINT.exists():
            saved = torch.load(CHECKPOINT)
            self.model.load_state_dict(saved["model"])
            self.optimizer.load_state_dict(saved["optimizer"])
            self.epoch = saved["epoch"]

    def train_epoch(self):
        for batch in torch.randperm(len(self.inputs)).split(64):
            loss = nn.functional.cross_entropy(self.model(self.inputs[batch]), self.labels[batch])
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        self.epoch += 1
        accuracy = (self.model(self.inputs).argmax(1) == self.labels).float().mean().item()
        self.writer.add_scalar("accuracy", accuracy, self.epoch)
        return accuracy

    def save(self, path):
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict(), "epoch": self.epoch}
        torch.save(state, path)


remote.connect()
trainer = Trainer()
print(f"Starting after epoch {trainer.epoch}")
while trainer.epoch < args.epochs:
    accuracy = trainer.train_epoch()
    trainer.save(CHECKPOINT)
    print(f"Epoch {torch.load(CHECKPOINT)['epoch']}: accuracy {accuracy:.3f}")
trainer.writer.close()
