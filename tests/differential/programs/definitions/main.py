"""Defines functions and classes in the ways that scripts do, and uses them on both sides."""

import abc
import collections
import contextlib
import dataclasses
import enum
import functools
import sys
import threading
import typing
import xml.dom.minidom
from dataclasses import MISSING
from os import environ

import pydantic

import remote

if typing.TYPE_CHECKING:
    from decimal import Decimal

T = typing.TypeVar("T")
LOCK = threading.Lock()
CALLS = collections.Counter()


@functools.lru_cache(maxsize=64)
def fibonacci(n):
    CALLS[n] += 1
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@functools.singledispatch
def kind(value):
    return "other"


@kind.register
def _(value: int):
    return "int"


@contextlib.contextmanager
def locked():
    with LOCK:
        yield "held"


def counter():
    count = 0

    def step():
        nonlocal count
        count += 1
        return count

    return step


tick = counter()


class Mode(enum.Enum):
    TRAIN = 1
    FIT = 1  # noqa: PIE796
    TEST = 2


class Planet(enum.Enum):
    EARTH = 6.0, 2.0

    def __init__(self, mass, radius):
        self.mass, self.radius = mass, radius

    @property
    def gravity(self):
        return self.mass / self.radius**2


class Level(int, enum.Enum):
    def __new__(cls, value, label):
        member = int.__new__(cls, value)
        member._value_, member.label = value, label
        return member

    LOW = 1, "low"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True)
class Config:
    steps: int
    mode: "Mode" = Mode.TRAIN
    stages: "list[Stage]" = dataclasses.field(default_factory=list)


class Stage(typing.NamedTuple):
    name: str
    weight: float = 1.0


@dataclasses.dataclass(slots=True)
class Point:
    x: int


class Layer(pydantic.BaseModel):
    width: int = 8
    inner: "Layer | None" = None

    @pydantic.field_validator("width")
    @classmethod
    def doubled(cls, width):
        return 2 * width


class Shape(abc.ABC, typing.Generic[T]):
    known: typing.ClassVar[list] = []

    def __init_subclass__(cls, **options):
        super().__init_subclass__(**options)
        Shape.known.append(cls.__name__)

    @abc.abstractmethod
    def sides(self): ...

    @functools.singledispatchmethod
    def scaled(self, factor):
        return None

    @scaled.register
    def _(self, factor: int):
        return factor * self.area


class Square(Shape[int]):
    def sides(self):
        return 4

    @functools.cached_property
    def area(self):
        return 9


class Diverged(Exception):
    def __init__(self, step, loss):
        super().__init__(f"{loss} at {step}")
        self.step = step


def relu(value: "Decimal"):
    return max(value, 0)


if sys.version_info >= (3, 14):

    @dataclasses.dataclass
    class Price:
        amount: Decimal
        mode: Mode

    def price(amount: Decimal) -> Price:
        return (
            Price(amount, Mode.TEST),
            [field.name for field in dataclasses.fields(Price)],
            dataclasses.fields(Price)[1].type,
        )

else:

    def price(amount):
        return amount


class Optimizer:
    steps = 0

    def step(self):
        self.steps += 1


class Agent:
    kinds: typing.ClassVar[list] = []

    def __init_subclass__(cls):
        Agent.kinds.append(cls.__name__)


@remote.remote_class(n_cpu=0)
class Learner(Agent):
    def __init__(self, activation):
        self.activation, self.optimizer, self.history = activation, Optimizer(), []

    def run(self, function, *args):
        return function(*args)

    def describe(self):
        return self.activation is relu, self.optimizer.steps, self.history


def functions():
    with locked() as held:
        return fibonacci(20), max(CALLS.values()), kind(1), kind(""), held, tick(), tick(), globals()["re" + "lu"](-1)


def enums():
    return (
        Mode.FIT,
        Mode["FIT"].name,
        list(Mode),
        Planet.EARTH.gravity,
        Planet((6.0, 2.0)),
        Level(1).label,
        ~Access.READ,
    )


def annotations():
    required = [field.name for field in dataclasses.fields(Config) if field.default is field.default_factory is MISSING]
    hints = typing.get_type_hints(Config)
    return required, hints["mode"] is Mode, hints["stages"] == list[Stage], Layer(inner={"width": "2"})


def classes(square, point):
    point.x += 1
    return square.area, square.scaled(2), isinstance(square, Shape), Shape.known, point, Config(3, stages=[Stage("a")])


def libraries():
    return xml.dom.minidom.parseString("<a/>").documentElement.tagName, environ is sys.modules["os"].environ


remote.connect()
learner = Learner(relu)
for function in (functions, functions, enums, annotations, libraries):
    print(learner.run(function))
print(learner.run(classes, Square(), Point(1)), learner.run(price, 3))
print(
    learner.run(lambda: Mode.TRAIN) is Mode.FIT, learner.run(Config, 1) == Config(1), learner.run(lambda: relu) is relu
)
print(repr(error := learner.run(Diverged, 5, 9e9)), error.step, learner.run(lambda error: error.step, error))
learner.optimizer.step()
learner.optimizer.steps += 10
learner.history.append(1)
print(learner.describe(), issubclass(Learner, Agent), isinstance(learner, Agent), Agent.kinds)
