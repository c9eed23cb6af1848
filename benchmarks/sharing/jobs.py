"""The torch models that share the GPU. Each step or request ends with the host waiting for its result."""

import contextlib
import os
import time

import torch
from torch import nn

_STEP_CPU_S, _REQUEST_CPU_S = 0.06, 0.02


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


def resnet(on_gpu):
    width, depth, batch, side = (256, 8, 32, 56) if on_gpu else (32, 3, 8, 24)
    blocks = (Residual(width) for _ in range(depth))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
    return nn.Sequential(nn.Conv2d(3, width, 3, padding=1), *blocks, *head), torch.randn(batch, 3, side, side)


def transformer(on_gpu):
    width, depth, batch, length = (768, 6, 32, 256) if on_gpu else (96, 2, 8, 48)
    layers = (nn.TransformerEncoderLayer(width, 12, 4 * width, batch_first=True) for _ in range(depth))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width * length, 10)), torch.randn(batch, length, width)


class Job:
    """With `core`, it runs on that CPU core in place of a GPU."""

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

    @contextlib.contextmanager
    def _on_the_device(self, cpu_s):
        """As with a GPU, only the model runs on the shared core, and not the serving of calls.

        A virtual core's speed swings by a fifth, which would hide the 5% in question, so the work is padded to `cpu_s`.
        """
        if self.core is None:
            yield
            return
        host, until = os.sched_getaffinity(0), time.thread_time() + cpu_s
        os.sched_setaffinity(0, {self.core})
        yield
        while time.thread_time() < until:
            pass
        os.sched_setaffinity(0, host)

    def _step(self):
        with self._on_the_device(_STEP_CPU_S):
            self.optimizer.zero_grad()
            loss = nn.functional.cross_entropy(self.model(self.inputs), self.labels)
            loss.backward()
            self.optimizer.step()
            return loss.item()

    def train(self, until, data_wait_s=0.0):
        """Gives each step's start and end."""
        steps = []
        while (began := time.monotonic()) < until:
            if data_wait_s:
                time.sleep(data_wait_s)
            self._step()
            steps.append((began, time.monotonic()))
        return steps

    def answer(self):
        with self._on_the_device(_REQUEST_CPU_S), torch.no_grad():
            return self.model(self.inputs).argmax(1).tolist()
