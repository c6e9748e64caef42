"""Runs a function on fake tensors, and then its backward pass, and gives the graph of both."""

import bisect
import builtins
import contextlib
import contextvars
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from opengemm.expr.graph import Graph, Node, in_order
from opengemm.expr.symbols import with_symbols
from opengemm.expr.text import TYPE_NAMES
from opengemm.fusion.arguments import Spec, flattened, leaf_names, rebuild
from opengemm.fusion.reachable import Reachable
from opengemm.fusion.recorder import Recorder
from opengemm.fusion.refusals import FuseError, is_library_file, place_of, refusal, users_frame
from opengemm.runtime.torch_cuda import f32_format

_LEAVE_TORCH = ("tolist", "numpy", "array", "dlpack", "data_ptr", "untyped_storage", "storage", "repr", "format")
_OPERATORS = {"rmul": "mul", "radd": "add", "truediv": "div", "rtruediv": "div", "rdiv": "div", "rsub": "sub"}
_OPERATORS |= {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "div", "rpow": "pow", "getitem": "indexing"}
_SIDE_EFFECTS = (builtins.print, builtins.open, builtins.input)


is_being_traced = (_in_trace := contextvars.ContextVar("in_trace", default=False)).get


class Number(NamedTuple):
    """An argument that kernels take at run time."""

    value: float


class Trace(NamedTuple):
    graph: Graph  # its inputs end with the results' gradients, and its outputs with the inputs'
    symbols: dict[str, int]
    results: Any  # the structure of what the function returned
    others: list[Any]  # its leaves, with an ellipsis for each tensor
    captured: list[Tensor]  # those that it found by itself
    places: list[int]  # of each input, among the given and the captured tensors
    differentiable: list[int]  # the results that have a gradient
    differentiated: list[int]  # the inputs that get one
    scalars: list[int]  # the places of the host's tensors that are passed as numbers
    no_gradient: FuseError | None


class Request(NamedTuple):
    function: Callable[..., Any]
    structure: Any  # of (args, kwargs)
    leaves: Sequence[Any]  # with a Spec for each tensor
    names: Sequence[str]
    device: torch.device
    fixed: Callable[[Sequence[Node]], list[tuple[Node, int]]]  # from the given inputs, axes that are not run-time
    twins: Mapping[int, int]  # for a tensor that is given twice, its first place
    moves_captured: bool = False  # to `device`, for emitting
    wants_gradients: bool = False  # also of the arguments that do not ask for one


def trace(request: Request, reachable: Reachable) -> Trace:
    """In a thread of its own, which none of the caller's modes, hooks and compilers reach. Settings are handed on."""
    kind, caller = request.device.type, place_of(users_frame())
    autocast = torch.autocast(
        kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False
    )
    grad_mode, default = request.wants_gradients or torch.is_grad_enabled(), torch.get_default_device()

    thread_locals = [(each, vars(each)) for each in reachable.thread_locals]

    def run() -> Trace:
        for each, values in thread_locals:
            vars(each).update(values)
        _in_trace.set(True)
        torch.set_grad_enabled(grad_mode)
        torch.autograd.set_multithreading_enabled(False)
        torch._C._set_view_replay_enabled(True)  # so that a write through a view has a gradient made of views
        on_device = torch.cuda.device(request.device) if kind == "cuda" else contextlib.nullcontext()
        with on_device, default if default.type != "cpu" else contextlib.nullcontext():
            return _Tracer(request, caller, reachable.tensor_names).run(autocast)

    # With no GPU, torch 2.11 keeps its stand-in for CUDA in the first thread that asks, and crashes once that ends.
    if not torch.cuda.is_available() and hasattr(torch._C, "_ensureCUDADeviceGuardSet"):
        torch._C._ensureCUDADeviceGuardSet()
    fakes_log = logging.getLogger("torch._subclasses.fake_tensor")  # which would repeat each error, at length
    was_disabled, fakes_log.disabled = fakes_log.disabled, True
    try:
        with ThreadPoolExecutor(1, "opengemm-trace") as thread:
            return thread.submit(contextvars.copy_context().run, run).result()
    finally:
        fakes_log.disabled = was_disabled


class _Tracer(TorchFunctionMode):
    """Sees each call that the user's code makes of torch, and so its name, its line and the variables around it."""

    def __init__(self, request: Request, caller: str, names: Mapping[int, str]) -> None:
        super().__init__()
        self._request, self._caller, self._names_by_id = request, caller, names
        self._recorder = Recorder(self._stand_in_for, self._label_backward_step)
        self._build = self._recorder.build
        self._build.f32_format = f32_format()
        self._inputs: list[tuple[Node, Tensor]] = []  # with their stand-ins; a scalar of the host's is a number
        self._numbers: list[Node] = []
        self._outputs = 0
        self._captured: dict[int, tuple[Tensor, Tensor]] = {}
        self._steps: list[tuple[int, str, str]] = []  # where each begins among autograd's nodes

    def run(self, autocast: Any) -> Trace:
        request, recorder = self._request, self._recorder
        leaves = [self._argument(leaf, name) for leaf, name in zip(request.leaves, request.names, strict=True)]
        given = len(self._inputs)
        args, kwargs = rebuild(
            request.structure, (leaves[request.twins.get(place, place)] for place in range(len(leaves)))
        )
        self._build.line = self._caller
        try:
            with autocast, recorder, self:
                sys.setprofile(self._watch)
                try:
                    returned = request.function(*args, **kwargs)
                finally:
                    sys.setprofile(None)
        finally:
            if recorder.refused:
                raise recorder.refused
        structure, others = flattened(returned)
        results = [self._stand_in_for(each) for each in others if isinstance(each, Tensor)]
        names = [
            name for name, each in zip(leaf_names(structure, "out"), others, strict=True) if isinstance(each, Tensor)
        ]
        self._build.step = "its result"
        if not results or any(not isinstance(x, Tensor | bool | int | float | str | None) for x in others):
            raise recorder.refuse(
                f"it must return tensors, alone or in tuples, lists or dicts; got {type(returned).__name__}"
            )
        if any(each.device != request.device and each.ndim for each in results):
            raise recorder.refuse(f"it does not lie on {request.device}")
        outputs = [self._output(tensor, name) for tensor, name in zip(results, names, strict=True)]

        known, no_gradient = list(self._inputs), None
        differentiable = [
            place for place, result in enumerate(results) if result.requires_grad and torch.is_grad_enabled()
        ]
        try:
            grads, gradients = self._backward([(results[place], outputs[place]) for place in differentiable])
        except FuseError as error:
            grads, gradients, no_gradient = [], {}, error
        used = set(in_order([*outputs, *gradients.values()]))
        if empty := next((node for node in used if node.numel == 0), None):
            raise refusal(empty.step or "its result", "it gives a tensor with no elements", empty.line)
        places = [
            place for place, (node, _) in enumerate(known) if node.op == "input" and (place < given or node in used)
        ]
        inputs = [known[place][0] for place in places]
        fixed = [(node, axis) for node in inputs[given:] for axis in range(len(node.shape))] + request.fixed(
            inputs[:given]
        )
        alike = [*zip(grads, (outputs[place] for place in differentiable), strict=False), *gradients.items()]
        graph = Graph((*inputs, *grads), tuple(self._numbers), (*outputs, *gradients.values()))
        return Trace(
            *with_symbols(graph, fixed, alike),
            results=structure,
            others=[... if isinstance(each, Tensor) else each for each in others],
            captured=[real for real, _ in self._captured.values()],
            places=places,
            differentiable=differentiable,
            differentiated=[inputs.index(node) for node in gradients if node in inputs],
            scalars=[place for place, (node, _) in enumerate(known) if node.op == "number"],
            no_gradient=no_gradient,
        )

    def _argument(self, leaf: Any, name: str) -> Any:
        if isinstance(leaf, Spec):
            wants = self._request.wants_gradients and leaf.dtype.is_floating_point and leaf.dtype.itemsize > 1
            return self._input(leaf._replace(requires_grad=leaf.requires_grad or wants), name)
        if isinstance(leaf, Number):
            return self._number(Spec((), (), torch.float32, self._request.device, 4, False), name)[1]
        return leaf

    def _fake(self, spec: Spec, node: Node, name: str, is_input: bool = True) -> Tensor:
        with (
            torch._C.DisableTorchFunction(),
            torch.utils._python_dispatch._disable_current_modes(),
            self._recorder.fakes,
        ):
            fake = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=spec.device)
            fake.requires_grad_(spec.requires_grad)
        node.name, node.step = name, ""
        self._recorder.bind(fake, node, is_input)
        return fake

    def _number(self, spec: Spec, name: str) -> tuple[Node, Tensor]:
        self._numbers.append(self._build.make("number", (), (len(self._numbers),), (), torch.float32))
        return self._numbers[-1], self._fake(spec, self._numbers[-1], name)

    def _input(self, spec: Spec, name: str, is_input: bool = True) -> Tensor:
        device = self._request.device
        if self._request.moves_captured:
            spec = spec._replace(device=device)
        if spec.device != device and spec.device.type == "cpu" and not spec.shape and not spec.requires_grad:
            self._inputs.append(self._number(spec, name))
            return self._inputs[-1][1]
        if spec.device != device:
            raise ValueError(f"{name} is on {spec.device}, and the function runs on {device}; move it there")
        if spec.dtype not in TYPE_NAMES:
            raise TypeError(f"{name} is {spec.dtype}; og.fuse takes floats of up to 32 bits, integers and bools")
        strides = [stride * (size > 1) for size, stride in zip(spec.shape, spec.strides, strict=True)]
        node = self._build.make("input", (), (len(self._inputs), spec.alignment, *strides), spec.shape, spec.dtype)
        self._inputs.append((node, self._fake(spec, node, name, is_input)))
        return self._inputs[-1][1]

    def _stand_in_for(self, tensor: Tensor) -> Tensor:
        if self._recorder.is_ours(tensor):
            return tensor
        if id(tensor) not in self._captured:
            name, real = self._names_by_id.get(id(tensor), "constant"), tensor
            with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
                require_plain(tensor, name, self._recorder.refuse)
                if any(tensor is each for each in self._recorder.literals):
                    real = tensor.to(self._request.device, torch.float32 if tensor.dtype == torch.float64 else None)
                spec = Spec.of(real)
            self._captured[id(tensor)] = real, self._input(spec, name)
        return self._captured[id(tensor)][1]

    def _output(self, tensor: Tensor, name: str) -> Node:
        node = self._recorder.node_of(tensor)
        if node.dtype != tensor.dtype:
            raise self._recorder.refuse(f"it is {tensor.dtype}, and kernels compute in float32")
        is_own = node.name and node.args and name.startswith("out") and node.name not in self._request.names
        self._outputs += 1
        return Node("copy", (node,), (self._outputs,), node.shape, node.dtype, node.name if is_own else name)

    def _backward(self, results: Sequence[tuple[Tensor, Node]]) -> tuple[list[Node], dict[Node, Node]]:
        """The inputs that hold the results' gradients, and the output for each input that gets a gradient."""
        wanted = [(node, fake) for node, fake in self._inputs if fake.requires_grad]
        if not results or not wanted:
            return [], {}
        first = len(self._inputs)
        specs = [
            Spec.of(result).resized(()).resized(result.shape)._replace(requires_grad=False) for result, _ in results
        ]
        grads = [
            self._input(x._replace(alignment=32), f"grad_{y.name}", False)
            for x, (_, y) in zip(specs, results, strict=True)
        ]
        # An autograd.Function is handed the real tensor, so a gradient may arrive at either.
        reals = {id(fake): real for real, fake in self._captured.values() if real.requires_grad}
        targets = [*wanted, *((node, reals[id(fake)]) for node, fake in wanted if id(fake) in reals)]
        self._build.is_backward = True
        with self._recorder:
            found = torch.autograd.grad([x for x, _ in results], [x for _, x in targets], grads, allow_unused=True)
            totals: dict[Node, Tensor] = {}
            for (node, _), grad in zip(targets, found, strict=True):
                if grad is not None:
                    totals[node] = totals[node] + grad if node in totals else grad
        outputs = {node: self._output(totals[node], f"grad_{node.name}") for node, _ in wanted if node in totals}
        return [node for node, _ in self._inputs[first : first + len(grads)]], outputs

    def _label_backward_step(self) -> None:
        if self._build.is_backward and (node := torch._C._current_autograd_node()) and self._steps:
            _, step, line = self._steps[bisect.bisect(self._steps, node._sequence_nr(), key=lambda each: each[0]) - 1]
            self._build.step, self._build.line = f"{step} gradient", line

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watcher = sys.getprofile()
        sys.setprofile(None)  # torch's own calls are many, and of no interest
        try:
            args, kwargs = tree_map_only(Tensor, self._stand_in_for, (args, kwargs or {}))
            name = getattr(function, "__name__", "").partition(".")[0].strip("_")
            if name != "get":
                self._begin_step(_OPERATORS.get(name, name), args)
            return function(*args, **kwargs)
        finally:
            sys.setprofile(watcher)

    def _begin_step(self, name: str, args: Sequence[Any]) -> None:
        build, frame = self._build, users_frame()
        self._name_variables(frame)
        build.step, build.line = name, place_of(frame) or self._caller
        self._steps.append((torch.autograd._get_sequence_nr(), build.step, build.line))
        if name in _LEAVE_TORCH:
            raise self._recorder.refuse("it takes a tensor's values out of torch")
        if name in ("backward", "retain_grad") or (name == "set" and self._recorder.is_input(args[0])):
            raise self._recorder.refuse("it is a side effect")

    def _watch(self, frame: FrameType, event: str, argument: Any) -> None:
        if is_library_file(frame.f_code.co_filename):
            return
        if event == "return":
            self._name_variables(frame)
        elif event == "c_call" and any(argument is each for each in _SIDE_EFFECTS):
            self._build.step, self._build.line = argument.__name__, place_of(frame)
            raise self._recorder.refuse("it is a side effect, which kernels would not repeat")

    def _name_variables(self, frame: FrameType | None) -> None:
        with torch._C.DisableTorchFunction():
            for name, value in frame.f_locals.items() if frame else ():
                if isinstance(value, Tensor) and self._recorder.is_ours(value):
                    node = self._recorder.node_of(value)
                    node.name = node.name or name


def require_plain(tensor: Tensor, name: str, refuse: Callable[[str], Exception] = TypeError) -> None:
    """The fake tensors of torch.compile and torch.export count as plain."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) or type(tensor).__module__.startswith("torch._subclasses")
    if not is_plain or tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor():
        raise refuse(f"{name} is a {type(tensor).__name__} of a special kind, and og.fuse takes plain dense tensors")
