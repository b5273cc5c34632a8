"""What else a user could run a `torch.nn.GRU`, `LSTM` or `RNN` on, on a CPU. Each gets its inputs time first."""

import copy
import io
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import torch
from harness import Call, Peer, unchecked
from interfaces import Jax
from problems import GATES, TimeFirst, lax_scans, swapped, time_first_call

import pararnn_xp as px

sys.modules["openvino_telemetry"] = None  # OpenVINO then takes a stub in its place.
THREADS = sorted({1, os.cpu_count() or 1})  # On one long sequence, a second thread often slows them down.


@contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(before)


def _in_torch(module: torch.nn.RNNBase, x: torch.Tensor, backward: bool) -> dict[str, Call]:
    def call() -> Any:
        with torch.set_grad_enabled(backward):
            output = module(x)[0]
            return torch.autograd.grad(output.sum(), list(module.parameters())) if backward else output

    comparable = (lambda gradients: gradients) if backward else swapped
    name = f"`nn.{type(module).__name__}`"
    return {f"{name}, {count}": Peer(call, comparable, partial(_torch_threads, count)) for count in THREADS}


def _in_runtimes(module: torch.nn.RNNBase, x: torch.Tensor) -> dict[str, Call]:
    import onnxruntime  # Only here, so that the benchmarks on a GPU do without it.

    onnxruntime.disable_telemetry_events()
    file, peers, feed = io.BytesIO(), {}, {"x": x.numpy()}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x,), file, input_names=["x"], dynamo=False)
    for count in THREADS:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = count
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Or it would slow the next one down.
        session = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
        peers[f"ONNX Runtime, {count}"] = partial(session.run, [session.get_outputs()[0].name], feed)
        if find_spec("openvino"):
            import openvino

            core = openvino.Core()
            settings = {"INFERENCE_NUM_THREADS": count, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
            request = core.compile_model(core.read_model(file.getvalue()), "CPU", settings).create_infer_request()
            peers[f"OpenVINO, {count}"] = partial(request.infer, feed, share_inputs=True, share_outputs=True)
    return {name: Peer(call, lambda results: swapped(results[0])) for name, call in peers.items()}


def _in_jax(module: torch.nn.RNNBase, x: torch.Tensor, backward: bool) -> dict[str, Call]:
    """The inputs are projected before the loop, in one product for each of its inputs."""
    step = getattr(px.cells, {"GRU": "gru", "LSTM": "lstm"}.get(module.mode, "elman"))
    w, u, b, c = (each.detach().numpy().T.copy() for each in module.parameters())
    h0 = jnp.zeros((x.shape[1], module.hidden_size), w.dtype)
    weights = {"w": w, "u": u, "b": b, "c": c} if module.mode == "GRU" else {"w": w, "u": u, "b": b + c}
    inputs, peers = jnp.asarray(x.numpy()), {}

    def projecting(scan: Any, pieces: int, p: Any, x: Any) -> Any:
        x = jax.lax.stop_gradient(x)
        gates = [x @ w + b for w, b in zip(jnp.split(p["w"], pieces, -1), jnp.split(p["b"], pieces), strict=True)]
        recurrent = {name: p[name] for name in p if name in "uc"}
        return scan((h0, h0) if module.mode == "LSTM" else h0, (gates, None, None), recurrent)

    for name, scan in lax_scans(step).items():
        if backward or not scan.for_gradients:
            peer = TimeFirst(partial(projecting, scan.function, GATES[step] if "gates" in name else 1), lambda *a: a)
            ones = backward and jnp.ones((x.shape[1], len(x), module.hidden_size), w.dtype)
            peers[name] = time_first_call(Jax("cpu"), peer, (weights, inputs), ones)
    return peers


def on_a_cpu(module: torch.nn.RNNBase, x: torch.Tensor, backward: bool) -> dict[str, Call]:
    """For a module of one layer, which like `x` is batch first."""
    module, x = copy.deepcopy(module), swapped(x).contiguous()
    module.batch_first = False
    peers = _in_torch(module, x, backward)
    if x.itemsize == 2:  # torch sums in half precision, and can be far off. The others are faster in float32.
        peers = {name: unchecked(call) for name, call in peers.items()}
        module, x = copy.deepcopy(module).float(), x.float()
    peers |= _in_jax(module, x, backward)
    return peers if backward or x.dtype != torch.float32 else peers | _in_runtimes(module, x)
