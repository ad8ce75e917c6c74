"""Sparse derivatives equal JAX's dense ones, at other points than the first, and are sparse."""

import dataclasses
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax import lax

import functad as fd
from functad import seq
from functad.jacobians import _colours, _matrix
from functad.transforms import _chunks

N = 12
IDS = np.array([3, 3, 0, 11, -1, 7])
BAND = np.eye(N, dtype="float32") - np.eye(N, k=1, dtype="float32")
LENGTHS = np.array([3, 0, 5, 4])


def grid(x):
    return x.reshape(3, 4)


def lists(x):
    return fd.Ragged.from_lengths(x, LENGTHS)


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvp(lambda xs, ts: (jnp.round(xs[0]), ts[0]))


@jax.custom_vjp
def shifted_back(x):
    """Its rule reaches other entries than its value does."""
    return jnp.sin(x)


shifted_back.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (jnp.cos(x) * jnp.roll(g, 1),))


@jax.custom_vjp
def clipped_back(x):
    return x


clipped_back.defvjp(lambda x: (x, None), lambda _, g: (jnp.where(abs(g) > 0.5, 0.5, g),))


def five_point(_, u):
    return u[0, 1] + u[2, 1] + u[1, 0] * u[1, 2] - jnp.sin(u[1, 1])


def neighbours(x):
    return x + 0.1 * jnp.sin(jnp.roll(x, 1))


def line(cell, **options):
    run = fd.stencil(lambda _, u: cell(u), radius=1, ndim=1, backend="xla", **options)
    return lambda x: run(None, x)


def plane(boundary):
    run = fd.stencil(five_point, radius=1, ndim=2, boundary=boundary, backend="xla")
    return lambda x: run(None, x)


def two_steps_or_fewer(x):
    def step(state):
        return state[0] + 1, state[1].at[:3].set(jnp.sin(state[1][1:4]))

    return lax.while_loop(lambda s: (s[0] < 2) & (s[1][0] < 0.5), step, (0, x))[1]


def pooled(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (3,), (2,), "SAME")


CORNERS = np.array([[0], [3], [3], [7]])


def through_a_grid(x):
    spread = fd.to_grid(lambda _, p: jnp.sin(p[:2]) * p[2], size=(2,), backend="xla")
    sample = fd.from_grid(lambda _, p, window: p * window[1], size=(2,), backend="xla")
    cells = spread(None, x.reshape(4, 3), at=CORNERS, shape=(8,))
    return cells, sample(None, x[::3], cells, at=CORNERS)


@dataclasses.dataclass
class Node:
    index: int
    children: list["Node"]


def folded(x):
    trees = [Node(0, [Node(1, []), Node(2, [Node(3, [])])]), Node(7, [Node(9, [])])]

    def embed(node):
        return jnp.sin(x[node.index] + seq.sum(node.children, initial=0.0))

    return seq.map(lambda root: seq.fold(embed, root, like=0.0), fd.pack(trees))


# Each function, and how many entries the pattern of its Jacobian has.
CASES = {
    "branch on a value": (lambda x: jnp.where(x > 0, jnp.roll(x, 1) ** 2, jax.nn.relu(x)), 24),
    "moves": (lambda x: jnp.pad(jnp.tile(grid(x).T[::-1, ::2], 2), 1) ** 2, 16),
    "reductions": (lambda x: (grid(x).sum(0) ** 2, grid(x).max(1), jnp.cumsum(grid(x), 1)), 54),
    "gather": (lambda x: x[IDS] * jnp.take(x, IDS + 5, fill_value=0), 10),
    "scatter": (lambda x: x.at[IDS[1:4]].set(x[:3] ** 2).at[IDS + 2].add(x[6:]), 17),
    "computed index": (lambda x: x[jnp.argsort(jnp.cumsum(IDS) % 5)] ** 2, 6),
    "index from whole floats": (lambda x: x[(2 * jnp.arange(3.0) + 1).astype(int)] ** 2, 3),
    "constant matrix": (lambda x: jnp.tanh(BAND / 3 @ x) @ BAND, 34),
    "batched product": (lambda x: jnp.einsum("bi,bj->bji", grid(x)[:, :2], grid(x)[:, 2:]), 24),
    "convolution": (lambda x: jnp.convolve(x[3:], x[:3], "valid"), 42),
    "constant kernel": (lambda x: jnp.convolve(x, np.float32([1, 0, 2]), "same") ** 2, 22),
    "sort": (lambda x: lax.top_k(jnp.sort(x.reshape(6, 2)), 1)[0] ** 2, 12),
    "pooling": (lambda x: pooled(x) ** 2, 17),
    "fourier": (lambda x: jnp.fft.rfft(grid(x)).real ** 2, 36),
    "solve": (lambda x: jnp.linalg.solve(9 * jnp.eye(2) + x.reshape(3, 2, 2), jnp.ones(2)), 24),
    "stop_gradient": (lambda x: x**2 * lax.stop_gradient(x.sum()), 12),
    "cond": (lambda x: lax.cond(x[0] > 0, jnp.sin, lambda x: x[::-1] ** 2, x), 24),
    "scan": (lambda x: lax.scan(lambda c, r: (r, c * r), x[:4], grid(x), reverse=True)[1], 24),
    "while": (two_steps_or_fewer, 18),
    "custom_jvp": (lambda x: rounded(x) * jnp.roll(x, 1), 24),
    "custom_vjp": (lambda x: shifted_back(x) * x, 24),
    "clipping rule": (lambda x: clipped_back(x) * jnp.roll(x, 1), 24),
    "loop": (lambda x: fd.loop(lambda i, x: neighbours(x).at[i].mul(2), x, 2), 36),
    "loop, custom_vjp": (
        lambda x: fd.loop(lambda i, x: shifted_back(x), x, 4, checkpoints=2),
        12,
    ),
    "fd.scan": (lambda x: fd.scan(lambda c, r: (jnp.sin(r), c * r), x[:4], grid(x))[1], 20),
    "stencil": (lambda x: plane("zero")(grid(x)), 46),
    "stencil, wrap": (lambda x: plane("wrap")(grid(x)), 60),
    "stencil, vmap": (
        lambda x: jax.vmap(line(lambda u: u[0] * u[1], boundary="edge"))(grid(x)),
        21,
    ),
    "stencil, custom_vjp": (line(lambda u: shifted_back(u)[0]), 12),
    "particles": (through_a_grid, 28),
    "seq.fold": (folded, 6),
    "seq.sum": (lambda x: seq.map(lambda xs: seq.sum(seq.map(jnp.sin, xs)), lists(x)), 12),
    "seq.softmax": (lambda x: seq.map(seq.softmax, lists(x)), 50),
    "seq.scan": (
        lambda x: seq.map(lambda xs: seq.scan(lambda c, y: (c * y, c), 1.0, xs)[0], lists(x)),
        12,
    ),
}
REVERSE_ONLY = {"custom_vjp", "clipping rule", "loop, custom_vjp", "stencil, custom_vjp"}
HESSIANS = ["branch on a value", "scatter", "custom_jvp", "loop", "stencil"]


def points():
    """Zeros come first: a pattern that was read from values there would be too small."""
    yield np.zeros(N, "float32")
    yield from np.random.default_rng(0).normal(size=(3, N)).astype("float32")


def check(sparse, dense):
    dense = jax.jit(dense)
    for x in points():
        matrix = sparse(x)
        np.testing.assert_allclose(to_dense(matrix), dense(x), rtol=2e-5, atol=2e-6)
    return matrix


def to_dense(matrix):
    dense = np.zeros(matrix.shape, matrix.dtype)
    np.add.at(dense, tuple(np.asarray(matrix.indices).T), np.asarray(matrix.data))
    return dense


def flat(f):
    return lambda x: fd.tree.ravel(f(x))[0]


@pytest.fixture
def colourings(monkeypatch):
    """Each colouring that is made during the test."""
    found, make_plan = [], _matrix.make_plan

    def recording(*args):
        plan = make_plan(*args)
        found.append(plan.colouring)
        return plan

    monkeypatch.setattr(_matrix, "make_plan", recording)
    return found


@pytest.mark.parametrize("name", CASES)
def test_jacobian_is_the_dense_one_and_has_no_needless_entry(name):
    f, entries = CASES[name]
    dense = jax.jacrev if name in REVERSE_ONLY else jax.jacfwd
    assert check(fd.sparse_jacobian(f), dense(flat(f))).nse == entries


@pytest.mark.parametrize("name", HESSIANS)
def test_hessian_is_the_dense_one(name):
    def loss(x):
        return jnp.sum(jnp.sin(flat(CASES[name][0])(x)))

    assert check(fd.sparse_hessian(loss), jax.hessian(loss)).nse < N * N


def test_the_checker_objects_to_a_missing_entry():
    with pytest.raises(AssertionError):
        check(
            fd.sparse_jacobian(lambda x: x * lax.stop_gradient(x[0])),
            jax.jacfwd(lambda x: x * x[0]),
        )


@pytest.mark.parametrize("seed", range(3))
def test_random_chains_of_operations(seed):
    rng = np.random.default_rng(seed)
    ids = rng.integers(-N, N, (3, N))
    mask = rng.random(N) < 0.5
    steps = [
        lambda x: x[ids[0]] * x,
        lambda x: x.at[ids[1, :4]].add(jnp.sin(x[4:8])),
        lambda x: x.at[ids[2, :4]].max(x[:4] + 0.1),
        lambda x: jnp.where(mask, x, jnp.cos(x[::-1])),
        lambda x: mask * x + jnp.tanh(grid(x).T.ravel()),
        lambda x: lax.dynamic_update_slice(x, x[:3] ** 2, (ids[0, 0],)),
        lambda x: lax.cumsum(x.reshape(6, 2), 1, reverse=True).ravel(),
    ]
    order = rng.permutation(len(steps))[:4]

    def f(x):
        for i in order:
            x = steps[i](x)
        return x

    check(fd.sparse_jacobian(f), jax.jacrev(f))


@dataclasses.dataclass
class Model:
    weights: jax.Array
    name: str
    count: jax.Array
    bias: float


def predict(model, scale):
    return {"y": scale * model.weights**2 + model.bias, "n": model.count}, (model.name, scale)


def test_structs_options_and_aux():
    model = Model(jnp.array([1.0, 2.0]), "first", jnp.array(3), 0.5)
    matrix, aux = fd.sparse_jacobian(predict, has_aux=True)(model, scale=3.0)
    assert to_dense(matrix).tolist() == [[6, 0, 1], [0, 12, 1]] and aux == ("first", 3)
    matrix, _ = fd.sparse_jacobian(predict, (1, 0), True, frozen=lambda a: a[1].bias)(model, 3.0)
    assert to_dense(matrix).tolist() == [[1, 6, 0], [4, 0, 12]]
    matrix, _ = fd.sparse_jacobian(predict, has_aux=True, wrt=lambda m: m.bias)(model, 3.0)
    assert to_dense(matrix).tolist() == [[1], [1]]


def test_the_pattern_is_found_once_and_the_entries_can_be_differentiated(colourings):
    jacobian = fd.sparse_jacobian(lambda x: x**3)
    x = jnp.arange(3.0)
    assert jacobian(x).data.tolist() == [0, 3, 12]
    assert jax.jit(lambda x: jacobian(x) @ x)(x + 1).tolist() == [3, 24, 81]
    assert jax.grad(lambda x: jacobian(x).data.sum())(x).tolist() == [0, 6, 12]
    assert jax.vmap(lambda x: jacobian(x).data)(x[None]).tolist() == [[0, 3, 12]]
    jacobian(x).indices.delete()  # As donating a matrix does.
    assert jacobian(x).indices.tolist() == [[0, 0], [1, 1], [2, 2]]
    assert len(colourings) == 1


def test_the_mode_with_fewer_sweeps_is_taken(colourings):
    def arrow(x):
        return jnp.sum(jax.nn.softplus(x[0] * x[1:]))

    def sum_in_a_while_loop(x):
        return lax.while_loop(lambda y: y[0] < -9, jnp.sin, x).sum(keepdims=True)

    check(fd.sparse_jacobian(lambda x: x[0] * x), jax.jacfwd(lambda x: x[0] * x))
    check(fd.sparse_jacobian(lambda x: grid(x).prod(1)), jax.jacfwd(lambda x: grid(x).prod(1)))
    check(fd.sparse_jacobian(sum_in_a_while_loop), jax.jacfwd(sum_in_a_while_loop))
    check(fd.sparse_hessian(arrow), jax.hessian(arrow))
    assert [(c.reverse, c.size) for c in colourings] == [(0, 2), (1, 1), (0, N), (0, 2)]
    fd.eval_shape(fd.sparse_jacobian(plane("zero")), jnp.ones((40, 40)))
    assert colourings[-1].size <= 7


@pytest.mark.cpu
def test_many_colours_run_in_chunks(monkeypatch):
    def f(x):
        return jnp.tanh(jnp.outer(x[:6], x[6:])).sum(1) * x[6:]

    monkeypatch.setattr(_chunks, "_CPU_BYTES", 256)
    jacobian = fd.sparse_jacobian(f)
    check(jacobian, jax.jacfwd(f))
    assert "while" in jax.jit(jacobian).lower(np.ones(N, "float32")).as_text()


@pytest.mark.parametrize("mode", ["by_columns", "by_rows", "by_symmetry"])
def test_each_entry_of_a_random_matrix_can_be_read_from_its_sweep(mode):
    rng = np.random.default_rng(0)
    for _ in range(200):
        shape = rng.integers(1, 25, 2)[[0, 0 if mode == "by_symmetry" else 1]]
        matrix = rng.integers(1, 10**6, shape) * (rng.random(shape) < rng.random() ** 3)
        matrix = matrix + matrix.T if mode == "by_symmetry" else matrix
        colouring = getattr(_colours, mode)(scipy.sparse.csr_array(matrix != 0))
        seeds = colouring.colours == np.arange(colouring.size)[:, None]
        sweeps = seeds @ (matrix if colouring.reverse else matrix.T)
        assert np.array_equal(sweeps[colouring.sweeps, colouring.places], matrix[matrix != 0])


TRACED = {
    "gather": lambda x, i: x[i] ** 2,
    "scatter": lambda x, i: x.at[i].set(x[:2] ** 2 + x[2:4]),
    "dynamic_slice": lambda x, i: lax.dynamic_slice(x, i[:1], (3,)) ** 2,
    "dynamic_update_slice": lambda x, i: lax.dynamic_update_slice(x, x[:4] ** 2, i[:1]),
}


@pytest.mark.parametrize("name", TRACED)
def test_a_traced_index_gives_a_pattern_for_all_its_values_and_a_warning(name):
    f, x = TRACED[name], np.arange(1.0, N + 1, dtype="float32")
    jacobian, dense = fd.sparse_jacobian(f), jax.jit(jax.jacfwd(f))
    with pytest.warns(UserWarning, match=rf"index of {name}.* at .*test_sparse.py.* is traced"):
        jacobian(x, np.array([0, 1]))
    for i in np.array([[5, 2], [11, 11], [-3, 4]]):
        np.testing.assert_allclose(to_dense(jacobian(x, i)), dense(x, i))


def test_a_traced_index_along_one_axis_leaves_the_other_sparse():
    def best(x):
        return x.reshape(6, 2)[jnp.arange(6), x.reshape(6, 2).argmax(1)] ** 2

    assert check(fd.sparse_jacobian(best), jax.jacfwd(best)).nse == N


def test_an_index_from_rounded_floats_counts_as_traced():
    places = np.arange(4, dtype="float32") * np.float32(0.3)

    def f(x):
        return x[jnp.floor(jnp.asarray(places) / 0.1).astype(int)]

    with pytest.warns(UserWarning, match="is traced"):
        check(fd.sparse_jacobian(f), jax.jacfwd(f))


def test_a_packed_argument_may_have_other_lengths_later():
    def sums(xss):
        return seq.map(lambda xs: seq.sum(xs) ** 2, xss)

    jacobian, x = fd.sparse_jacobian(sums), jnp.arange(1.0, N + 1)
    with pytest.warns(UserWarning, match="lengths of a Ragged"):
        jacobian(fd.Ragged.from_lengths(x, LENGTHS))
    found = jacobian(fd.Ragged.from_lengths(x, LENGTHS[::-1]))
    expected = jax.jit(jax.jacfwd(flat(lambda x: sums(fd.Ragged.from_lengths(x, LENGTHS[::-1])))))
    np.testing.assert_allclose(to_dense(found), expected(x))


def test_errors_name_the_cause(monkeypatch):
    x = jnp.ones(4)
    mesh = jax.make_mesh((1,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    spec = jax.P("i")
    with pytest.raises(NotImplementedError, match=r"operation shard_map, at .*test_sparse.py"):
        fd.sparse_jacobian(
            lambda x: jax.shard_map(jnp.sin, mesh=mesh, in_specs=spec, out_specs=spec)(x)
        )(x)
    with pytest.raises(TypeError, match=r"z is .*complex64.* needs it to be real"):
        fd.sparse_jacobian(lambda z: z.real)(x * 1j)
    with pytest.raises(TypeError, match="returns complex numbers"):
        fd.sparse_jacobian(lambda x: x * 1j)(x)
    with pytest.raises(TypeError, match="real scalar loss"):
        fd.sparse_hessian(jnp.sin)(x)
    with pytest.raises(TypeError, match="rows is a Rows"):
        fd.sparse_jacobian(lambda rows: rows.values)(fd.Rows(jnp.arange(4), x, (9,)))
    with pytest.raises(ValueError, match=r"gather at .* over 2\*\*31 entries"):
        fd.sparse_jacobian(lambda x, i: x[i])(np.ones(50_000, "float32"), np.arange(50_000))
    any_size = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32")
    with pytest.raises(TypeError, match=r"x has the symbolic shape \(n,\)"):
        jax.eval_shape(fd.sparse_jacobian(lambda x: x * x), any_size)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="pip install scipy"):
        fd.sparse_jacobian(jnp.sin)
