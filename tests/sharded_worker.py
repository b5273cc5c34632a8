"""The checks of `test_sharded.py`. They need four devices, which JAX must be told of before it starts."""

import re
import sys
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from distributed_cases import (
    MANUAL,
    SUMMED,
    Case,
    T,
    assert_close,
    assert_contract,
    cases,
    loop_step,
    loss,
    nested,
    run_checks,
)
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from pararnn_xp_jax import sharded

import pararnn_xp as px

CASES = cases()
GRU = CASES["gru"]
WIDE = GRU._replace(xs=np.concatenate([GRU.xs, -GRU.xs, GRU.xs[:2, ::-1]]))
DENSE = CASES["dense"]._replace(xs=np.tile(WIDE.xs, 2))
KNOWN = {}  # The oracle's answers, which do not depend on the method.


def mesh_of(kind=AxisType.Auto, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes))


def scanned(case, h0, xs, params):
    """The oracle: `lax.scan`."""
    body, steps = loop_step(case, jnp), xs.shape[-2]
    first = nested(lambda part: jnp.broadcast_to(part, (*xs.shape[:-2], part.shape[-1])), h0)
    now = jnp.moveaxis(xs, -2, 0), jnp.arange(steps), case.options.get("resets", np.zeros(steps)).T
    reverse = case.options.get("reverse", False)
    final, states = jax.lax.scan(lambda h, now: body(h, now, h0, params), first, now, reverse=reverse)
    return nested(lambda part: jnp.moveaxis(part, 0, -2), states), final


def shared_out(case, h0, xs, params, check_vma=True, guess=None):
    options = dict(case.options)
    resets, time = options.pop("resets", None), P(*[None] * (xs.ndim - 2), "time")

    def stretch(h0, xs, params, resets, guess):
        arrays = nested(jnp.asarray, options)
        return tuple(sharded.solve(case.step, h0, xs, params, axis_name="time", resets=resets, guess=guess, **arrays))

    specs = {"in_specs": (P(), time, P(), time, time), "out_specs": (time, P(), P())}
    return px.Solution(
        *jax.shard_map(stretch, mesh=mesh_of(time=4), check_vma=check_vma, **specs)(h0, xs, params, resets, guess)
    )


def with_gradients(solver, case):
    def objective(*arguments):
        solution = solver(case, *arguments)
        return loss(*solution[:2], 1), solution

    arguments = nested(jnp.asarray, case[1:4])
    if not case.gradients:
        return (), jax.jit(partial(solver, case))(*arguments)
    return jax.jit(jax.grad(objective, (0, 1, 2), has_aux=True))(*arguments)


def matches_the_loop(case, solver=shared_out):
    gradients, solution = with_gradients(solver, case)
    assert solution.converged and case.fell_back in (None, bool(solution.fell_back))
    if case.rounded:
        return assert_contract(case, solution.states)
    key = (case.step, id(case.xs), case.gradients, "reverse" in case.options)
    wanted_gradients, wanted = KNOWN[key] = KNOWN.get(key) or with_gradients(scanned, case)
    if case is CASES["chaos"]:
        wanted = px.solve(case.step, *nested(jnp.asarray, case[1:4]), method="sequential")[:2]
    assert_close(solution[:2], wanted)
    assert_close(gradients, wanted_gradients, SUMMED)


def without_checked_types():
    matches_the_loop(GRU, partial(shared_out, check_vma=False))


def forward_over_reverse():
    case = CASES["gru_in_turn"]

    def curvature(solver):
        gradient = jax.grad(
            lambda params: loss(*solver(case, jnp.asarray(case.h0), jnp.asarray(case.xs), params)[:2], 1)
        )
        return jax.jit(lambda params: jax.jvp(gradient, (params,), (params,))[1])(case.params)

    assert_close(curvature(shared_out), curvature(scanned))


def mapped_over_parameters():
    many = nested(lambda value: jnp.stack([value, -value]), GRU.params)
    found, wanted = (
        jax.jit(jax.vmap(partial(solver, GRU, *nested(jnp.asarray, GRU[1:3]))))(many)[:2]
        for solver in (shared_out, scanned)
    )
    assert_close(found, wanted)


def a_good_guess_saves_iterations():
    case = CASES["gru_by_newton"]
    arguments = nested(jnp.asarray, case[1:4])
    states = px.solve(case.step, *arguments).states
    solution = jax.jit(partial(shared_out, case))(*arguments, guess=states)
    assert_close(solution.states, states)
    assert solution.iterations == 1


def no_steps():
    solution = shared_out(GRU, jnp.asarray(GRU.h0), jnp.zeros((3, 0, 3)), nested(jnp.asarray, GRU.params))
    assert solution.states.shape == (3, 0, 2) and solution.converged
    assert_close(solution.final, np.broadcast_to(GRU.h0, (3, 2)))


def collectives(compiled):
    """The kind and the result's type of each."""
    return sorted(
        re.findall(r"= (\S.*?) (all-gather|all-reduce|all-to-all|collective-permute)\S*\(", compiled.as_text())
    )


def traffic_and_memory_follow_the_stretch():
    def compiled(steps):
        gradient = jax.grad(lambda params, xs: jnp.sum(shared_out(GRU, jnp.asarray(GRU.h0), xs, params).states ** 2))
        xs = jax.ShapeDtypeStruct((3, steps, 3), float, sharding=NamedSharding(mesh_of(time=4), P(None, "time")))
        return jax.jit(gradient).lower(GRU.params, xs).compile()

    short, long = compiled(2**12), compiled(2**16)
    assert set(collectives(short)) == set(collectives(long)) != set()
    assert not re.search(rf"\b({2**16}|{3 * 2**16})\b[\],]", long.as_text()), "A device holds all of time."


def batch_and_time_on_one_mesh():
    def solver(case, *arguments):
        def stretch(*arguments):
            solution = sharded.solve(case.step, *arguments, axis_name="time")
            return *solution[:2], jax.lax.pmax(jax.lax.stop_gradient(solution.status), "batch")

        specs = {"in_specs": (P(), P("batch", "time"), P()), "out_specs": (P("batch", "time"), P("batch"), P())}
        return px.Solution(*jax.shard_map(stretch, mesh=mesh_of(batch=2, time=2), **specs)(*arguments))

    matches_the_loop(WIDE, solver)


def untraceable(h, x, p):
    return jax.nn.tanh(p["a_z"] * h + x @ p["w"][:, :2])


def batch_in_shard_map(case):
    def solver(case, *arguments):
        def part(*arguments):
            solution = px.solve(case.step, *arguments, **case.options)
            return *solution[:2], jax.lax.pmax(jax.lax.stop_gradient(solution.status), "batch")

        specs = {"in_specs": (P(), P("batch"), P()), "out_specs": (P("batch"), P("batch"), P())}
        return px.Solution(*jax.shard_map(part, mesh=mesh_of(batch=4), **specs)(*arguments))

    matches_the_loop(case, solver)


def batch_under_jit(kind, case, method="auto"):
    def objective(solver, h0, xs, params):
        solution = solver(h0, xs, params)
        return jnp.sum(solution[0] ** 2) + jnp.sum(solution[1]), solution

    def gradient(solver):
        return jax.jit(jax.grad(partial(objective, solver), (0, 1, 2), has_aux=True))

    wanted_gradients, wanted = gradient(partial(scanned, case))(*case[1:4])
    with jax.set_mesh(mesh := mesh_of(kind, batch=4)):
        arguments = case.h0, jax.device_put(case.xs, NamedSharding(mesh, P("batch"))), case.params
        if jax.__version__ == "0.10.0":  # It cannot differentiate any product in weights that are not on the mesh.
            arguments = *arguments[:2], jax.device_put(case.params, P())
        compiled = gradient(partial(px.solve, case.step, method=method)).lower(*arguments).compile()
        gradients, solution = compiled(*arguments)
    assert_close((gradients, solution[:2]), (wanted_gradients, wanted))
    assert solution.states.sharding.shard_shape(solution.states.shape) == (2, T, case.h0.size) and solution.converged
    assert (solution.iterations > 0) == (method != "auto")
    assert {kind for _, kind in collectives(compiled)} == {"all-reduce"}
    assert not any(re.search(rf"\b({T}|{8 * T})\b", shapes) for shapes, _ in collectives(compiled))
    assert "xla_buffer_python_cpu_callback" in compiled.as_text(), "The kernels were not used."


def other_shardings():
    """With no `jit` and no set mesh. A sharded time is gathered, and a sharded batch is not."""
    wanted = scanned(WIDE, *nested(jnp.asarray, WIDE[1:4]))
    for kind, spec in product((AxisType.Auto, AxisType.Explicit), (P(None, "a"), P("a", "b"), P(("b", "a")))):
        xs = jax.device_put(WIDE.xs, NamedSharding(mesh_of(kind, a=2, b=2), spec))
        states, final, _ = px.solve(WIDE.step, jnp.asarray(WIDE.h0), xs, nested(jnp.asarray, WIDE.params))
        assert_close((states, final), wanted)
        assert final.sharding.shard_shape(final.shape) == ({None: 8, "a": 4}.get(spec[0], 2), 2)


def a_batch_that_does_not_divide():
    sharding, (h0, xs, params) = NamedSharding(mesh_of(batch=4), P("batch")), nested(jnp.asarray, WIDE[1:4])
    six = jax.jit(lambda xs: px.solve(WIDE.step, h0, jax.lax.with_sharding_constraint(xs[:6], sharding), params))
    assert_close(six(jax.device_put(xs, sharding))[:2], scanned(WIDE, h0, xs[:6], params))


def untraceable_on_explicit_axes():
    case = WIDE._replace(step=untraceable)
    h0, xs, params = nested(jnp.asarray, case[1:4])
    wanted = scanned(case, h0, xs, params)
    with jax.set_mesh(mesh_of(AxisType.Explicit, batch=4)):
        states, final, _ = jax.jit(partial(px.solve, case.step))(
            case.h0, jax.device_put(case.xs, P("batch")), case.params
        )
    assert_close((states, final), wanted)
    assert final.sharding.shard_shape(final.shape) == (2, 2)


def pooled(h, x):
    return x + px.namespace(h).sum(h, axis=-1, keepdims=True)


def bad_input():
    h0, xs, params = nested(jnp.asarray, GRU[1:4])
    with pytest.raises(px.InputError, match="outside one"):
        sharded.solve(GRU.step, h0, xs, params, axis_name="time")
    with pytest.raises(px.InputError, match=r"not 'tiem'.*'time'"):
        call = partial(sharded.solve, GRU.step, axis_name="tiem")
        jax.shard_map(call, mesh=mesh_of(time=4), in_specs=P(), out_specs=P())(h0, xs, params)
    with pytest.raises(px.TraceError, match="can be traced"):
        jax.jit(partial(shared_out, GRU._replace(step=untraceable)))(h0, xs, params)
    with pytest.raises(px.LimitError, match="Jacobians of 8192 × 8192"):
        huge = Case(
            lambda h, x: x + px.namespace(h).sum(h, axis=-1, keepdims=True), None, None, None, {"method": "shooting"}
        )
        jax.eval_shape(partial(shared_out, huge), jnp.zeros(8192), jnp.zeros((8, 8192)), None)
    case = CASES["integer_state"]._replace(options={"method": "shooting"})
    with pytest.raises(px.InputError, match="one real floating type"):
        jax.jit(partial(shared_out, case))(*case[1:4])


def the_manual():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL):
        exec(block, names)
    case = GRU._replace(step=names["step"])
    wanted = jax.grad(lambda params: scanned(case, jnp.zeros(4), names["inputs"], params)[0].sum())(names["params"])
    assert_close(names["gradient"], wanted, SUMMED)


# Compiling is slow, so these are left out: JAX has no merging, and `dense` and `chaos` take the other two's paths.
COVERED = ("gru_in_chunks_that_merge", "gru_in_turn", "gru_stalled")
CHECKS = {name: partial(matches_the_loop, case) for name, case in CASES.items() if name not in COVERED}
CHECKS |= {
    check.__name__: check
    for check in (
        without_checked_types,
        forward_over_reverse,
        mapped_over_parameters,
        a_good_guess_saves_iterations,
        no_steps,
        traffic_and_memory_follow_the_stretch,
        batch_and_time_on_one_mesh,
        other_shardings,
        a_batch_that_does_not_divide,
        untraceable_on_explicit_axes,
        bad_input,
        the_manual,
    )
}
CHECKS |= {
    "batch_in_shard_map": partial(batch_in_shard_map, WIDE),
    "batch_in_shard_map_untraceable": partial(batch_in_shard_map, WIDE._replace(step=untraceable)),
    "batch_under_jit_automatic": partial(batch_under_jit, AxisType.Auto, WIDE),
    "batch_under_jit_automatic_shooting": partial(batch_under_jit, AxisType.Auto, WIDE, "shooting"),
    "batch_under_jit_dense": partial(batch_under_jit, AxisType.Auto, DENSE),
    "batch_under_jit_explicit": partial(batch_under_jit, AxisType.Explicit, WIDE),
}

if __name__ == "__main__":
    sys.exit(run_checks(CHECKS, sys.argv[1:]))
