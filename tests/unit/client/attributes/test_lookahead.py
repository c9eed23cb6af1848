"""Reading from a caller's bytecode what it will do with an attribute. It differs with each version of Python."""

import asyncio
import operator
import random
import sys
import textwrap

import pytest

from remote.calls import chains as c
from remote.client.attributes.lookahead import chain_after

WORDS = {c.ITEM: "[]", c.STORE_ATTRIBUTE: ".=", c.STORE_ITEM: "[]=", c.CHANGING_LOOP: "loop", c.WITH: "with"}
WORDS |= {c.DISCARD: ";", c.NEXT: "next", c.CHANGING_FUNCTION: "changed"}


class Seen(BaseException):
    pass


def spelled(step):
    if step.kind == c.CALL:
        return "(inplace)" if step.inplace else "()"
    return f".{step.name}" if step.kind == c.ATTRIBUTE else WORDS[step.kind]


class Spy:
    def __getattr__(self, name):
        raise Seen(" ".join(map(spelled, chain_after(sys._getframe(1), c.ATTRIBUTE, name))))

    def __getitem__(self, index):
        raise Seen(" ".join(map(spelled, chain_after(sys._getframe(1), c.ITEM))))


CASES = {
    "y = a.b": "",
    "y = a.b.c[0]": ".c []",
    "a.b.m()": ".m () ;",
    "y = a.b.m(1, k=2)": ".m ()",
    "y = a.b.m(*x, **{})": ".m ()",
    "y = a.b.m(x, inplace=True)": ".m (inplace)",
    "y = a.b.m(*x, inplace=True)": ".m (inplace)",
    "y = a.b.m(x if x else f(x), x or 1, 0 < x < 2, f'{x!r:>{x}}', lambda: x, (z := 1))": ".m ()",
    "y = a.b.m([i for i in x if i], {i: i for i in x}, any(i for i in x), [], {})": ".m ()",
    "y = a.b.m(x).n(x)[0]": ".m () .n () []",
    "y = a.b[x](x)": "[] ()",
    "y = a.b(x)": "()",
    "y = (a.b if x else x).m()": ".m ()",
    "a.b.c = x": ".=",
    "a.b.c += x": ".=",
    "del a.b.c": ".=",
    "a.b[x] = x": "[]=",
    "a.b[x if x else 0] += 1": "[]=",
    "a.b[x or 0] = 1": "[]=",
    "a.b[x:] = x": "[]=",
    "a.b[x:x] += x": "[]=",
    "a.b[1:2, ...] *= x": "[]=",
    "del a.b[:x]": "[]=",
    "a.b[:x].c = 1": "[] .=",
    "a.b[0], y = x, x": "[]=",
    "a[0].c = 1": ".=",
    "a[x:].c = 1": ".=",
    "getattr(a, 'b').m()": ".m () ;",
    "getattr(a, getattr(x, 'no', 'b'), None).c = 1": ".=",
    "getattr(a.b, x).c = 1": ". .=",
    "setattr(a.b, x, getattr(x, x))": ".=",
    "vars(a.b)[x] = 1": ".__dict__ []=",
    "with a.b.m(): pass": ".m () with",
    "y = next(a.b, None)": "next",
    "y = next(x, a.b)": "",
    "random.shuffle(a.b.c)": ".c changed",
    "y = random.shuffle(a.b)": "",
    "for g in a.b: y = g.step(x)": "loop",
    "with a.b: pass": "",
    "setattr(f, 'c', a.b)": "",
    "f(a.b).c = 1": "",
    "f(a.b, x).m()": "",
    "f(*a.b).m()": "",
    "x.count(a.b).m()": "",
    "x[a.b].c = 1": "",
    "x[a.b] = 1": "",
    "x[a.b] += 1": "",
    "x[a.b:x].c = 1": "",
    "x[0] = a.b": "",
    "f.c = a.b": "",
    "a.b += 1": "",
    "(a.b + x).m()": "",
    "(-a.b).m()": "",
    "[a.b].append(1)": "",
    "(a.b, x)[0].m()": "",
    "(y := a.b).m()": "",
    "(a.b or x).m()": "",
    "y, z = a.b, x; y.m()": "",
    "y, z = a.b; y.m()": "",
    "y = 0 < a.b < x.m()": "",
    "f'{a.b}'.m()": "",
    "hasattr(a, 'b').m()": "",
    "operator.attrgetter('b')(a).m()": "",
    "operator.itemgetter(0)(a).m()": "",
    "list(map(getattr, [a], 'b')).m()": "",
    "getattr = hasattr; getattr(a, 'b').m()": "",
    "setattr = f; setattr(a.b, x, x)": "",
    "for g in a.b: g['lr'] = x": "loop",
    "for g in a.b:\n  if x: g.c += x": "loop",
    "for i, g in enumerate(a.b): g.update(x)": "loop",
    "for k, g in a.b.items(): g.data.zero_()": ".items () loop",
    "for g in a.b: x[g] = g.c; x.append(g); y = g.add(1); g.copy().update(x)": "",
    "for g in a.b: g = dict(g); g['lr'] = x": "",
    "for g in a.b: pass\ng.c = 1": "",
}


def names():
    return {"a": Spy(), "x": [1], "f": lambda *args: None, "operator": operator, "random": random}


def seen(run, *args):
    with pytest.raises(Seen) as caught:
        run(*args)
    return str(caught.value)


@pytest.mark.parametrize("source", CASES)
def test_the_chain_is_the_same_in_a_script_and_in_a_function_that_has_been_specialised(source):
    scope = names()
    exec(f"def function(a, x):\n{textwrap.indent(source, '    ')}", scope)
    assert seen(exec, source, names()) == CASES[source]
    assert {seen(scope["function"], Spy(), [1]) for _ in range(40)} == {CASES[source]}


def test_a_script_with_more_names_than_fit_in_a_byte():
    padding = "".join(f"n{i} = {i}.5\n" for i in range(300))
    assert seen(exec, f"{padding}a.b.m(n299).c = 1", names()) == ".m () .="


def test_an_argument_that_is_awaited():
    async def function(a):
        a.b.m(await asyncio.sleep(0)).c = 1

    assert seen(function(Spy()).send, None) == ".m () .="


def test_a_value_that_waits_on_the_stack_through_a_finally_block():
    def function(a, x):
        try:
            return a.b
        finally:
            x.append(1)
            x[0] = 2

    assert seen(function, Spy(), []) == ""
