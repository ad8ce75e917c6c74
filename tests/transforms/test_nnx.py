"""Flax NNX models under every transform and `train_step`, against NNX's own."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import functad as fd

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax lags behind the newest JAX.

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("float32")
# Weight decay would move a statistic even if its gradient were zero.
TX = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1, momentum=0.5))
NOT_LAYERS = {"Module", "Dict", "List", "RNNCellBase"}
LAYERS = sorted(
    name
    for name, x in vars(nnx).items()
    if isinstance(x, type) and issubclass(x, nnx.Module) and name not in NOT_LAYERS
)


def streams(seed):
    return nnx.Rngs(jax.random.key(seed, impl="unsafe_rbg"))  # It is the quickest to compile.


def assert_same(found, wanted):
    found, wanted = (fd.tree.to_dict(x) for x in (found, wanted))
    assert list(found) == list(wanted)
    for key, x in found.items():
        np.testing.assert_allclose(x, wanted[key], rtol=1e-4, atol=1e-5, err_msg=key)


def their_loop(loss, model, *batch, tx=TX, steps=2):
    @nnx.jit
    def step(model, optimizer, *batch):
        # NNX lets two arguments share a variable only if it is told the same of both.
        argnums = [nnx.DiffState(i, nnx.Param) for i in (0, 2)[: len(batch)]]
        value, (grads, *_) = nnx.value_and_grad(loss, argnums=argnums)(model, *batch)
        optimizer.update(model, grads)
        return value

    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    return model, [step(model, optimizer, *batch) for _ in range(steps)], batch


def our_loop(loss, model, *batch, tx=TX, steps=2, **options):
    step, state, values = fd.train_step(loss, tx, **options), fd.optimizer(tx).init(model), []
    for _ in range(steps):
        model, state, value = step(model, state, *batch)
        values.append(value)
    return model, values, batch


class Holder(nnx.Module):
    def __init__(self, name):
        rngs, cls = streams(0), getattr(nnx, name)

        def recurrent():
            return nnx.RNN(nnx.SimpleCell(4, 4, rngs=rngs))

        # A required argument is 4, unless it is here.
        given = {
            "num_heads": lambda: 2,
            "kernel_size": lambda: (2,),
            "rate": lambda: 0.5,
            "einsum_str": lambda: "btd,de->bte",
            "kernel_shape": lambda: (4, 4),
            "cell": lambda: recurrent().cell,
            "forward_rnn": recurrent,
            "backward_rnn": recurrent,
            "layer_instance": lambda: nnx.Linear(4, 4, rngs=rngs),
        }
        parameters = inspect.signature(cls.__init__).parameters
        options = {
            p.name: given.get(p.name, lambda: 4)()
            for p in list(parameters.values())[1:]
            if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        options |= {"rngs": rngs} if "rngs" in parameters else {}
        options |= {"num_groups": 2} if name == "GroupNorm" else {}
        options |= {"decode": False, "dropout_rate": 0.5} if "Attention" in name else {}
        options |= {"deterministic": False} if "Attention" in name else {}
        layers = [nnx.BatchNorm(4, rngs=rngs), nnx.relu] if name == "Sequential" else []
        self.layer = cls(*layers, **options)
        self.scale = nnx.Param(jnp.float32(0.5))  # Something to train, if the layer has nothing.


def layer_loss(model, x):
    layer, x = model.layer, model.scale[...] * x
    if isinstance(layer, nnx.RNNCellBase):
        y = layer((x, x) if "LSTM" in type(layer).__name__ else x, x)[1]
    else:
        y = layer(jnp.argmax(x, -1) if isinstance(layer, nnx.Embed) else x)
    return jnp.sum(jnp.sin(y))


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_trains_as_in_nnx(name):
    @jax.jit  # As one program, the two compile in half the time.
    def both(model, x):
        return [loop(layer_loss, nnx.clone(model), x, steps=1) for loop in (our_loop, their_loop)]

    assert_same(*both(Holder(name), X))


class Net(nnx.Module):
    """It shares a module and a variable, has state of every kind, and keeps the caller's stream."""

    def __init__(self, rngs):
        self.first = nnx.Linear(4, 4, rngs=rngs)
        self.again = self.first
        self.head = nnx.Linear(4, 4, rngs=rngs)
        self.head.bias = self.first.bias
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.rngs = rngs
        self.constant = jnp.ones(4)

    def __call__(self, x):
        x = self.dropout(self.norm(self.again(jnp.tanh(self.first(x)))))
        return jnp.sum(jnp.sin(self.head(x * self.constant) + self.rngs.uniform(x.shape)))


def noisy_loss(model, x, rngs):
    return model(x + rngs.uniform(x.shape))


def net_and_batch(shared):
    rngs = streams(0)
    return Net(rngs), X, rngs if shared else streams(1)


CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), TX)  # It would count a shared leaf twice.


@pytest.fixture(scope="module")
def their_net():
    return their_loop(noisy_loss, *net_and_batch(shared=True), tx=CLIPPED, steps=3)


@pytest.mark.parametrize(
    "options", [{"donate": True}, {"jit": False}, {"jit": False, "donate": True}], ids=str
)
def test_shared_parts_and_streams_train_as_in_nnx(options, their_net):
    found = our_loop(noisy_loss, *net_and_batch(shared=True), tx=CLIPPED, steps=3, **options)
    assert_same(found, their_net)
    assert found[0].again is found[0].first and found[0].head.bias is found[0].first.bias


@pytest.mark.parametrize("jit", [True, False])
def test_a_step_leaves_its_model_alone_and_advances_the_batchs_stream(jit):
    model, rngs, traces = Small(streams(0)), streams(1), []
    found = our_loop(lambda *args: traces.append(1) or noisy_loss(*args), model, X, rngs, jit=jit)
    assert_same(model, Small(streams(0)))
    assert rngs.default.count[...] == found[0].rngs.default.count[...] == 2
    assert len(traces) == (1 if jit else 2)


@pytest.mark.parametrize("donate", [False, True])
def test_the_model_itself_as_a_target_gets_no_gradient(donate):
    def loss(model, target):
        return jnp.sum(model(X) * target(X))

    model = nnx.Linear(4, 4, rngs=streams(0))
    wanted = our_loop(loss, nnx.clone(model), nnx.clone(model))
    assert_same(our_loop(loss, model, model, donate=donate), wanted)
    assert_same(fd.grad(loss)(model, model), fd.grad(loss)(model, nnx.clone(model)))


def test_an_embedding_trains_by_rows():
    tx, model = optax.sgd(0.1), Holder("Embed")
    gradient = fd.eval_shape(fd.grad(layer_loss, sparse=True), model, X)
    assert isinstance(gradient.layer.embedding.get_raw_value(), fd.Rows)
    found = our_loop(layer_loss, model, X, tx=tx, sparse=lambda m: m.layer.embedding)
    assert_same(found, their_loop(layer_loss, Holder("Embed"), X, tx=tx))


class Small(nnx.Module):
    def __init__(self, rngs):
        self.w = nnx.Param(jnp.float32(2))
        self.total = nnx.BatchStat(jnp.float32(1))
        self.rngs = rngs

    def __call__(self, x):
        self.total[...] += self.w[...]
        return jnp.sum(self.w[...] * x * self.total[...] + self.rngs.uniform(x.shape))


def small_and_batch():
    rngs = streams(0)
    return Small(rngs), X, rngs


def test_a_line_search_sees_the_same_state_each_time():
    model, x, rngs = small_and_batch()
    squared = lambda *args: noisy_loss(*args) ** 2
    tx, before = fd.optimizer(optax.lbfgs()), nnx.clone((model, rngs))
    new, state, value = fd.train_step(squared, tx)(model, tx.init(model), x, rngs)
    assert rngs.default.count[...] == before[1].default.count[...] + 2
    nnx.update(before[0], nnx.state(new, nnx.Param))
    searched = float(state[-1].value)
    assert (
        searched == pytest.approx(float(squared(before[0], x, before[1])), rel=1e-4)
        and searched < value
    )


CALLS = {
    "jit": lambda f: fd.jit(f, donate_argnums=2),
    "checkpoint": fd.checkpoint,
    "grad": fd.grad,
    "grad of another argument": lambda f: fd.grad(f, 1),
    "grad with keywords": lambda f: lambda m, x, rngs: fd.grad(f)(m, x, rngs=rngs),
    "jit of grad of checkpoint": lambda f: fd.jit(fd.grad(fd.checkpoint(f))),
    "sparse grad": lambda f: fd.grad(f, sparse=True),
    "jacrev": fd.jacrev,
    "jacfwd": fd.jacfwd,
    "hessian": fd.hessian,
    "vjp": lambda f: lambda *args: fd.vjp(f, *args),
    "linearize": lambda f: lambda *args: fd.linearize(f, *args),
    "jvp": lambda f: lambda *args: fd.jvp(f, args, (None, X, None)),
    "jit of jvp": lambda f: fd.jit(lambda *args: fd.jvp(f, args, (None, X, None))),
    "vmap": lambda f: fd.vmap(f, None, axis_size=2),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_transform_leaves_the_state_as_a_plain_call_does(name):
    found, wanted = small_and_batch(), small_and_batch()
    variable = found[0].total
    CALLS[name](noisy_loss)(*found)
    noisy_loss(*wanted)
    assert_same(found, wanted)
    assert found[0].total is variable


def test_the_gradient_is_nnxs_and_other_variables_can_be_named():
    gradient = fd.grad(noisy_loss)(*net_and_batch(shared=False))
    wanted = nnx.grad(noisy_loss)(*net_and_batch(shared=False))
    assert_same(fd.tree.leaves(gradient), jax.tree.leaves(wanted))

    norm = nnx.BatchNorm(4, use_running_average=True, epsilon=0.0, rngs=streams(0))
    assert fd.grad(lambda m: m(X).sum(), wrt=lambda m: m)(norm).mean.get_raw_value() is None
    assert fd.grad(lambda m: m(X).sum(), wrt=lambda m: m.mean)(norm).mean[0] == -6


def test_a_mapped_variable_is_written_back_along_its_axis():
    norms = fd.vmap(lambda key: nnx.BatchNorm(4, momentum=0.0, rngs=nnx.Rngs(key)), out_axes=1)(
        jax.random.split(jax.random.key(0))
    )
    fd.vmap(lambda norm, x: norm(x), (1, 0))(norms, X)
    np.testing.assert_allclose(norms.mean[...], X.mean(1).T, atol=1e-6)
    with pytest.raises(ValueError, match="vmap"):
        fd.vmap(lambda norm, x: norm(x), (None, 0))(nnx.BatchNorm(4, rngs=streams(0)), X)


def test_attributes_are_written_back():
    def f(model, x):
        model.eval()
        model.constant = 2 * model.constant
        model.seen = nnx.Intermediate(x)
        model.layers.append(model.head)
        del model.again

    model = Net(streams(0))
    model.layers = nnx.List([model.first])
    fd.jit(f)(model, 3.0)
    assert model.dropout.deterministic and model.constant[0] == 2 and model.seen[...] == 3
    assert list(model.layers) == [model.first, model.head] and not hasattr(model, "again")
    assert len(nnx.pop(model, nnx.Intermediate)) == 1


def test_nnxs_own_step_runs_under_jit():
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: m(X))(model))

    models = [Net(streams(0)) for _ in range(2)]
    for model, jit in zip(models, (fd.jit, nnx.jit), strict=True):
        jit(step)(model, nnx.Optimizer(model, TX, wrt=nnx.Param))
    assert_same(*models)


def test_a_change_that_cannot_be_written_back_is_an_error():
    model = Net(streams(0))
    custom = fd.custom_jvp(lambda m: m.norm(X))
    custom.defjvps(None)
    with pytest.raises(ValueError, match=r"custom rule, changes args\[0\]\.norm\.\w+.*BatchStat"):
        custom(model)
    with pytest.raises(ValueError, match=r"adds or removes params\.seen.*nnx\.pop"):
        our_loop(lambda m: setattr(m, "seen", nnx.Intermediate(X)) or m(X), Net(streams(0)))
    with pytest.raises(ValueError, match="through two of its arguments"):
        fd.grad(lambda a, b: a(X) + b(X))(*[Net(streams(0))] * 2)
    model = Net(streams(0))
    with pytest.raises(Exception, match="different trace level"):
        fd.jit(lambda x: fd.grad(Net.__call__)(model, x))(X)


@pytest.mark.parametrize("where", ["cell", "tiled", "scan"])
def test_a_change_in_a_cell_a_tile_or_a_scans_xs_is_an_error(where):
    def count(calls, x):
        calls[...] += 1
        return x

    calls = {
        "cell": fd.stencil(lambda calls, w: count(calls, w[1]), radius=1, ndim=1),
        "tiled": fd.tiled(count, tile=(2,)),
        "scan": lambda calls, x: fd.scan(lambda x, calls: (count(calls, x), None), x, calls),
    }
    with pytest.raises(ValueError, match=r"changes (calls|xs).*BatchStat"):
        calls[where](nnx.BatchStat(jnp.zeros(2)), np.ones(4, "float32"))


def test_map_and_replace_keep_what_is_shared():
    model = fd.tree.map(lambda x: x, Net(streams(0)))
    model = fd.tree.replace(model, lambda m: m.head.bias, nnx.Param(jnp.ones(4)))
    assert model.again is model.first and model.first.bias[0] == 1
