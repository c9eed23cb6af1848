"""A function's bytecode in one form for all versions of Python, and which instruction uses the value of which.

An instruction that is not known here counts as using the value, so a new Python can only make a chain look shorter.
"""

from __future__ import annotations

import bisect
import dis
import sys
from types import CodeType
from typing import Any, NamedTuple

ATTRIBUTE_LOADS = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
VARIABLE_LOADS = frozenset(
    {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF", "LOAD_NAME", "LOAD_GLOBAL"}
)
VARIABLE_STORES = frozenset({"STORE_FAST", "STORE_DEREF", "STORE_NAME", "STORE_GLOBAL"})
CALLS = frozenset({"CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX"})

_JUMPS = frozenset(dis.hasjrel) | frozenset(dis.hasjabs)
_GOTOS = frozenset({"JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"})
_EXITS = frozenset({"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"})
_PUSHES = VARIABLE_LOADS | {
    "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT", "LOAD_CLOSURE", "LOAD_CLASSDEREF", "LOAD_LOCALS",
    "PUSH_NULL", "KW_NAMES",
}  # fmt: skip
_PREFIXES = frozenset({"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL"})
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": (("LOAD_FAST", 1), ("LOAD_FAST", 1)),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": (("LOAD_FAST", 1), ("LOAD_FAST", 1)),
    "STORE_FAST_LOAD_FAST": (("STORE_FAST", -1), ("LOAD_FAST", 1)),
    "STORE_FAST_STORE_FAST": (("STORE_FAST", -1), ("STORE_FAST", -1)),
}
_SHUFFLES = {"DUP_TOP": ("COPY", 1), "ROT_TWO": ("SWAP", 2), "ROT_THREE": ("SWAP", 3), "ROT_FOUR": ("SWAP", 4)}
_NULL_BELOW_CALLEE = sys.version_info[:2] in ((3, 11), (3, 12))


class Instruction(NamedTuple):
    name: str
    arg: int
    value: Any
    effect: int
    """How it changes the height of the stack, along the path that `Disassembly.user_of` takes."""
    target: int | None = None
    """The offset that it jumps to."""


class Use(NamedTuple):
    position: int
    above: int
    """How many values lie on the stack above the one that is used."""


class Disassembly:
    def __init__(self, code: CodeType) -> None:
        self.instructions: list[Instruction] = []
        self._starts: list[int] = []
        start, carried = None, 0
        for raw in dis.get_instructions(code):
            start = raw.offset if start is None else start
            jumps = raw.opcode in _JUMPS and (raw.opname in _GOTOS or raw.argval > raw.offset)
            carried += dis.stack_effect(raw.opcode, raw.arg, jump=jumps)
            if raw.opname not in _PREFIXES:
                for instruction in _normalised(code, raw, carried, raw.argval if jumps else None):
                    self.instructions.append(instruction)
                    self._starts.append(start)
                start, carried = None, 0

    def position_of(self, offset: int) -> int:
        """Return the instruction's index. The offset may be that of its prefix, or lie in its inline cache."""
        position = bisect.bisect_right(self._starts, offset) - 1
        return bisect.bisect_left(self._starts, self._starts[position])

    def user_of(self, position: int) -> Use | None:
        """Find the first instruction that touches the value that the one at `position` leaves on the stack."""
        first = self.instructions[position]
        above = 0
        if first.name in ATTRIBUTE_LOADS:  # a method takes two slots, and the lower one is followed
            above = first.effect
        elif first.name == "LOAD_GLOBAL":
            above = first.effect - 1
        position += 1
        seen = set()
        while position < len(self.instructions) and position not in seen:
            seen.add(position)
            instruction = self.instructions[position]
            if instruction.name in _EXITS:
                break
            if _touches(instruction, above):
                return Use(position, above)
            above += instruction.effect
            # All paths through an expression meet again, and a forward jump leaves the loops inside it.
            position = position + 1 if instruction.target is None else self.position_of(instruction.target)
        return None

    def is_called(self, use: Use) -> bool:
        """Whether the value is what is called there, and not an argument."""
        instruction = self.instructions[use.position]
        left = use.above + instruction.effect
        return instruction.name in CALLS and (left == 0 or (left == -1 and _NULL_BELOW_CALLEE))

    def callee_at(self, position: int) -> Instruction | None:
        """If `position` is a call with plain arguments, return the load of the variable or attribute that it calls."""
        if self.instructions[position].name not in ("CALL", "CALL_FUNCTION", "CALL_METHOD"):
            return None
        for earlier in range(position - 1, -1, -1):
            load = self.instructions[earlier]
            if load.name in VARIABLE_LOADS or load.name in ATTRIBUTE_LOADS:
                use = self.user_of(earlier)
                if use and use.position == position and self.is_called(use):
                    return load
        return None


def _normalised(code: CodeType, raw: dis.Instruction, effect: int, target: int | None) -> list[Instruction]:
    if raw.opname in _PAIRS:
        halves = zip(_PAIRS[raw.opname], raw.argval, strict=True)
        return [Instruction(name, 0, variable, change) for (name, change), variable in halves]
    if raw.opname == "DUP_TOP_TWO":
        return [Instruction("COPY", 2, 2, 1)] * 2
    name, arg = _SHUFFLES.get(raw.opname, (raw.opname, raw.arg or 0))
    if name == "BINARY_OP" and raw.argrepr == "[]":
        name = "BINARY_SUBSCR"
    value = raw.argval
    if name == "KW_NAMES":  # Python 3.11 does not look this constant up
        value = code.co_consts[arg]
    elif name == "LOAD_SPECIAL":
        value = raw.argrepr
    return [Instruction(name, arg, value, effect, target)]


def _touches(instruction: Instruction, above: int) -> bool:
    name = instruction.name
    if name in ("COPY", "SWAP", "ROT_N"):
        return instruction.arg > above
    if name in _PUSHES or name in _GOTOS or (name.startswith("BUILD_") and instruction.effect == 1):
        return False
    if not above:
        return True
    # Most instructions leave a result. If that lands in the value's slot or below it, the value was an operand.
    only_pops = name.startswith("POP_")
    return above + instruction.effect < (0 if only_pops else 1)
