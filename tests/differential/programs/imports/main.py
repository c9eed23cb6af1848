"""What modules do as they are imported happens once, and what the script does to them afterwards holds."""

import decimal
import logging
import os
import threading

import early

for name, value in (("STEPS", 5), ("ROOT", "elsewhere"), ("MAPS", early.MAPS / "small")):
    setattr(early, name, value)
early.STARTED = early.OPTIONS["seed"] = early.ADDED = 1

import remote  # noqa: E402

# isort: split
import outputs  # noqa: E402
import tuning  # noqa: E402


@remote.remote_class(n_cpu=0)
class Runner:
    def run(self, function, *args):
        return function(*args)


class Locked(logging.Formatter):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


def make_record(*args, **kwargs):
    record = logging.LogRecord(*args, **kwargs)
    record.trial = "t1"
    return record


remote.connect()
print(Runner().run(early.show))

logging.setLogRecordFactory(make_record)
logging.basicConfig(filename="main.log", filemode="w", format="%(trial)s %(message)s")
logging.getLogger("unused").addHandler(handler := logging.StreamHandler())
handler.setFormatter(Locked())
os.environ["MODE"] = "second"
outputs.log.error("before any actor")
for step in range(3):
    logging.error("step %s", step)
    Runner().run(lambda step: (outputs.save(step), logging.error("in the actor")), step)
print(len(os.listdir("runs")), sorted(os.listdir(outputs.RUN)))
os.rename(outputs.RUN, "runs/last")

decimal.getcontext().prec = 40
actor = Runner()
print(actor.run(lambda: (decimal.Decimal(1) / 3, os.environ["MODE"])))
print(tuning.scaled(), actor.run(tuning.scaled))
tuning.set_rate(0.5)
print(actor.run(tuning.scaled))
tuning.scaled.factor = 4
print(actor.run(tuning.scaled))
tuning.TABLE[5] = 100
print(actor.run(tuning.scaled), Runner().run(tuning.scaled))
