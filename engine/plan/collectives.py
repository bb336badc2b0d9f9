"""Reads a compiled program's text: its collectives, and its kernels. A loop's body counts once for each trip."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

_KINDS = "all-gather|all-reduce|reduce-scatter|ragged-all-to-all|all-to-all|collective-permute|send"
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) \(.*\{\n((?: .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)$", re.MULTILINE)
_CALLED = re.compile(r"\b(?:calls|body|to_apply|\w+_computations?)=(\{.*?\}|\S+)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Instruction(NamedTuple):
    name: str
    result: str
    operation: str
    rest: str


class Collective(NamedTuple):
    kind: str
    bytes: int  # Of its result on one device, or for a reduce-scatter of what goes in.
    times: int  # In one step.


def _sizes(types: str) -> list[int]:
    arrays = _ARRAY.findall(types)
    return [math.prod(map(int, filter(None, shape.split(",")))) * int(bits or 8) // 8 for bits, shape in arrays]


class Program:
    def __init__(self, text: str) -> None:
        found = _COMPUTATION.findall(re.sub(r'\n(?="|\}\})', "", text))  # A kernel's attributes span lines.
        self._entry = next(name for is_entry, name, _ in found if is_entry)
        self._bodies = {name: [Instruction(*x) for x in _INSTRUCTION.findall(body)] for _, name, body in found}

    def collectives(self) -> list[Collective]:
        """The most bytes first."""
        counts: Counter[tuple[str, int]] = Counter()
        seen = set()
        for within, (_, result, operation, rest), times in self._walk(self._entry, 1):
            if not (match := re.fullmatch(rf"({_KINDS})(-start)?", operation)):
                continue
            if re.search(r"replica_groups=\{\{\d+\}", rest):  # Each device alone, which sends nothing.
                continue
            kind = match[1]
            sizes = _sizes(result)
            # A TPU overlaps a collective by repeating it in each of a chain of fusions.
            if (chain := re.search(r'chain_id="(\d+)"', rest)) and chain[1] in seen:
                continue
            seen |= {chain[1]} if chain else set()
            size = max(sizes, default=0) if match[2] or kind == "send" else sum(sizes)
            if kind == "reduce-scatter":
                operands = re.findall(r"%([\w.-]+)", rest.partition(")")[0])
                size = sum(sum(_sizes(x.result)) for x in self._bodies[within] if x.name in operands)
            counts["reduce-scatter" if within.startswith("all-reduce-scatter") else kind, size] += times
        return sorted((Collective(*key, times) for key, times in counts.items()), key=lambda x: -x.bytes * x.times)

    def kernels(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for _, instruction, times in self._walk(self._entry, 1):
            if 'custom_call_target="tpu_custom_call"' in instruction.rest:
                counts[re.sub(r"[._\d]+$", "", instruction.name)] += times
        return dict(sorted(counts.items()))

    def _walk(self, computation: str, times: int) -> Iterator[tuple[str, Instruction, int]]:
        for instruction in self._bodies[computation]:
            yield computation, instruction, times
            trips = self._trips(instruction) if instruction.operation == "while" else 1
            for called in re.findall(r"[\w.-]+", " ".join(_CALLED.findall(instruction.rest))):
                yield from self._walk(called, times * trips) if called in self._bodies else ()

    def _trips(self, loop: Instruction) -> int:
        """A loop whose length only the data knows counts once."""
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.rest):
            return int(known[1])
        condition = self._bodies[re.findall(r"condition=%?([\w.-]+)", loop.rest)[0]]
        bounds = [re.match(r"\d+", x.rest) for x in condition if x.operation == "constant"]
        return max((int(bound[0]) for bound in bounds if bound), default=1)
