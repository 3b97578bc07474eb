"""Translates PTX statements to the machine's operations. Each register and constant becomes a row."""

import re
from enum import IntEnum
from typing import NamedTuple

from tests.support.emulated_gpu.ptx import Listing, Statement

SHARED_BASE = 1024
# The machine fills these rows itself.
_SPECIAL_ROWS = {"%tid.x": 0, "%laneid": 1, "%ctaid.x": 2, "%ctaid.y": 3, "%ctaid.z": 4}
GRID_REGISTERS = ("%nctaid.x", "%nctaid.y", "%nctaid.z")
# These words of an opcode change nothing here.
_IGNORED_WORDS = {"rn", "ftz", "approx", "full", "sync", "aligned"}
_COLLECTIVES = {"shfl", "redux", "vote", "elect", "wgmma"}
_MATRIX_TYPES = ("bf16", "f16", "tf32", "e4m3", "s8")
_CONSTANT = re.compile(r"-?\d.*|global_smem")


class Flow(IntEnum):
    PLAIN = 0
    COLLECTIVE = 1
    BARRIER = 2
    BRANCH = 3


class Step(NamedTuple):
    """One operation of the machine. An operand is a register's or a constant's text, or a plain number."""

    name: str
    operands: list[str | int]
    flow: Flow = Flow.PLAIN


class UpperHalf(str):
    """Stands for the second row of the 64-bit operand that it names."""


def _constant_bits(text: str) -> int:
    if text == "global_smem":
        return SHARED_BASE
    if text[:2] in ("0f", "0F"):
        return int(text[2:], 16)
    return int(text.removesuffix("U"), 0) % (1 << 64)


def _width(type_name: str) -> int:
    return 32 if type_name == "pred" else int(type_name[1:])


def _listed(operand: str | list[str]) -> list[str]:
    return operand if isinstance(operand, list) else [operand]


def _address(operand: str) -> list[str | int]:
    base, _, offset = operand[1:-1].partition("+")
    return [base, int(offset or "0", 0)]


def _extension(register: str, type_name: str) -> list[Step]:
    """Fill the rest of a register that is wider than the value just loaded or converted into it."""
    is_wide = register.startswith("%rd")
    if type_name in ("s8", "s16") or (type_name == "s32" and is_wide):
        return [Step(f"cvt_s{64 if is_wide else 32}_{type_name}", [register, register])]
    if is_wide and not type_name.endswith("64"):
        return [Step("cvt_u64_u32", [register, register])]
    return []


def _generic(words: list[str], operands: list) -> list[Step]:
    flat = [part for operand in operands for part in operand.split("|")]
    flow = Flow.COLLECTIVE if words[0] in _COLLECTIVES else Flow.PLAIN
    return [Step("_".join(words), flat, flow)]


def _paired_floats(words: list[str], operands: list) -> list[Step]:
    """Apply an operation to each of the two float32 values that its 64-bit operands hold."""
    name = "_".join(words).removesuffix("x2")
    return [Step(name, operands), Step(name, [UpperHalf(operand) for operand in operands])]


def _extreme(words: list[str], operands: list) -> list[Step]:
    """Take the least or the largest of two sources or, from sm_100 on, of three."""
    name = "_".join(words)
    if len(operands) == 3:
        return [Step(name, operands)]
    result, first, second, third = operands
    return [Step(name, ["%temporary0", first, second]), Step(name, [result, "%temporary0", third])]


def _untyped(words: list[str], operands: list) -> list[Step]:
    """Only the width matters to this operation, and a row has room for any type up to 32 bits."""
    return [Step(f"{words[0]}_b{max(32, _width(words[-1]))}", operands)]


def _cvt(words: list[str], operands: list) -> list[Step]:
    steps = _generic(words, operands)
    return steps + _extension(operands[0], words[-2]) if operands[0].startswith("%rd") else steps


def _setp(words: list[str], operands: list) -> list[Step]:
    if not words[-1].endswith("x2"):
        return _generic(words, operands) if len(operands) == 3 else [Step("setp_with_a_predicate", [])]
    results, left, right = operands
    lower, upper = results.split("|")
    name = "_".join(words).removesuffix("x2")
    return [
        Step(name, [lower, left, right]),
        Step("shr_b32", ["%temporary0", left, "16"]),
        Step("shr_b32", ["%temporary1", right, "16"]),
        Step(name, [upper, "%temporary0", "%temporary1"]),
    ]


def _mov(words: list[str], operands: list) -> list[Step]:
    """Move a register, join parts into one, or split one into parts."""
    target, source = operands
    width = _width(words[-1])
    if isinstance(target, str) and isinstance(source, str):
        return _untyped(words, operands)
    is_joining = isinstance(source, list)
    whole, parts = (target, source) if is_joining else (source, target)
    part_width = width // len(parts)
    steps = []
    for index, part in enumerate(parts):
        row = UpperHalf(whole) if index * part_width >= 32 else whole
        field = [str(index * part_width % 32), str(part_width)]
        steps.append(
            Step("bfi_b32", [row, part, row, *field]) if is_joining else Step("bfe_u32", [part, row, *field])
        )
    return steps


def _load_or_store(words: list[str], operands: list) -> list[Step]:
    name, type_name = words[0], words[-1]
    place, values = operands[:2] if name == "st" else (operands[1], operands[0])
    registers = _listed(values)
    if "param" in words:
        steps = _untyped(["mov", type_name], [registers[0], place[1:-1]])
    else:
        spaces = [word.partition("::")[0] for word in words if word.startswith(("global", "shared"))]
        rows = registers
        if _width(type_name) == 64:
            rows = [row for register in registers for row in (register, UpperHalf(register))]
        part_bytes = min(4, _width(type_name) // 8)
        steps = [Step("_".join([name, *spaces]), [*_address(place), part_bytes, len(rows), *rows])]
    if name == "ld":
        steps += [step for register in registers for step in _extension(register, type_name)]
    return steps


def _cp(words: list[str], operands: list) -> list[Step]:
    if words[2] not in ("ca", "cg"):
        return _generic(words, operands)
    target, source, size, *more = operands
    num_read = more[0] if more else size
    return [Step("cp_async", [*_address(target), *_address(source), size, num_read])]


def _move_matrices(words: list[str], operands: list) -> list[Step]:
    place, values = operands if words[0] == "stmatrix" else reversed(operands)
    registers = _listed(values)
    name = words[0] if "m8n8" in words else "_".join(words)
    return [
        Step(name, [*_address(place), int("trans" in words), len(registers), *registers], Flow.COLLECTIVE)
    ]


def _padded(registers: list[str], length: int) -> list[str]:
    return registers + ["_"] * (length - len(registers))


def _mma(words: list[str], operands: list) -> list[Step]:
    results, left, right, sums = operands
    if len(results) != 4 or words[-2] != words[-3]:
        return [Step("_".join(words), [])]
    depth = int(words[1].partition("k")[2])
    registers = [*results, *sums, *_padded(left, 4), *_padded(right, 2)]
    return [Step("mma", [_MATRIX_TYPES.index(words[-2]), depth, *registers], Flow.COLLECTIVE)]


def _wgmma(words: list[str], operands: list) -> list[Step]:
    if words[1] == "fence":
        return []
    if words[1] != "mma_async":
        return _generic(words, operands)
    sums, left, right, keeps_sums, *options = operands
    signs, transposes = options[:2], ["0", "0", *options[2:]]
    if "-1" in signs or words[-3] == "f16" or words[-1] != words[-2]:
        return [Step("_".join(words), [])]
    is_left_in_registers = isinstance(left, list)
    numbers = [
        _MATRIX_TYPES.index(words[-1]),
        2 * len(sums),
        int(is_left_in_registers),
        int(not is_left_in_registers and transposes[-2] == "1"),
        int(transposes[-1] == "1"),
    ]
    return [Step("wgmma", [*numbers, keeps_sums, right, *_padded(_listed(left), 4), *sums], Flow.COLLECTIVE)]


def _barrier(words: list[str], operands: list) -> list[Step]:
    if "warp" in words:
        return [Step("nothing", [], Flow.COLLECTIVE)]
    is_of_all_threads = operands == ["0"]
    return [Step("nothing" if is_of_all_threads else "named_barrier", [], Flow.BARRIER)]


def _branch(words: list[str], operands: list) -> list[Step]:
    return [Step("nothing", operands, Flow.BRANCH)]


_TRANSLATORS = {
    "mov": _mov,
    "selp": _untyped,
    "min": _extreme,
    "max": _extreme,
    "cvt": _cvt,
    "setp": _setp,
    "ld": _load_or_store,
    "st": _load_or_store,
    "cp": _cp,
    "ldmatrix": _move_matrices,
    "stmatrix": _move_matrices,
    "mma": _mma,
    "wgmma": _wgmma,
    "bar": _barrier,
    "barrier": _barrier,
    "bra": _branch,
    "ret": _branch,
    "fence": lambda words, operands: [],
}


class Instruction(NamedTuple):
    name: str
    flow: Flow
    operands: list[int]
    guard: int  # a row, or -1
    is_guard_negated: bool
    text: str


class Assembly:
    """A kernel's instructions, and the rows that they use.

    The rows begin with the special registers, the launch's values and the constants. Other registers follow.
    A form of an instruction that the machine lacks gets a name that it lacks too.
    """

    def __init__(self, listing: Listing) -> None:
        translated = [self._translate(statement) for statement in listing.statements]
        self._rows = dict(_SPECIAL_ROWS)
        self.num_rows = len(_SPECIAL_ROWS)
        self.launch_rows = [self._row(name) for name in (*GRID_REGISTERS, *listing.parameters)]
        texts = {operand for steps in translated for step in steps for operand in step.operands}
        constants = sorted(text for text in texts if isinstance(text, str) and _CONSTANT.fullmatch(text))
        self.constants = {self._row(text): _constant_bits(text) for text in constants}
        self.num_first_rows = self.num_rows

        starts = [0]
        for steps in translated:
            starts.append(starts[-1] + len(steps))
        self._targets = {label: starts[index] for label, index in listing.labels.items()}
        self._end = starts[-1]
        self.instructions = [
            self._encode(step, statement)
            for statement, steps in zip(listing.statements, translated, strict=True)
            for step in steps
        ]

    @staticmethod
    def _translate(statement: Statement) -> list[Step]:
        words = [word for word in statement.words if word not in _IGNORED_WORDS]
        if words[-1] == "f32x2":
            return _paired_floats(words, statement.operands)
        return _TRANSLATORS.get(words[0], _generic)(words, statement.operands)

    def _row(self, name: str) -> int:
        if name not in self._rows:
            if name.startswith("!") or (name.startswith("%") and not re.match(r"%(\w+\d|nctaid)", name)):
                raise NotImplementedError(f"the emulated GPU lacks the operand {name}")
            is_narrow = re.fullmatch(r"%(r|rs|p|f)\d+", name)
            self._rows[name] = self.num_rows
            self.num_rows += 1 if is_narrow else 2
        return self._rows[name] + isinstance(name, UpperHalf)

    def _encode(self, step: Step, statement: Statement) -> Instruction:
        if step.flow == Flow.BRANCH:
            operands = [self._targets[step.operands[0]] if step.operands else self._end]
        else:
            operands = [
                operand if isinstance(operand, int) else self._row(operand) for operand in step.operands
            ]
        guard = statement.guard or ""
        guard_row = self._row(guard.removeprefix("!")) if guard else -1
        return Instruction(step.name, step.flow, operands, guard_row, guard.startswith("!"), statement.text)
