"""What the calling code is about to do with the attribute or item that it is reading.

`old = learner.history` must give a plain list, and `learner.history.append(1)` must reach the actor's list. The handle
is asked the same thing in both, so only the caller's bytecode tells them apart.
"""

from __future__ import annotations

import weakref
from types import FrameType

from remote.calls import chains as c
from remote.calls.chains import Chain, Step
from remote.client.attributes import bytecode
from remote.client.attributes.bytecode import Disassembly, Instruction, Use

_BUILTINS = {
    "getattr": Step(c.ATTRIBUTE),
    "vars": Step(c.ATTRIBUTE, "__dict__"),
    "setattr": Step(c.STORE_ATTRIBUTE),
    "delattr": Step(c.STORE_ATTRIBUTE),
    "next": Step(c.NEXT),
}
_PASSING_ITEMS_ON = frozenset({"enumerate", "reversed", "list", "tuple"})
_INDEX_SLOTS = {"BINARY_SUBSCR": 1, "STORE_SUBSCR": 1, "DELETE_SUBSCR": 1, "BINARY_SLICE": 2, "STORE_SLICE": 2}
_CHANGING_CALLS = frozenset({"pop", "popleft", "popitem", "reset", "setdefault", "step"})
_CHANGING_STATEMENTS = frozenset({
    "add", "append", "appendleft", "clear", "discard", "eval", "extend", "fill", "insert", "load_state_dict", "remove",
    "reverse", "seed", "sort", "train", "update", "zero_grad",
})  # fmt: skip
"""Some classes give a new value under these names, so they count as changes only where the result is not used."""
_CHANGING_FUNCTIONS = frozenset({
    "shuffle", "heapify", "heappush", "insort", "insort_left", "insort_right", "copyto", "fill_diagonal", "constant_",
    "eye_", "kaiming_normal_", "kaiming_uniform_", "normal_", "ones_", "orthogonal_", "trunc_normal_", "uniform_",
    "xavier_normal_", "xavier_uniform_", "zeros_",
})  # fmt: skip
"""These change their first argument. They too count only where the result is not used."""
_TAKING_FUNCTIONS = frozenset({"heappop", "heappushpop", "heapreplace"})
_GOING_ON = (c.ATTRIBUTE, c.ITEM, c.CALL)

_NO_READ = Step("")


class _Reader:
    def __init__(self, frame: FrameType) -> None:
        self._code = Disassembly(frame.f_code)
        self._instructions = self._code.instructions
        # A program's own function that has a builtin's name must never be handed a proxy.
        assigned = {each.value for each in self._instructions if each.name in bytecode.VARIABLE_STORES}
        self._builtins = frozenset({*_BUILTINS, *_PASSING_ITEMS_ON} - {*frame.f_globals, *assigned})
        self.known: dict[int, tuple[Step, Chain]] = {}

    def read_at(self, offset: int) -> tuple[Step, Chain]:
        """Return what the instruction at `offset` reads, and the chain of steps that follows."""
        position = self._code.position_of(offset)
        instruction = self._instructions[position]
        if instruction.name in bytecode.ATTRIBUTE_LOADS:
            read = Step(c.ATTRIBUTE, instruction.value)
        elif instruction.name in ("BINARY_SUBSCR", "BINARY_SLICE"):
            read = Step(c.ITEM)
        elif self._builtin(self._code.callee_at(position)) == "getattr":
            read = Step(c.ATTRIBUTE)
        else:
            return _NO_READ, ()
        return read, self._chain_after(position, read.name)

    def _chain_after(self, position: int, name: str = "") -> Chain:
        steps: list[Step] = []
        while use := self._code.user_of(position):
            step = self._step(position, use, name)
            if step is None:
                break
            if step.kind in (c.WITH, c.DISCARD) and not (steps and steps[-1].kind == c.CALL):
                break
            steps.append(step)
            if step.kind not in _GOING_ON:
                break
            position, name = use.position, step.name if step.kind == c.ATTRIBUTE else ""
        return tuple(steps)

    def _step(self, since: int, use: Use, method: str) -> Step | None:
        instruction, above = self._instructions[use.position], use.above
        name = instruction.name
        if self._code.is_called(use):
            return Step(c.CALL, method, self._mentions_inplace(since, use.position))
        if name in _INDEX_SLOTS:
            return Step(c.ITEM if name.startswith("BINARY") else c.STORE_ITEM) if above == _INDEX_SLOTS[name] else None
        if name == "COPY" and instruction.arg == above + 1:
            return self._step_on_duplicate(use)
        callee = self._code.callee_at(use.position) if above == instruction.arg - 1 else None
        if callee:
            return self._step_as_first_argument(callee, use.position)
        if above:
            return None
        if name in bytecode.ATTRIBUTE_LOADS:
            return Step(c.ATTRIBUTE, instruction.value)
        if name in ("STORE_ATTR", "DELETE_ATTR"):
            return Step(c.STORE_ATTRIBUTE)
        if name in ("SETUP_WITH", "BEFORE_WITH"):
            return Step(c.WITH)
        if name == "GET_ITER" and self._loop_changes_items(use.position + 1):
            return Step(c.CHANGING_LOOP)
        return Step(c.DISCARD) if name == "POP_TOP" else None

    def _builtin(self, load: Instruction | None) -> str:
        return load.value if load and load.name in ("LOAD_GLOBAL", "LOAD_NAME") and load.value in self._builtins else ""

    def _step_as_first_argument(self, callee: Instruction, call: int) -> Step | None:
        builtin = self._builtin(callee)
        if builtin in _PASSING_ITEMS_ON:
            return Step(c.CHANGING_LOOP) if self._chain_after(call) == (Step(c.CHANGING_LOOP),) else None
        unused = self._instructions[call + 1].name == "POP_TOP"
        if callee.value in _TAKING_FUNCTIONS or (unused and callee.value in _CHANGING_FUNCTIONS):
            return Step(c.CHANGING_FUNCTION, callee.value)
        return _BUILTINS.get(builtin)

    def _step_on_duplicate(self, use: Use) -> Step | None:
        """An augmented assignment duplicates its target and the index, to read first and store later."""
        *copies, following = self._instructions[use.position : use.position + use.above + 2]
        if any(each.name != "COPY" for each in copies):
            return None
        if use.above:
            return Step(c.STORE_ITEM) if _INDEX_SLOTS.get(following.name) == use.above else None
        if following.name == "LOAD_SPECIAL" and following.value == "__exit__":
            return Step(c.WITH)
        return Step(c.STORE_ATTRIBUTE) if following.name == "LOAD_ATTR" else None

    def _mentions_inplace(self, start: int, end: int) -> bool:
        constants = (each.value for each in self._instructions[start:end] if each.name in ("LOAD_CONST", "KW_NAMES"))
        names = (name for value in constants for name in (value if type(value) is tuple else (value,)))
        return any(type(name) is str and name == "inplace" for name in names)

    def _loop_changes_items(self, head: int) -> bool:
        loop = self._instructions[head]
        if loop.name != "FOR_ITER" or loop.target is None:
            return False
        variables: set[str] = set()
        unbound = 1
        for position in range(head + 1, self._code.position_of(loop.target)):
            instruction = self._instructions[position]
            if unbound:
                if instruction.name in bytecode.VARIABLE_STORES:
                    variables.add(instruction.value)
                elif not instruction.name.startswith("UNPACK_"):
                    return False
                unbound += instruction.effect
            elif instruction.name in bytecode.VARIABLE_STORES:  # from here on the variable may not be the loop's item
                variables.discard(instruction.value)
            is_item = instruction.name in bytecode.VARIABLE_LOADS and instruction.value in variables
            if is_item and _is_a_change(self._chain_after(position)):
                return True
        return False


def _is_a_change(chain: Chain) -> bool:
    for step in chain:
        if step.kind == c.CALL:
            if chain[-2:] == (step, Step(c.DISCARD)) and step.name in _CHANGING_STATEMENTS:
                return True
            return c.is_in_place_name(step.name) or step.name in _CHANGING_CALLS
    return bool(chain) and chain[-1].kind in c.CHANGES


_readers: dict[int, _Reader] = {}
"""The key is the code object's id, since hashing a code object goes through all its constants."""


def chain_after(frame: FrameType | None, kind: str, name: str = "") -> Chain:
    """Return the steps that follow the read, or none if the frame is not making that very read itself.

    That happens when a function written in C, such as `hasattr` or `attrgetter`, makes the read for the frame.
    """
    if frame is None:
        return ()
    code, offset = frame.f_code, frame.f_lasti
    reader = _readers.get(id(code))
    if reader is None:
        reader = _readers[id(code)] = _Reader(frame)
        weakref.finalize(code, _readers.pop, id(code), None).atexit = False
    found = reader.known.get(offset)
    if found is None:
        found = reader.known[offset] = reader.read_at(offset)
    read, chain = found
    return chain if read.kind == kind and read.name in (name, "") else ()


def without_last_reads(chain: Chain) -> Chain:
    """Return the part of a chain that may change something. What is read after that can be read from a copy."""
    while chain and chain[-1].kind in (c.ATTRIBUTE, c.ITEM):
        chain = chain[:-1]
    return chain
