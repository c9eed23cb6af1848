"""The torch models that share the card. Each step or request ends with the host waiting for its result."""

import os
import time

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.path = nn.Sequential(
            *(
                layer
                for _ in range(2)
                for layer in (nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
            )
        )

    def forward(self, images):
        return images + self.path(images)


def resnet(on_card):
    width, depth, batch, side = (256, 8, 32, 56) if on_card else (32, 3, 8, 24)
    blocks = (Residual(width) for _ in range(depth))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
    return nn.Sequential(nn.Conv2d(3, width, 3, padding=1), *blocks, *head), torch.randn(batch, 3, side, side)


def transformer(on_card):
    width, depth, batch, length = (768, 6, 32, 256) if on_card else (96, 2, 8, 48)
    layers = (nn.TransformerEncoderLayer(width, 12, 4 * width, batch_first=True) for _ in range(depth))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width * length, 10)), torch.randn(batch, length, width)


class Job:
    """With `core`, it runs on that CPU core in place of a card."""

    def __init__(self, model, core, trains=True):
        device = "cuda" if core is None else "cpu"
        if core is not None:
            torch.set_num_threads(1)
        torch.manual_seed(0)
        self.pid, self.core = os.getpid(), core
        self.model, self.inputs = (part.to(device) for part in model(core is None))
        self.labels = torch.randint(10, (len(self.inputs),), device=device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-4)
        self.model.train(trains)
        for _ in range(3):
            self._step() if trains else self.answer()

    def _step(self):
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.model(self.inputs), self.labels)
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def _work(self, task, waited_s=0.0):
        """Does the task, and says how much work it was. A shared core's speed drifts, so there it is CPU time."""
        if self.core is None:
            task()
            return 1
        host, began = os.sched_getaffinity(0), time.thread_time()
        os.sched_setaffinity(0, {self.core})  # as with a card, only the model runs there, and not the serving of calls
        task()
        os.sched_setaffinity(0, host)
        return time.thread_time() - began + waited_s

    def train(self, until, data_wait_s=0.0):
        """Gives each step's start, end and work."""
        steps = []
        while (began := time.monotonic()) < until:
            if data_wait_s:
                time.sleep(data_wait_s)
            work = self._work(self._step, data_wait_s)
            steps.append((began, time.monotonic(), work))
        return steps

    def answer(self):
        with torch.no_grad():
            return self._work(lambda: self.model(self.inputs).argmax(1).tolist())
