"""What a function's bytecode says of its variables and loops."""

import dis
from collections.abc import Callable, Iterator
from functools import cache, wraps
from itertools import pairwise
from types import CodeType
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_LOADS = ("LOAD_FAST", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLOSURE", "LOAD_GLOBAL", "LOAD_FROM_DICT", "DELETE_")
_STORES = ("STORE_FAST", "STORE_NAME", "STORE_DEREF", "STORE_GLOBAL")
_NEVER_FALL_THROUGH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_CHANGING_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "extend", "insert", "pop", "popleft", "remove", "setdefault", "update"}
)
_READ_ANY_VARIABLE = frozenset({"globals", "locals", "exec"})


class LoopSpan(NamedTuple):
    """Offsets in the bytecode."""

    first: int
    last: int
    is_for: bool


def _cache_by_place(function: Callable[[CodeType, int], T]) -> Callable[[CodeType, int], T]:
    """For what every step asks. `cache` would hash the code each time, with all the functions in it."""
    known: dict[tuple[int, int], tuple[T, CodeType]] = {}  # with the code, so that no id is used twice

    @wraps(function)
    def cached(code: CodeType, offset: int) -> T:
        key = id(code), offset
        if key not in known:
            known[key] = function(code, offset), code
        return known[key][0]

    return cached


@cache
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _names(instruction: dis.Instruction) -> tuple[set[str], set[str]]:
    """The variables that it reads, and those that it writes."""
    operation = instruction.opname
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    if operation == "STORE_FAST_LOAD_FAST":
        return {names[1]} - {names[0]}, {names[0]}
    if operation.startswith(_STORES):
        return set(), set(names)
    if operation.startswith(_LOADS) and operation not in ("DELETE_ATTR", "DELETE_SUBSCR", "LOAD_FAST_AND_CLEAR"):
        return set(names), set()
    return set(), set()


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


@cache
def _used_by_nested(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The variables of `code` that the functions in it read, and those that they write."""
    read: set[str] = set()
    written: set[str] = set()
    for nested in list(with_nested(code))[1:]:
        for instruction in _instructions(nested):
            is_global = instruction.opname.endswith("_GLOBAL") and code.co_name == "<module>"
            if is_global or (instruction.opname.endswith("_DEREF") and instruction.argval in code.co_cellvars):
                reads, writes = _names(instruction)
                read |= reads
                written |= writes
    return frozenset(read), frozenset(written)


def written_by_nested(code: CodeType) -> frozenset[str]:
    return _used_by_nested(code)[1]


@cache
def assigned_attributes(code: CodeType, of_self: bool) -> set[str]:
    """Those that it assigns on `self`, or else those that it assigns on other objects."""
    pairs = (pair for each in with_nested(code) for pair in pairwise(_instructions(each)))
    return {store.argval for load, store in pairs if store.opname == "STORE_ATTR" and _loads_self(load) == of_self}


def _loads_self(load: dis.Instruction) -> bool:
    return bool((load.argval[-1] if isinstance(load.argval, tuple) and load.argval else load.argval) == "self")


def mentioned_names(code: CodeType) -> set[str]:
    return {name for each in with_nested(code) for name in each.co_names + each.co_freevars}


@cache
def _live_before(code: CodeType) -> dict[int, frozenset[str]]:
    """For each offset, the variables that may be read from there on before they are assigned."""
    instructions = _instructions(code)
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    by_any_call = set(_used_by_nested(code)[0])
    if _READ_ANY_VARIABLE & mentioned_names(code):
        by_any_call.update(code.co_names + code.co_varnames + code.co_cellvars)
    graph = []
    for instruction, following in zip(instructions, [*instructions[1:], None], strict=True):
        reads, writes = _names(instruction)
        successors = [instruction.argval] if instruction.opcode in dis.hasjrel else []
        if following and not instruction.opname.startswith(_NEVER_FALL_THROUGH):
            successors.append(following.offset)
        if instruction.opname.startswith("CALL"):
            reads |= by_any_call
            successors += [entry.target for entry in handlers if entry.start <= instruction.offset < entry.end]
        graph.append((instruction.offset, reads, writes, successors))
    live = {instruction.offset: frozenset[str]() for instruction in instructions}
    has_grown = True
    while has_grown:
        has_grown = False
        for offset, reads, writes, successors in reversed(graph):
            names = frozenset().union(*(live[successor] for successor in successors)) - writes | reads
            has_grown |= names != live[offset]
            live[offset] = names
    return live


@_cache_by_place
def live_at(code: CodeType, offset: int) -> frozenset[str]:
    return _live_before(code)[offset]


@_cache_by_place
def live_after(code: CodeType, offset: int) -> frozenset[str]:
    """Once the call at `offset` has returned, or the `for` statement there has got another item."""
    return next((names for place, names in _live_before(code).items() if place > offset), frozenset())


def live_after_loop(code: CodeType, offset: int) -> frozenset[str]:
    """Once the `for` statement at `offset` has run out of items. Nothing if there is none."""
    heads = (each for each in _instructions(code) if each.offset == offset and each.opname == "FOR_ITER")
    return next((live_at(code, head.argval) for head in heads), frozenset())


def read_after(code: CodeType, offset: int) -> set[str]:
    """The live variables that the rest of the function reads, and does not only delete."""
    rest = [each for each in _instructions(code) if each.offset > offset and each.opname.startswith("LOAD_")]
    return {name for each in rest for name in _names(each)[0]} & live_after(code, offset)


@_cache_by_place
def loops_around(code: CodeType, offset: int) -> tuple[LoopSpan, ...]:
    instructions = _instructions(code)
    real = [instruction for instruction in instructions if instruction.opname != "EXTENDED_ARG"]
    loops = set()
    for jump in instructions:
        if jump.opcode in dis.hasjrel and jump.argval <= offset <= jump.offset:
            head = next(instruction for instruction in real if instruction.offset >= jump.argval)
            if head.opname == "FOR_ITER":
                loops.add(LoopSpan(head.offset, head.argval, is_for=True))
            else:
                loops.add(LoopSpan(jump.argval, jump.offset, is_for=False))
    return tuple(sorted(loops))


@cache
def writes(code: CodeType) -> list[tuple[str, str, str | None]]:
    """The operation and the name of each assignment. For a container that it changes, those that load it, and a key."""
    found: list[tuple[str, str, str | None]] = []
    dotted_names: dict[object, dis.Instruction] = {}  # the last part of each, by the line and column where it begins
    instructions = _instructions(code)
    for instruction in instructions:
        span = instruction.positions or dis.Positions()
        owner = dotted_names.get((span.lineno, span.col_offset))
        is_name = instruction.opname.startswith("LOAD_") and isinstance(instruction.argval, str)
        if instruction.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
            found.append((instruction.opname, instruction.argval, None))
        elif owner and instruction.opname == "STORE_SUBSCR":
            following = instructions[instructions.index(owner) + 1]
            is_named = following.opname == "LOAD_CONST" and isinstance(following.argval, str)
            found.append((owner.opname, owner.argval, following.argval if is_named else None))
        elif owner and is_name and instruction.argval in _CHANGING_METHODS:
            found.append((owner.opname, owner.argval, None))
        elif is_name:
            dotted_names[span.lineno, span.col_offset] = instruction
    return found


def tests_then_sets(code: CodeType, name: str) -> bool:
    """As in `if not is_open: ...; is_open = True`."""
    if name not in code.co_names + code.co_varnames + code.co_freevars + code.co_cellvars:
        return False
    steps = [instruction for instruction in _instructions(code) if instruction.opname != "TO_BOOL"]
    is_tested = False
    for instruction, following in pairwise(steps):
        if instruction.argval == name and instruction.opname.startswith("STORE_") and is_tested:
            return True
        is_tested |= instruction.argval == name and following.opname.startswith("POP_JUMP")
    return False
