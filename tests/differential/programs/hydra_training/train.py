"""Hydra configures it, moves it to an output folder, and sets up its logging. A second run goes on from the first."""

import logging
import os

import hydra
import torch
from hydra.utils import instantiate
from torch.utils.tensorboard import SummaryWriter

import remote

log = logging.getLogger(__name__)


@remote.remote_class(n_cpu=0)
class Trainer:
    def __init__(self, config):
        torch.manual_seed(config.seed)
        self.inputs = torch.randn(64, 4)
        self.model = instantiate(config.model)
        self.optimizer = instantiate(config.optimizer, self.model.parameters())
        self.writer, self.step = SummaryWriter("board"), 0
        if os.path.exists("last.pt"):
            self.step, weights = torch.load("last.pt")
            self.model.load_state_dict(weights)
            log.info("resumed at step %d", self.step)

    def train(self, steps):
        while self.step < steps:
            loss = (self.model(self.inputs)[:, 0] - self.inputs.sum(1)).square().mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.step += 1
            self.writer.add_scalar("loss", loss.item(), self.step)
        log.info("loss %.12f", loss.item())

    def save(self, path):
        torch.save((self.step, self.model.state_dict()), path)


@hydra.main(config_path="conf", config_name="config", version_base=None)
def main(config):
    torch.set_default_dtype(torch.float64)
    remote.connect()
    log.info("starting")
    trainer = Trainer(config)
    trainer.train(config.steps)
    path = os.path.join(hydra.core.hydra_config.HydraConfig.get().runtime.output_dir, "last.pt")
    trainer.save(path)
    print(torch.load(path))
    trainer.writer.close()


if __name__ == "__main__":
    main()
