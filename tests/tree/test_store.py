from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import numpy as safetensors

import functad as fd
from tests.tree import stored_models
from tests.tree.structs import Child, Colour, Plain


def state(k):
    return Plain(
        {
            "float": 0.1 * k,
            "int": 2**40 * k,
            "bool": bool(k),
            "key": jax.random.key(k),
            "half": jnp.full(2, 1.01 * k, jnp.bfloat16),
            "host": np.full((1, 2), 0.1 * k),
            Colour.RED: [Child(jnp.int32(k), 4 * k), None, "text", Colour.BLUE],
        }
    )


def test_keys_and_encodings_never_change():
    stored = {k: (str(v.dtype), v.tolist()) for k, v in fd.tree.to_dict(state(1)).items()}
    assert stored == {
        ".w['float']": ("float64", 0.1),
        ".w['int']": ("int64", 2**40),
        ".w['bool']": ("bool", True),
        ".w['key']": ("uint32", [0, 1]),
        ".w['half']": ("float32", [1.0078125, 1.0078125]),
        ".w['host']": ("float64", [[0.1, 0.1]]),
        ".w[<Colour.RED: 'r'>][0].w": ("int32", 1),
        ".w[<Colour.RED: 'r'>][0].n": ("int64", 4),
    }


def test_keys_of_a_ragged_never_change():
    packed = fd.pack(
        [
            {"xs": [1.0], "c": Colour.BLUE, "s": "a", "o": None},
            {"xs": [], "c": Colour.RED, "s": "", "o": 2.0},
        ]
    )
    stored = fd.tree.to_dict(packed)
    assert {k: v.tolist()[:3] for k, v in stored.items() if v.ndim == 1} == {
        ".offsets": [0, 2],
        ".owner": [0, 0, 1],
        ".values['xs'].offsets": [0, 1, 1],
        ".values['xs'].owner": [0, 8, 8],
        ".values['xs'].values": [1.0, 0.0, 0.0],
        ".values['c'].code": [1, 0, 1],
        ".values['o'].tag": [0, 1, 0],
        ".values['o'].cases[1]": [0.0, 2.0, 0.0],
    }
    assert stored[".values['s'].utf8"][0].tolist() == [97] + [255] * 15
    assert fd.unpack(fd.tree.from_dict(packed, stored)) == fd.unpack(packed)


@pytest.mark.parametrize("medium", ["npz", "safetensors"])
def test_round_trip_through_a_file(tmp_path, medium):
    path = tmp_path / f"state.{medium}"
    if medium == "npz":
        np.savez(path, **fd.tree.to_dict(state(1)))
        with np.load(path) as flat:
            found = fd.tree.from_dict(state(0), flat)
    else:
        safetensors.save_file(fd.tree.to_dict(state(1)), path)
        found = fd.tree.from_dict(state(0), safetensors.load_file(path))
    for key, expected in state(1).w.items():
        assert type(found.w[key]) is type(expected) and np.all(found.w[key] == expected)
        assert getattr(found.w[key], "dtype", None) == getattr(expected, "dtype", None)


def test_stored_arrays_are_copies():
    host = np.ones(2)
    stored = fd.tree.to_dict([host])
    host[:] = 5
    assert stored["[0]"].tolist() == [1, 1]


def test_template_gives_the_sharding():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
    sharding = jax.sharding.NamedSharding(mesh, jax.P("x"))
    for like in (
        jnp.zeros(4, device=sharding),
        jax.ShapeDtypeStruct((4,), "f4", sharding=sharding),
    ):
        assert fd.tree.from_dict([like], {"[0]": np.ones(4, "f4")})[0].sharding == sharding


@pytest.mark.parametrize(
    ("flat", "message"),
    [
        ({}, r"lacks \['\.w'\].*template"),
        ({".w": np.ones(2, "f4"), ".v": np.ones(1)}, r"extra \['\.v'\]"),
        ({".w": np.ones(3, "f4")}, r"\.w was saved with shape \(3,\).*needs \(2,\)"),
        ({".w": np.full(2, 0.1)}, r"\.w was saved as float64\[2\].*float32"),
        ({".w": np.ones(2, "i4")}, r"\.w was saved as int32"),
    ],
)
def test_from_dict_is_strict(flat, message):
    with pytest.raises(ValueError, match=message):
        fd.tree.from_dict(Plain(jnp.zeros(2)), flat)


def stored_run(name, model):
    """What version 0.1.0 saved of this model and its Adam state, and that restored."""
    flat = dict(np.load(Path(__file__).parent / "stored" / f"{name}.npz"))
    blank = model()
    template = dict.fromkeys(("fresh", "trained"), (blank, stored_models.TX.init(blank)))
    template["trained"] = fd.tree.map(lambda x: x, template["trained"])
    restored = fd.tree.from_dict(template, flat)
    np.testing.assert_equal(fd.tree.to_dict(restored), flat)
    return restored


def test_a_stored_equinox_run_restores_and_goes_on():
    model, state = stored_run("equinox", stored_models.equinox_model)["trained"]
    step = fd.train_step(stored_models.equinox_loss, stored_models.TX)
    new, state, _ = step(model, state, stored_models.X)
    assert new["dropout"].p == 0.25 and state[0].count == 2
    assert not np.allclose(new["linear"].weight, model["linear"].weight)


def test_a_stored_nnx_run_restores_with_its_ties_and_goes_on():
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    restored = stored_run("nnx", stored_models.nnx_model)
    fresh, trained = restored["fresh"][0], restored["trained"][0]
    assert fresh.first is fresh.again
    assert trained.first.kernel is not trained.again.kernel  # The file holds two different values.
    step = fd.train_step(stored_models.nnx_loss, stored_models.TX)
    assert [step(*run, stored_models.X)[1][0].count for run in restored.values()] == [1, 2]


def test_none_in_a_template_takes_no_saved_value():
    with pytest.raises(ValueError, match="extra"):
        fd.tree.from_dict(Plain(None), {".w": np.ones(())})


DTYPES = [
    *("bool", "int4", "uint4", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"),
    *("uint64", "float4_e2m1fn", "float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32"),
    *("float64", "complex64", "complex128"),
]


def awkward_values(dtype, rng):
    """The ends of the dtype's range, and some values inside it."""
    if dtype == "bool":
        return np.array([True, False])
    if jnp.issubdtype(dtype, jnp.integer):
        info = jnp.iinfo(dtype)
        return np.array([info.min, info.max, 0, 1, int(rng.integers(8))], dtype)
    info = jnp.finfo(dtype)
    with np.errstate(all="ignore"):
        values = np.array([info.max, info.tiny, np.nan, np.inf, 1, *rng.normal(size=2)], "f8")
        return (values - 1j if jnp.issubdtype(dtype, jnp.complexfloating) else values).astype(dtype)


def python_value(x):
    return repr(np.asarray(x).item())  # Exact, and equal for two NaNs.


@pytest.mark.parametrize("saved", DTYPES)
def test_every_value_restores_exactly_or_is_refused(saved):
    for value in awkward_values(jnp.dtype(saved), np.random.default_rng(0)):
        flat = fd.tree.to_dict([value])
        assert python_value(fd.tree.from_dict([value], flat)[0]) == python_value(value)
        for dtype in map(jnp.dtype, DTYPES):
            for like in (np.zeros((), dtype), jax.ShapeDtypeStruct((), dtype)):
                try:
                    (found,) = fd.tree.from_dict([like], flat)
                except ValueError:
                    assert dtype != saved or dtype.itemsize >= 8
                else:
                    assert python_value(found) == python_value(value), (dtype, like)


def test_a_64_bit_value_is_not_narrowed_for_jax():
    like = [jax.ShapeDtypeStruct((), np.int64)]
    assert fd.tree.from_dict(like, {"[0]": np.int64(5)}) == [5]
    with pytest.raises(ValueError, match=r"int32.*jax_enable_x64"):
        fd.tree.from_dict(like, {"[0]": np.int64(2**40 + 1)})
