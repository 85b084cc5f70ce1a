"""Runs one instruction on a stack of names instead of objects, and hides how Python versions differ in that."""

import dis
from collections.abc import Iterator
from typing import NamedTuple

# The names of operations are those of `dis`, but for these, each of which stands for several opcodes.
LOAD = "LOAD"
STORE = "STORE"
DELETE = "DELETE"
LOAD_ITEM = "LOAD_ITEM"
CALL = "CALL"

_SCOPES = ("FAST", "DEREF", "GLOBAL", "NAME")
_ALIASES = {
    **{f"{action}_{scope}": action for action in (LOAD, STORE, DELETE) for scope in _SCOPES},
    **dict.fromkeys(("LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_CLOSURE", "LOAD_CLASSDEREF"), LOAD),
    **dict.fromkeys(("LOAD_FROM_DICT_OR_DEREF", "LOAD_FROM_DICT_OR_GLOBALS"), LOAD),
    **dict.fromkeys(("BINARY_SUBSCR", "BINARY_SLICE"), LOAD_ITEM),
    **dict.fromkeys(("CALL_KW", "CALL_FUNCTION_EX"), CALL),
    **dict.fromkeys(("LOAD_METHOD", "LOAD_SUPER_ATTR"), "LOAD_ATTR"),
    "UNPACK_EX": "UNPACK_SEQUENCE",
}
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": (LOAD, LOAD),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": (LOAD, LOAD),
    "STORE_FAST_LOAD_FAST": (STORE, LOAD),
    "STORE_FAST_STORE_FAST": (STORE, STORE),
}
# Operations that leave no result on the stack, by how their names start.
_NO_RESULT = (STORE, DELETE, "POP_", "JUMP", "NOP", "NOT_TAKEN", "RESUME", "PRECALL", "MAKE_CELL", "END_FOR")
# Methods whose result shares its contents with the object.
_VIEWS = frozenset({"detach", "view", "view_as", "reshape", "ravel", "narrow", "numpy", "get", "setdefault"})


class Value(NamedTuple):
    """What is known of an object on the stack."""

    name: str | None = None  # the variable or attribute that it was loaded from
    part_of: frozenset[str] = frozenset()  # the names whose contents change with its contents
    owner: frozenset[str] = frozenset()  # of an attribute: `part_of` of the object that has it
    result_of: str | None = None  # the function that returned it
    constant: object = None
    keyword: str | None = None  # the parameter that it is passed as
    loop: int | None = None  # the FOR_ITER that it came from
    saved: str | None = None  # the variable that an inlined comprehension will restore from it


Stack = tuple[Value, ...]
_UNKNOWN = Value()


class Operation(NamedTuple):
    """An instruction, or one half of an instruction that does two things, with the stack before it."""

    name: str
    argument: object
    effect: int
    stack: Stack
    instruction: dis.Instruction

    @property
    def is_global(self) -> bool:
        return self.name in (LOAD, STORE, DELETE) and self.instruction.opname.endswith(("GLOBAL", "GLOBALS", "NAME"))

    @property
    def variable(self) -> str | None:
        """The variable that it loads, stores or deletes, unless that is an inlined comprehension's own."""
        if self.name not in (LOAD, STORE, DELETE) or any(value.saved == self.argument for value in self.stack):
            return None
        return str(self.argument)

    @property
    def function(self) -> Value:
        """What a call calls. It has two slots, and which of them is empty depends on the version."""
        first, second = self.stack[self.effect - 1 :][:2]
        return second if first == _UNKNOWN else first

    @property
    def arguments(self) -> Stack:
        arguments = self.stack[self.effect - 1 :][2:]
        if self.instruction.opname == "CALL_KW":
            return _with_keywords(arguments[:-1], arguments[-1].constant)
        return arguments


def operations(instruction: dis.Instruction, stack: Stack, jump: bool = False) -> Iterator[Operation]:
    if instruction.opname in _PAIRS:
        for name, variable in zip(_PAIRS[instruction.opname], instruction.argval, strict=True):
            operation = Operation(name, variable, 1 if name == LOAD else -1, stack, instruction)
            yield operation
            stack = _run(operation)
    else:
        name = _ALIASES.get(instruction.opname, instruction.opname)
        if name == "BINARY_OP" and instruction.argrepr == "[]":
            name = LOAD_ITEM
        yield Operation(name, instruction.argval, _effect(instruction, jump), stack, instruction)


def stack_after(instruction: dis.Instruction, stack: Stack, jump: bool) -> Stack:
    *_, last = operations(instruction, stack, jump)
    return _run(last)


def _effect(instruction: dis.Instruction, jump: bool) -> int:
    match instruction.opname:
        case "PRECALL":  # 3.11 counts the arguments as gone here, though the CALL after it takes them.
            return 0
        case "CALL":
            return -1 - int(instruction.argval)
        case "RETURN_GENERATOR":  # Before 3.13 the value that starts the generator is not counted.
            return 1
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def _run(operation: Operation) -> Stack:
    stack = operation.stack
    size = len(stack) + operation.effect
    if operation.name == "SWAP":
        other = -operation.instruction.argval
        return (*stack[:other], stack[-1], *stack[other + 1 : -1], stack[other])
    if operation.name == "KW_NAMES":
        return _with_keywords(stack, operation.argument)
    results = _results(operation)
    return (*stack[: size - len(results)], *results)


def _results(operation: Operation) -> Stack:
    """The values that the operation leaves on top of the stack."""
    name, argument, effect, stack, instruction = operation
    if name == LOAD:
        return (Value(str(argument), frozenset({str(argument)})), *(_UNKNOWN,) * (effect - 1))
    if name == "LOAD_ATTR":
        return (_attribute(stack[-1], str(argument)), *(_UNKNOWN,) * effect)
    if name == LOAD_ITEM:
        return (Value(part_of=stack[effect - 1].part_of),)
    if name == CALL:
        function = operation.function
        return (Value(part_of=function.owner if function.name in _VIEWS else frozenset(), result_of=function.name),)
    if name == "LOAD_CONST":
        return (Value(constant=argument),)
    if name == "LOAD_FAST_AND_CLEAR":
        return (Value(saved=str(argument)),)
    if name == "COPY":
        return (stack[-instruction.argval],)
    if name == "LOAD_SPECIAL":
        return (stack[-1],)
    if name == "FOR_ITER":
        return (Value(loop=instruction.offset),) * effect
    if name == "UNPACK_SEQUENCE":
        return (Value(loop=stack[-1].loop),) * (effect + 1)
    if name.startswith(_NO_RESULT) or len(stack) + effect == 0:
        return (_UNKNOWN,) * effect
    if effect <= 0 and stack[effect - 1].saved:
        return ()
    return (_UNKNOWN,) * max(effect, 1)


def _with_keywords(values: Stack, keywords: object) -> Stack:
    assert isinstance(keywords, tuple)
    start = len(values) - len(keywords)
    named = (value._replace(keyword=keyword) for value, keyword in zip(values[start:], keywords, strict=True))
    return (*values[:start], *named)


def _attribute(owner: Value, name: str) -> Value:
    # `data` is a tensor's contents, and also a common name for an object's own field.
    return Value(name, owner.part_of | {name} if name == "data" else frozenset({name}), owner.part_of)
