"""Lists the kernels of a program that XLA has compiled for a GPU, with their FLOPs and bytes, from its text."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

ITEM_SIZES = {"pred": 1, "s8": 1, "u8": 1, "bf16": 2, "f16": 2, "s16": 2, "u16": 2}
ITEM_SIZES |= {"f32": 4, "s32": 4, "u32": 4, "f64": 8, "s64": 8, "u64": 8}
NO_KERNEL = re.compile(
    r"parameter|constant|bitcast|get-tuple-element|tuple|opt-barrier|after-all|partition-id|replica-id|.*-done"
)
COLLECTIVE = re.compile(r"all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute")


class Instruction(NamedTuple):
    name: str
    type: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def shapes(self) -> list[tuple[str, list[int]]]:
        found = re.findall(r"\b(\w+)\[([\d,]*)\]", self.type)
        return [(dtype, [int(x) for x in sizes.split(",") if x]) for dtype, sizes in found if dtype != "token"]

    @property
    def bytes(self) -> int:
        return sum(ITEM_SIZES[dtype] * math.prod(sizes) for dtype, sizes in self.shapes)

    def find(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


Computation = dict[str, Instruction]  # The last one is its result.


class Kernel(NamedTuple):
    """`kind` is "product", "attention", "attention backward", "collective" or "other", or "wait" for no kernel."""

    kind: str
    loops: tuple[int | str, ...]  # around it: a loop's trips, or the name of its scope if the data decide them
    flops: int = 0
    bytes: int = 0  # read and written; for a collective, those that it spreads over the devices


def kernels(text: str) -> list[Kernel]:
    computations: dict[str, Computation] = {}
    entry, root = "", None
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%([\w.\-]+) \(.*\{$", line):
            current = computations[header[2]] = {}
            entry = header[2] if header[1] else entry
        elif found := re.match(r"\s+(ROOT )?%([\w.\-]+) = (.*?) ([\w\-]+)\(([^)]*)(.*)", line):
            operands = re.findall(r"%([\w.\-]+)", found[5])
            current[found[2]] = Instruction(found[2], found[3], found[4], operands, found[6])
            root = found[2] if found[1] else root
        elif line == "}" and root:
            current[root], root = current.pop(root), None
    return list(_walk(computations, entry, ()))


def _walk(computations: dict[str, Computation], name: str, loops: tuple) -> Iterator[Kernel]:
    own = computations[name]
    for step in own.values():
        called = step.find(r"(?:calls|body|to_apply)=%([\w.\-]+)")
        if NO_KERNEL.fullmatch(step.opcode):
            continue
        if step.opcode == "while":
            known = step.find(r'known_trip_count":\{"n":"(\d+)')
            inside = *loops, int(known) if known else step.find(r'op_name="[^"]*?(\w+)\)*/while"')
            if not known:  # The host reads the loop's condition before each trip, and once more at the end.
                yield from (Kernel("wait", loops), Kernel("wait", inside))
            yield from _walk(computations, called, inside)
        elif step.opcode == "conditional":
            raise NotImplementedError("A conditional waits for the host, and its branches cannot be counted.")
        elif step.opcode in ("call", "async-start"):
            yield from _walk(computations, called, loops)
        elif step.opcode.startswith("fusion"):
            inner = computations[called]
            flops = sum(_product_flops(x, inner) for x in inner.values() if x.opcode == "dot")
            yield Kernel("product" if flops else "other", loops, flops, _fusion_bytes(inner))
        else:
            read, target = sum(own[x].bytes for x in step.operands), step.find(r'custom_call_target="([^"]*)')
            if COLLECTIVE.match(step.opcode):
                gathered = step.bytes - (read if step.opcode.endswith("-start") else 0)
                size = gathered if "all-gather" in step.opcode else 2 * read if "all-reduce" in step.opcode else read
                yield Kernel("collective", loops, 0, size)
            elif "fmha" in target:
                yield Kernel("attention backward" if "Backward" in target else "attention", loops)
            elif "cublas" in target:
                yield Kernel("product", loops, _product_flops(step, own), read + step.bytes)
            else:
                yield Kernel("other", loops, 0, read + step.bytes)


def _product_flops(product: Instruction, own: Computation) -> int:
    summed_axes = re.findall(r"\d+", product.find(r'lhs_contracting_dim\w*(?:=\{|":\[)([\d,"]*)'))
    (_, left), (_, result) = own[product.operands[0]].shapes[0], product.shapes[0]
    return 2 * math.prod(result) * math.prod(left[int(axis)] for axis in summed_axes)


def _fusion_bytes(fusion: Computation) -> int:
    """A fusion reads only the part of an operand that it slices, and writes only the part that it updates."""
    users = collections.defaultdict(list)
    for step in fusion.values():
        for place, operand in enumerate(step.operands):
            users[operand].append((step, place))

    def read(value: Instruction) -> int:
        total = 0
        for user, place in users[value.name]:
            if user.opcode == "bitcast":
                total += read(user)
            elif place == 0 and user.opcode in ("slice", "dynamic-slice", "gather"):
                total += user.bytes
            elif place > 0 or user.opcode not in ("dynamic-update-slice", "scatter"):
                return value.bytes
        return min(total, value.bytes) if users[value.name] else value.bytes

    def written(value: Instruction) -> int:
        if value.opcode in ("tuple", "bitcast"):
            return sum(written(fusion[name]) for name in value.operands)
        if value.opcode == "dynamic-update-slice":
            return fusion[value.operands[1]].bytes
        return 2 * fusion[value.operands[2]].bytes if value.opcode == "scatter" else value.bytes

    *_, result = fusion.values()
    return sum(read(x) for x in fusion.values() if x.opcode == "parameter") + written(result)
