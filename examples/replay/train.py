"""Trains a small model on random data. On SIGTERM it saves a checkpoint, from which its next attempt resumes."""

import argparse
import os
import signal
import sys
import threading
from pathlib import Path

import torch
from torch import nn

MODELS = {
    "mlp": lambda: nn.Sequential(nn.Flatten(), nn.Linear(3072, 128), nn.ReLU(), nn.Linear(128, 10)),
    "cnn": lambda: nn.Sequential(
        nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(12544, 10)
    ),
    "transformer": lambda: nn.Sequential(
        nn.Flatten(1, 2),
        nn.Linear(32, 256),
        *(nn.TransformerEncoderLayer(256, 4, batch_first=True) for _ in range(4)),
        nn.Flatten(),
        nn.Linear(96 * 256, 10),
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("batch_size", type=int)
    parser.add_argument("iterations", type=int)
    args = parser.parse_args()

    # The handler only sets a flag, because a checkpoint from the middle of a step would be of no use.
    told_to_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: told_to_stop.set())

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = MODELS[args.model]().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    checkpoint, done = Path(f"checkpoint-{os.environ.get('XPARL_JOB_ID', args.model)}.pt"), 0  # attempts share the id
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["done"]
    print(f"Training on {device} from step {done}", flush=True)

    while done < args.iterations and not told_to_stop.is_set():
        images = torch.randn(args.batch_size, 3, 32, 32, device=device)
        labels = images[:, 0, 0, :10].argmax(1)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()  # xparl counts these steps to measure the job's speed
        done += 1
        if done % 100 == 0:
            print(f"Step {done}", flush=True)

    if done < args.iterations:
        draft = checkpoint.with_suffix(".draft")  # SIGKILL may come while it is being written
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "done": done}, draft)
        draft.replace(checkpoint)
        print(f"Saved step {done}")
        sys.exit(128 + signal.SIGTERM)
    checkpoint.unlink(missing_ok=True)
    print(f"Finished at step {done}")


if __name__ == "__main__":
    main()
