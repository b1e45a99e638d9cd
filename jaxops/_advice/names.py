"""The names by which `advise` knows parts of a jaxpr.

JAX does not promise them, so tests/base/test_jax_internals.py checks each.
"""

FROM_OUTPUT = ("softplus", "elu", "celu", "selu")
TWO_SLOPES = ("relu", "leaky_relu", "hard_sigmoid")
# The names of stock's jitted functions, and ours for them.
STOCK_CALLS = {name: name for name in (*FROM_OUTPUT, *TWO_SLOPES)} | {"_bernoulli": "dropout"}

PRODUCTS = ("dot_general", "conv_general_dilated")
KEEPS_NOTHING = ("convert_element_type", "reshape", "transpose", "sharding_constraint", "reshard")
POOLING = ("reduce_window_max", "reduce_window_sum")
STOCK_DROPOUT = ("div", "select_n")
BETWEEN_EXP_AND_SUM = ("convert_element_type", "select_n", "reshape")
PRIMITIVES = {
    *PRODUCTS,
    *KEEPS_NOTHING,
    *POOLING,
    *STOCK_DROPOUT,
    *BETWEEN_EXP_AND_SUM,
    *("add", "custom_jvp_call", "exp", "gather", "mul", "reduce_sum"),
}
