"""A small torch model in an actor, and checks on it that hold for a real GPU and for the CPU alike."""

import pytest

import remote

torch = pytest.importorskip("torch")


class Learner:
    def __init__(self, device):
        torch.manual_seed(0)
        self.device = device
        self.model = torch.nn.Linear(3, 1).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

    def step(self, inputs, targets):
        loss = torch.nn.functional.mse_loss(self.model(inputs.to(self.device)), targets.to(self.device))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss

    def where(self):
        return self.model.weight.device.type, torch.cuda.device_count()

    def device_of(self, tensor):
        return tensor.device.type

    def samples(self):
        return samples(self.device)


def samples(device):
    grid = torch.arange(512 * 512, dtype=torch.float32, device=device).reshape(512, 512)
    return {
        "large": grid,
        "strided": grid.T[3:5],
        "bfloat16": grid[0].to(torch.bfloat16),
        "scalar": grid[1, 1],
        "empty": grid[:0],
        "sparse": grid[:2, :2].to_sparse(),
        "parameter": torch.nn.Parameter(grid[0].clone()),
    }


def check_training(learner):
    inputs = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
    weights = torch.tensor([[2.0, -3.0, 0.5]])
    losses = [learner.step(inputs, inputs @ weights.T + 1) for _ in range(100)]
    assert losses[0] > 1 and losses[-1] < 1e-4 and losses[-1].device.type == "cpu"
    torch.testing.assert_close(learner.model.state_dict()["weight"], weights, atol=0.01, rtol=0)


def check_tensors_arrive_on_the_cpu(learner, device):
    torch.testing.assert_close(learner.samples(), samples("cpu"))
    assert {learner.device_of(tensor) for tensor in samples(device).values()} == {"cpu"}


def new_learner(device, **options):
    return remote.remote_class(**options)(Learner)(device)
