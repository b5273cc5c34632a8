"""Steps that change things, draw, or ask what they were given. The conformance suite's `meaning` has the basics."""

import functools
import itertools
import logging
import random
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats
import torch
from pararnn_xp_conformance.checks.meaning import own_loop

import pararnn_xp as px

H0, XS = np.zeros(2), np.linspace(-1, 1, 24).reshape(12, 2)
calls = 0
config = types.ModuleType("config")


def _global():
    globals()["calls"] = 0

    def step(h, x):
        global calls
        calls += 1
        return h + calls * x

    return step


def _module_attribute():
    config.count = 0

    def bump():
        config.count += 1
        return config.count

    return lambda h, x: h + bump() * x


def _attribute():
    class Filter:
        def __call__(self, h, x):
            previous, self.last = getattr(self, "last", 0), x
            return h + x - 0.5 * previous

    return Filter()


def _slots():
    class Clock:
        __slots__ = ("now",)

        def step(self, h, x):
            self.now += 1
            return h + self.now * x

    clock = Clock()
    clock.now = 0
    return clock.step


def _class_attribute():
    class Counter:
        total = 0

        @property
        def next(self):
            Counter.total += 1
            return Counter.total

    counter = Counter()
    return lambda h, x: h + counter.next * x


def _function_attribute():
    def step(h, x):
        step.count += 1
        return h + step.count * x

    step.count = 0
    return step


def _default_argument():
    def step(h, x, *, seen=[]):  # noqa: B006
        seen.append(1)
        return h + len(seen) * x

    return step


def _partial():
    def step(table, h, x):
        table[0] += 1
        return h + table * x

    return functools.partial(step, np.zeros(2))


def _nested_containers():
    state = {"layers": [types.SimpleNamespace(seen=set())]}
    return lambda h, x: (
        state["layers"][0].seen.add(len(state["layers"][0].seen)),
        h + len(state["layers"][0].seen) * x,
    )[1]


def _returned_buffer():
    buffer = np.zeros(2)

    def step(h, x):
        buffer[:] = x  # From the second step on, this is `h`.
        return np.add(buffer, h, out=buffer)

    return step


def _generator():
    schedule = (0.9**n for n in itertools.count())
    return lambda h, x: h + next(schedule) * x


def _only_the_first_call():
    fresh = [True]
    return lambda h, x: h + x * (5 if fresh and fresh.pop() else 1)


EFFECTS = [
    *(_global, _module_attribute, _attribute, _slots, _class_attribute, _function_attribute, _default_argument),
    *(_partial, _nested_containers, _returned_buffer, _generator, _only_the_first_call),
]


@pytest.mark.parametrize("wrap", [lambda step: step, px.Cell], ids=["function", "Cell"])
@pytest.mark.parametrize("make", EFFECTS)
def test_an_effect_happens_once_for_each_step(make, wrap):
    want = own_loop(make(), H0, XS)
    np.testing.assert_array_equal(px.solve(wrap(make()), H0, XS).states, want)
    solution = px.solve(wrap(make()), H0, XS[::-1], reverse=True, method="newton")
    np.testing.assert_array_equal(solution.states[::-1], want)
    assert solution.fell_back


def test_explain_names_the_variable_and_linearize_refuses():
    assert "`total`" in str(px.explain(_class_attribute(), H0, XS))
    with pytest.raises(px.InputError, match="`total`"):
        px.linearize(_class_attribute(), H0, XS, None, XS)


def test_an_array_in_params_is_changed_as_in_the_loop():
    def step(h, x, p):
        p["gain"] *= 0.5
        return h + p["gain"] * x

    for cell, closes_over in itertools.product((step, px.Cell(step)), (False, True)):
        ours, theirs = {"gain": np.ones(2)}, {"gain": np.ones(2)}
        cell = (lambda h, x, p, cell=cell: cell(h, x + H0, p)) if closes_over else cell
        np.testing.assert_array_equal(px.solve(cell, H0, XS, ours).states, own_loop(step, H0, XS, theirs))
        np.testing.assert_array_equal(ours["gain"], theirs["gain"])


def test_a_trace_that_stops_half_way_through_a_change_says_so():
    scratch = np.zeros(2)

    def step(h, x):
        scratch[0] = 1
        h = np.sort(h + scratch * x)
        scratch[0] = 0
        return h

    with pytest.raises(px.TraceError, match="`scratch`"):
        px.solve(step, H0, XS)


def test_padding_keeps_a_state_that_the_step_writes_to():
    def step(h, x):
        h[..., 0] += 1
        return h

    assert px.solve(step, H0, XS, lengths=np.array([3, 12])).final[:, 0].tolist() == [3, 12]


def test_parts_that_share_memory_are_written_together():
    def step(h, x):
        first, second = h
        first += x
        new = first + second
        return new, new

    h = (H0.copy(), H0.copy())
    for x in XS:
        h = step(h, x)
    np.testing.assert_array_equal(px.solve(step, (H0, H0.copy()), XS).final, h)


def test_numpys_scalars_are_not_written_to():
    def step(h, x):
        total = first = h[0]
        total += x[1]
        return np.stack([total, first])

    assert px.explain(step, H0, XS).kernel
    np.testing.assert_array_equal(px.solve(step, H0, XS).states, own_loop(step, H0, XS))


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_another_backend_keeps_the_callers_meaning(backend):
    def step(h, x):
        view = h[..., :1]
        view += x[..., 1:]
        return h

    h0, xs = H0.astype("float32"), XS.astype("float32")
    np.testing.assert_array_equal(px.solve(step, h0, xs, backend=backend).states, own_loop(step, h0, xs))


LOG = logging.getLogger("steps")


class Model:
    """What the step does not name may be large, and may change."""

    def __init__(self):
        self.weights, self.rate, self.batches, self.epoch = np.ones(2), 0.5, iter([]), 0

    @functools.lru_cache  # noqa: B019
    def scale(self):
        return 2.0

    def step(self, h, x):
        assert not isinstance(self.rate, np.ndarray) and not isinstance(h, tuple)
        LOG.debug("a step")
        noise = np.random.default_rng(0).normal(size=2)
        return self.rate * h + self.scale() * self.weights * x + noise


def test_a_pure_step_keeps_its_kernel_whatever_is_around_it():
    step = Model().step
    assert px.explain(step, H0, XS).kernel
    np.testing.assert_allclose(px.solve(step, H0, XS).states, own_loop(step, H0, XS))


def test_a_cell_sees_a_write_to_what_it_closes_over():
    model = Model()
    cell = px.Cell(model.step)
    for _ in range(2):
        np.testing.assert_allclose(px.solve(cell, H0, XS).states, own_loop(model.step, H0, XS))
        model.weights[0] += 1


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.random(),
        lambda: np.random.rand(),
        lambda: scipy.stats.uniform.rvs(),
        lambda: torch.rand(1).item(),
        lambda: getattr(np.random, "random")(),  # noqa: B009
    ],
)
def test_a_rare_draw_is_found_in_any_generator(draw):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    with pytest.raises(px.TraceError, match="draws random numbers"):
        px.solve(lambda h, x: h + (x if draw() < 0.99 else 2 * x), H0, np.ones((2000, 2)))


@pytest.mark.parametrize("draw", [lambda: np.random.default_rng().random(), lambda: time.perf_counter_ns() % 7919])
def test_a_source_with_no_state_gives_a_value_for_each_step(draw):
    assert len(np.unique(px.solve(lambda h, x: 0 * h + draw(), H0, XS).states)) > 6


def test_a_generator_out_of_sight_is_found_by_a_second_trace():
    seed = None
    with pytest.raises(px.TraceError, match="two runs"):
        px.solve(lambda h, x: h + np.random.default_rng(seed).normal(size=2), H0, XS)


def test_draws_in_another_thread_refuse_nothing():
    done = False

    def draw():
        while not done:
            random.random(), time.sleep(1e-3)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(draw)
        try:
            finals = [px.solve(lambda h, x: h + (x if H0.size else random.random()), H0, XS).final for _ in range(50)]
        finally:
            done = True
    np.testing.assert_allclose(finals, [XS.sum(0)] * 50)


ARRAYS = (np.ndarray, np.generic)


def _catches(h, x):
    try:
        return h + np.sort(x)[::-1]
    except TypeError:
        return h


def _matches(h, x):
    match x:
        case np.ndarray():
            return h + x
    return h


@pytest.mark.parametrize(
    "step",
    [
        lambda h, x: h + (x if isinstance(x, np.ndarray) else 0),
        lambda h, x: h + (x if isinstance(x, ARRAYS) else 0),
        lambda h, x: h + (x if type(x) is np.ndarray else 0),
        lambda h, x: h + (x if hasattr(x, "flags") else 0),
        lambda h, x: h + (0 if hasattr(x, "clamp") else x),
        lambda h, x: h + x.sum(-1, np.int64),
        _catches,
        _matches,
    ],
)
def test_a_step_that_asks_what_it_was_given_gets_the_real_answer(step):
    np.testing.assert_array_equal(px.solve(step, H0, 3 * XS).states, own_loop(step, H0, 3 * XS))


def test_a_cells_numbers_are_numbers_to_a_type_test_and_must_fit():
    cell = px.Cell(lambda h, x, p: h + (p if isinstance(p, float) else 0))
    assert [px.solve(cell, H0, XS, rate).final[0] for rate in (0.5, 0.25)] == [6, 3]
    cell, small = px.Cell(lambda h, x, p: h + p), np.zeros(1, "int8")
    assert px.solve(cell, small, XS, 2).final[0] == 24
    with pytest.raises(px.InputError, match="300"):
        px.solve(cell, small, XS, 300)


def _decorated(function):
    return functools.wraps(function)(lambda *args, **options: function(*args, **options))


@pytest.mark.parametrize(
    "step", [_decorated(lambda h, x: h + x), _decorated(lambda h, x, p: h + x), np.add, functools.partial(np.add)]
)
def test_any_callable_may_leave_out_params(step):
    np.testing.assert_allclose(px.solve(step, H0, XS).final, XS.sum(0), atol=1e-15)
