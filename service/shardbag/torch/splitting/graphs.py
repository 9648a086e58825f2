"""Traces a `FlatModel` once, and cuts the graph into the parts that give some of its outputs."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import Dim
from torch.export.graph_signature import InputKind, OutputKind

from shardbag.torch.splitting.flat_model import ExampleRun, FlatModel
from shardbag.torch.splitting.size_branches import SizeUses
from shardbag.torch.splitting.sizes import expression_of

aten = torch.ops.aten

_ASSERTIONS = (aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)


class Subgraph(NamedTuple):
    """The nodes that some outputs need. `inputs` are places in `ExampleRun.flat_inputs`."""

    nodes: list[fx.Node]
    inputs: list[int]
    size_sources: dict[Any, tuple[fx.Node, int]]
    """For each size that it takes from an input, which input and axis has it."""


class TracedModel:
    """The whole model as one graph, with no change in place, and sizes as free as it allows."""

    def __init__(self, flat: FlatModel, run: ExampleRun) -> None:
        example = run.flat_inputs()
        free = [dict.fromkeys(range(each.dim()), Dim.AUTO) for each in example]
        for axes, (_, part, rows) in zip(free[len(run.arguments) :], run.results, strict=True):
            if part.kind in ("pooled", "sequence_values"):
                del axes[rows.dim() - 1]
        self.size_uses = SizeUses()
        with self.size_uses.watching():
            traced = torch.export.export(flat, example, dynamic_shapes=(tuple(free),), strict=False)
        program = traced.run_decompositions({})
        self._module, signature = program.graph_module, program.graph_signature

        placeholders = self._module.graph.find_nodes(op="placeholder")
        state = {**traced.constants, **program.constants, **program.state_dict}
        self.inputs: list[fx.Node] = []
        self.state: dict[fx.Node, tuple[str, Any]] = {}
        """The name in the model, and the value, of each parameter, buffer and constant."""
        for node, spec in zip(placeholders, signature.input_specs, strict=True):
            if spec.kind == InputKind.USER_INPUT:
                self.inputs.append(node)
            elif spec.target is not None:
                self.state[node] = spec.target.removeprefix("model."), state[spec.target]

        self._sizes: dict[Any, list[tuple[fx.Node, int]]] = defaultdict(list)
        """Each free size of an input, and all the inputs and axes that have it."""
        for node in self.inputs:
            for axis, size in enumerate(node.meta["val"].shape):
                if not isinstance(size := expression_of(size), int):
                    self._sizes[size].append((node, axis))

        given = zip(self._module.graph.output_node().args[0], signature.output_specs, strict=True)
        results = [node for node, spec in given if spec.kind == OutputKind.USER_OUTPUT]
        count = len(results) - sum(p is not None for each in run.call_inputs for p in each.places)
        self.outputs, self.ids = results[:count], results[count:]
        self._assertions = [n for n in self._module.graph.nodes if n.target in _ASSERTIONS]
        self.changed_state = {
            spec.target.removeprefix("model.")
            for spec in signature.output_specs
            if spec.kind != OutputKind.USER_OUTPUT and spec.target
        }

    def subgraph(self, outputs: Iterable[Any]) -> Subgraph:
        needed = set[fx.Node]()

        def add(roots: Iterable[Any]) -> None:
            stack = [each for each in roots if isinstance(each, fx.Node)]
            while stack:
                if (node := stack.pop()) not in needed:
                    needed.add(node)
                    stack += [] if self._input_size(node) is not None else node.all_input_nodes

        add(outputs)
        add([node for node in self._assertions if _asserts_on(node, needed)])
        sizes = {self._input_size(node) for node in needed} - {None}
        # An input must not be needed for its size alone, if one that is needed has that size too.
        sources = {}
        for size, places in self._sizes.items():
            if size in sizes:
                sources[size] = min(places, key=lambda place: place[0] not in needed)
                needed.add(sources[size][0])
        inputs = [place for place, node in enumerate(self.inputs) if node in needed]
        return Subgraph([n for n in self._module.graph.nodes if n in needed], inputs, sources)

    def _input_size(self, node: fx.Node) -> Any:
        """The size that this node gives, if an input has that size."""
        size = expression_of(node.meta["val"]) if node.target is aten.sym_size.int else None
        return size if size in self._sizes else None

    def as_module(
        self,
        part: Subgraph,
        names: Sequence[str],
        output: Callable[[Callable[[Any], Any]], Any],
        factors: Mapping[int, Sequence[Any]] = {},
    ) -> fx.GraphModule:
        """It shares the model's tensors. `output` gets a function from nodes to their copies.

        An input with `factors` is taken with its first axis divided into those.
        """
        graph, attributes = fx.Graph(), {}
        copies = {
            self.inputs[place]: graph.placeholder(name)
            for place, name in zip(part.inputs, names, strict=True)
        }
        divided = {place: copies[self.inputs[place]] for place in factors}
        for place, node in divided.items():
            last = len(factors[place]) - 1
            copies[self.inputs[place]] = graph.call_function(
                aten.flatten.using_ints, (node, 0, last)
            )
        sizes = {
            size: graph.call_function(aten.sym_size.int, (copies[source], axis))
            for size, (source, axis) in part.size_sources.items()
        }
        for place, node in divided.items():
            for axis, size in enumerate(factors[place]):
                own = graph.call_function(aten.sym_size.int, (node, axis))
                is_equal = graph.call_function(operator.eq, (own, sizes.setdefault(size, own)))
                graph.call_function(aten._assert_scalar.default, (is_equal, "sizes disagree"))
        for node in part.nodes:
            if node in self.state:
                name, attributes[name] = self.state[node]
                copies[node] = graph.get_attr(name)
            elif (size := self._input_size(node)) is not None:
                copies[node] = sizes[size]
            elif node.target is aten.clone.default and node.args[0] in self.inputs:
                copies[node] = copies[node.all_input_nodes[0]]
            elif node.op != "placeholder":
                if node.op == "get_attr":  # A branch of torch.cond.
                    attributes[str(node.target)] = getattr(self._module, str(node.target))
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta = {}
        graph.output(output(lambda node: copies[node] if isinstance(node, fx.Node) else node))
        return fx.GraphModule(attributes, graph, "DenseHalf")

    def argument_behind(self, node: fx.Node) -> int | None:
        """The place of the input that this node is, apart from copies and casts of integers."""
        while node not in self.inputs:
            is_copy = node.target in (aten.clone.default, aten.alias.default, aten._to_copy.default)
            if not is_copy:
                return None
            node, before = node.all_input_nodes[0], node.meta["val"].dtype
            if node.meta["val"].dtype not in (before, torch.int32, torch.int16, torch.uint8):
                return None
        return self.inputs.index(node)


def _asserts_on(node: fx.Node, needed: set[fx.Node]) -> bool:
    """Whether it asserts something of numbers that needed nodes take from tensors' values.

    A later export needs these assertions to reason about those numbers.
    """

    def numbers(node: fx.Node) -> list[fx.Node]:
        given = node.all_input_nodes
        if not any(isinstance(each.meta.get("val"), torch.Tensor) for each in given):
            return [found for each in given for found in numbers(each)]
        is_input_size = node.target is aten.sym_size.int and given[0].op == "placeholder"
        return [] if is_input_size else [node]

    found = numbers(node)
    return bool(found) and needed.issuperset(found)
