"""Reads the text of a compiled program: what runs how often, and on how many bytes."""

import math
import re
from typing import NamedTuple

COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_NO_WORK = (
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "partition-id",
)
_USUAL_BRANCHES = {"every_label_is_near": 1, "shrunk_queries_count": 0}
_SLICES = ("dynamic-slice", "slice", "gather")
_HEADER = re.compile(r"(?P<entry>ENTRY )?%(?P<name>[\w.-]+) \(.*\{$")
_LINE = re.compile(r"\s+(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:,|$)")
_TENSOR = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Tensor(NamedTuple):
    dtype: str
    shape: tuple
    bits: int

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def bytes(self):
        return self.size * self.bits / 8


class Product(NamedTuple):
    dtypes: tuple
    flops: int | None  # None for the TPU's, which are written as convolutions.


class Instruction(NamedTuple):
    name: str
    results: tuple
    op: str
    operands: tuple
    text: str

    @property
    def bytes(self):
        return sum(tensor.bytes for tensor in self.results)

    @property
    def is_collective(self):
        return self.op.startswith(COLLECTIVES)

    @property
    def is_fusion(self):
        return self.op in ("fusion", "fusion-start")

    @property
    def only_allocates(self):
        return 'custom_call_target="AllocateBuffer"' in self.text

    def attribute(self, pattern):
        found = re.search(pattern, self.text)
        return found and found[1]

    def callee(self, role):
        return self.attribute(rf"\b{role}=%([\w.-]+)")


def _instruction(line):
    name, results, op, operands = _LINE.match(line).groups()
    tensors = [
        Tensor(dtype, tuple(int(n) for n in shape.split(",") if n), int(bits or 8))
        for dtype, bits, shape in _TENSOR.findall(results)
    ]
    if "__cublas" in line:
        tensors = tensors[:1]  # The second is a workspace.
    return Instruction(name, tuple(tensors), op, tuple(re.findall(r"%([\w.-]+)", operands)), line)


class Program:
    """Each computation is a dict of its instructions, and the last of them is its result.

    The text cannot tell the length of a traced loop, or which branch of a `cond` runs. `stated`
    does: it maps a regular expression for the instruction's line, which holds its named scopes, to
    that length or to the branch's index (0 for False).
    """

    def __init__(self, text, stated=None):
        self.computations, self.stated = {}, _USUAL_BRANCHES | (stated or {})
        for line in text.splitlines():
            if header := _HEADER.match(line):
                body = self.computations[header["name"]] = {}
                if header["entry"]:
                    self.entry = body
            elif _LINE.match(line):
                instruction = _instruction(line)
                body[instruction.name] = instruction

    def called(self, instruction, role):
        return self.computations[instruction.callee(role)]

    def _stated(self, step):
        return next((n for key, n in self.stated.items() if re.search(key, step.text)), None)

    def branch(self, conditional):
        if (index := self._stated(conditional)) is None:
            raise ValueError(f"State which branch of {conditional.name} runs.")
        if listed := conditional.attribute(r"branch_computations=\{(.*?)\}"):
            return self.computations[listed.split(", ")[index].removeprefix("%")]
        return self.called(conditional, ("false_computation", "true_computation")[index])

    def trips(self, loop):
        if known := loop.attribute(r'"known_trip_count":\{"n":"(\d+)"'):
            return int(known)
        if (stated := self._stated(loop)) is not None:
            return stated
        condition = self.called(loop, "condition").values()
        bounds = [
            bound for i in condition if (bound := i.attribute(r"s32\[\]\S* constant\((\d+)\)"))
        ]
        if len(bounds) != 1:
            raise ValueError(
                f"The loop {loop.name} does not count to a constant. State its length."
            )
        return int(bounds[0])

    def executed(self, into_fusions=False, body=None, times=1):
        """Triples of an instruction that does work, its computation, and how often it runs."""
        body = body or self.entry
        for step in body.values():
            if step.op == "while":
                yield from self.executed(
                    into_fusions, self.called(step, "body"), times * self.trips(step)
                )
            elif step.op == "call":
                yield from self.executed(into_fusions, self.called(step, "to_apply"), times)
            elif step.op == "conditional":
                yield from self.executed(into_fusions, self.branch(step), times)
            elif (
                step.op.endswith(("-done", "-update")) or step.op in _NO_WORK or step.only_allocates
            ):
                continue
            elif step.callee("calls") and (into_fusions or not step.is_fusion):
                yield from self.executed(into_fusions, self.called(step, "calls"), times)
            else:
                yield step, body, times

    def collective_bytes(self):
        """Per device, each collective counts the larger of what goes in and what comes out."""

        def moved(step, body):
            given = sum(body[name].bytes for name in step.operands)
            repeats_operands = step.op.endswith("-start") and step.op != "all-reduce-start"
            return max(given, step.bytes - given * repeats_operands)

        return sum(
            n * moved(step, body) for step, body, n in self.executed(True) if step.is_collective
        )

    def products(self, body=None):
        """Pairs of a matrix product and how often it runs."""
        found = ((product(step, its), n) for step, its, n in self.executed(True, body))
        return [(each, n) for each, n in found if each]

    def traffic(self, step, body):
        """The bytes that a kernel reads and writes."""
        if step.op in _SLICES:
            return 2 * step.bytes
        if step.op == "dynamic-update-slice":
            return 2 * _written(step, body)
        if not step.is_fusion:
            return step.bytes + sum(body[name].bytes for name in step.operands)
        inner = self.called(step, "calls")
        read = sum(v.bytes * _share_read(v, inner) for v in inner.values() if v.op == "parameter")
        return read + _written(list(inner.values())[-1], inner)


def product(step, body):
    if step.op not in ("dot", "convolution") and "__cublas" not in step.text:
        return None
    left, right = (body[name].results[0] for name in step.operands[:2])
    axes = step.attribute(r'lhs_contracting_dim\w*(?:":\[|=\{)([^\]}]*)')
    if axes is None:
        return Product((left.dtype, right.dtype), None)
    depth = math.prod(left.shape[int(axis)] for axis in re.findall(r"\d+", axes))
    return Product((left.dtype, right.dtype), 2 * depth * step.results[0].size)


def attention_flops(step, body):
    """The arithmetic of one of cuDNN's attention kernels, or 0 for any other instruction."""
    if "__cudnn$fmha" not in step.text:
        return 0
    scores = step.attribute(r'intermediate_tensor_shape.*?"dimensions": ?\[(.*?)\]')
    width = body[step.operands[0]].results[0].shape[-1]
    flops = 4 * width * math.prod(map(int, re.findall(r"\d+", scores)))
    is_causal = "CAUSAL" in step.attribute(r'"mask_type": ?"(\w+)"')
    is_backward = "Backward" in step.attribute(r'custom_call_target="(.*?)"')
    return flops * (0.5 if is_causal else 1) * (2.5 if is_backward else 1)


def _share_read(value, body):
    """A slice or a gather reads only its part, even behind a conversion or a bias."""

    def by(user):
        size, is_first = value.results[0].size, user.operands[0] == value.name
        if is_first and user.op in ("dynamic-update-slice", "scatter"):
            return 0  # It is updated in place.
        if is_first and user.op in _SLICES:
            return _share_read(user, body) * user.results[0].size / max(size, 1)
        return _share_read(user, body) if user.op in ("bitcast", "convert", "add") else 1

    users = [user for user in body.values() if value.name in user.operands]
    return min(sum(map(by, users)), 1) if users else 1


def _written(value, body):
    if value.op in ("tuple", "bitcast"):
        return sum(_written(body[name], body) for name in value.operands)
    update = {"dynamic-update-slice": 1, "scatter": -1}.get(value.op)
    return value.bytes if update is None else body[value.operands[update]].bytes
