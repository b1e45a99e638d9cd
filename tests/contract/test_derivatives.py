import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from catalog.operators import OPERATORS
from catalog.probe import ORIGIN, Probe, S, T, differentiate
from jaxops._testing.compiling import quick_jit
from jaxops.testing import check_operator
from tests.contract.rows import NOT_OPERATORS, assert_close, each, every_operator_on_request


def probe_of(op):
    return Probe(op, op.reference, op.arguments)


def control_flow(f, outputs):
    """`f` again, by way of `checkpoint`, `scan`, `cond` and `fori_loop`.

    `s` goes through the loops' state and `t` is a constant of them, which `scan` treats apart.
    """

    def wrapped(s, t):
        nothing = (jnp.zeros_like(s),) * outputs

        def in_fori(s):
            return lax.fori_loop(0, 1, lambda _, state: (state[0], f(state[0], t)), (s, nothing))[1]

        def in_cond(s, run):
            return s, lax.cond(run, in_fori, lambda _: nothing, s)

        results = jax.checkpoint(lambda s: lax.scan(in_cond, s, np.array([False, True]))[1])(s)
        return tuple(result[1] for result in results)

    return wrapped


def check_route(op, *route):
    probe, variables = probe_of(op), []

    def f(s, t):
        return (probe(s, t),)

    for step in route:
        if step is control_flow:
            f = control_flow(f, outputs=len(variables) + 1)
        else:
            f = differentiate(f, *step)
            variables.append(step[1])
    for order, result in enumerate(quick_jit(f)(*ORIGIN)):
        assert_close(result, probe.expected(*variables[:order]), 1e-4 if order < 3 else 2e-3)


def test_every_export_is_in_the_catalog():
    exported = {getattr(jaxops, n) for n in set(jaxops.__all__) - NOT_OPERATORS}
    assert exported == {getattr(jaxops, op.name) for op in OPERATORS}


@every_operator_on_request
def test_third_order(op):
    check_route(op, ("grad", S), ("jacrev", T), ("jacfwd", S))


@every_operator_on_request
def test_forward_mode_first(op):
    check_route(op, ("linearize", S), ("grad", T))


@each(OPERATORS, always={"softplus", "dropout"})
def test_check_operator(op):
    def taking_values(f):
        return lambda *values: f(dict(zip(op.arguments, values, strict=True)))

    reference = taking_values(lambda arguments: op.reference(jax.device_get(arguments)))
    report = check_operator(taking_values(op), *op.arguments.values(), reference=reference)
    assert all(outcome.startswith("passed") for outcome in report.outcomes.values())


@every_operator_on_request
@pytest.mark.parametrize(
    "route",
    [
        pytest.param((control_flow, ("grad", S), ("grad", T)), id="around"),
        pytest.param((("grad", S), control_flow, ("jvp", T)), id="inside"),
    ],
)
def test_control_flow(op, route):
    check_route(op, *route)
