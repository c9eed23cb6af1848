"""Uses operators and `with` on objects, in the ways that programs do."""

import asyncio
import contextlib
import functools
import operator
import threading

import numpy as np

import remote

BINARY = ["add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "xor", "or"]


def show(title, action):
    try:
        print(title, repr(action()))
    except TypeError:
        print(title, "TypeError")


def naming(name):
    return lambda self, *operands: (name, *operands)


def with_every_operator(cls):
    names = [prefix + name for name in BINARY for prefix in ("", "r", "i")]
    for name in [*names, "divmod", "rdivmod", "neg", "pos", "abs", "invert", "lt", "le", "gt", "ge"]:
        setattr(cls, f"__{name}__", naming(name))
    return cls


@remote.remote_class(n_cpu=0, wait=False)
@with_every_operator
class Echo:
    __array_ufunc__ = None


@remote.remote_class(n_cpu=0)
@functools.total_ordering
class Total:
    def __init__(self, value):
        self.value = value

    def __add__(self, other):
        if isinstance(other, Total):
            return self.value + other.value
        return self.value + other if isinstance(other, int) else NotImplemented

    def __iadd__(self, other):
        if not isinstance(other, int):
            return NotImplemented
        self.value += other
        return self

    def __sub__(self, other):
        return self.value - other

    def __pos__(self):
        return self

    def __lt__(self, other):
        return self.value < (other.value if isinstance(other, Total) else other)


@remote.remote_class(n_cpu=0)
class Items(list):
    pass


class Local:
    def __radd__(self, other):
        return "the local operand's turn"


class Skip(Exception):
    def __init__(self, reason, held=None):
        super().__init__(reason)
        self.held = held


@remote.remote_class(n_cpu=0)
class Session:
    def __init__(self):
        self.log, self.name = [], None

    def __enter__(self):
        self.log.append("enter")
        return self.name or self

    def __exit__(self, kind, error, traceback):
        self.log.append((kind and kind.__name__, str(error), traceback is None))
        if kind is SystemExit:
            raise error
        if kind is KeyError:
            raise LookupError("from __exit__")
        return isinstance(error, Skip) and threading.Lock()

    def fail(self):
        raise ValueError("from a method")


@remote.remote_class(n_cpu=0)
class Connection:
    def __init__(self):
        self.log = []

    async def __aenter__(self):
        await asyncio.sleep(0)
        return self

    async def __aexit__(self, kind, error, traceback):
        self.log.append(repr(error))
        return kind is Skip


def operators():
    echo = Echo()
    for name in BINARY:
        plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
        print(plain(echo, 1), plain(2, echo), in_place(echo, 3))
    print(-echo, +echo, abs(echo), ~echo, divmod(echo, 1), divmod(1, echo), pow(echo, 2, 3), np.arange(2) + echo)
    print(echo < 1, echo <= 1, echo > 1, echo >= 1, operator.lt(1, echo))

    total = same = Total(1)
    other = Total(5)
    total += 2
    print(total is same, total.value, +total is total, total + 1, total + other, total + total, total + Local())
    print(total < other, total >= other, total <= total, max(total, other) is other, total == other, {total: 1}[same])
    show("no operator takes it", lambda: total + "text")
    show("not defined", lambda: total * 2)
    show("not reflected", lambda: 1 + total)
    total -= 1
    print("without __isub__", total, same.value)
    same += Local()
    print(same)

    items = kept = Items([1])
    items += [2]
    items *= 2
    print(items is kept, list(items), items + [3], items < [2])  # noqa: RUF005
    print("a context", isinstance(items, contextlib.AbstractContextManager))


def contexts():
    session = Session()
    with session as entered:
        print("the same object", entered is session)
    session.name = "a name"
    with contextlib.ExitStack() as stack:
        print(stack.enter_context(session))
    with session:
        raise Skip("suppressed")
    with session:
        raise Skip("suppressed, though it cannot be pickled", threading.Lock())
    for error in (OSError(2, "passes"), KeyboardInterrupt(), SystemExit(3), KeyError("replaced")):
        try:
            with session:
                raise error
        except BaseException as caught:
            print(repr(error), caught is error, isinstance(caught, LookupError))
    with contextlib.suppress(ValueError), session:
        session.fail()
    print(session.log)


async def async_contexts():
    connection = Connection()
    async with connection as entered:
        print("the same connection", entered is connection)
    for error in (Skip("suppressed"), ValueError("passes")):
        try:
            async with connection:
                raise error
        except ValueError as caught:
            print("passed on", caught is error)
    print(connection.log)


remote.connect()
operators()
contexts()
asyncio.run(async_contexts())
