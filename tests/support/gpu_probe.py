"""An actor that says which GPUs it was given. In a test file, each one would have to import pytest."""

import os

import remote


@remote.remote_class(wait=False, start_timeout=60)
class Probe:
    def __init__(self):
        self.gpus = os.environ["CUDA_VISIBLE_DEVICES"]
        self.order = os.environ["CUDA_DEVICE_ORDER"]
        self.pid = os.getpid()
        self.machine = os.path.basename(os.environ["STAND_IN_GPUS"])
