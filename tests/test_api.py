"""The public names and signatures, which never change once released, and the layering."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import functad as fd

PACKAGE = Path(fd.__file__).parent

DERIVATIVE = (
    "f, argnums=0, has_aux=False, holomorphic=False, allow_int=False, *, wrt=None, frozen=None"
)

# A release may add a name here, or a keyword option at the end of a signature.
SIGNATURES = {
    "Pullback.__call__": "(self, cotangent, /, *extra)",
    "Pullback.batch": "(self, cotangents, chunk_size=None)",
    "Pullback.of": "(self, fn)",
    "Ragged.from_lengths": "(values, lengths, *, longest=None)",
    "Rows": "(indices, values, shape)",
    "Rows.to_scipy": "(self)",
    "Rows.todense": "(self)",
    "apply_updates": "(params, updates)",
    "batches": "(items, size=None, *, seed=None, sharding=None, elements=None, item=None)",
    "check_grads": "(f, args, *, rtol=None, seed=0)",
    "checkpoint": (
        "(f=None, *, prevent_cse=True, policy=None, static_argnums=(), static_argnames=())"
    ),
    "custom_jvp": "(f, nondiff_argnums=(), nondiff_argnames=())",
    "custom_vjp": "(f, nondiff_argnums=(), nondiff_argnames=())",
    "eval_shape": "(f, /, *args, **kwargs)",
    "linearize": "(f, *primals, has_aux=False)",
    "decide": "(logits)",
    "from_grid": "(fun=None, /, *, size, ndim=None, boundary='zero', backend='auto')",
    "grad": f"({DERIVATIVE}, sparse=False)",
    "hessian": f"({DERIVATIVE}, chunk_size=None)",
    "jacfwd": f"({DERIVATIVE}, chunk_size=None)",
    "jacrev": f"({DERIVATIVE}, chunk_size=None)",
    "jax_to_torch": "(fn)",
    "jit": (
        "(f=None, *, donate_argnums=(), donate_argnames=None, static_argnums=None, "
        "static_argnames=None, in_shardings=None, out_shardings=None, keep_unused=False, "
        "inline=False, compiler_options=None)"
    ),
    "jvp": "(f, primals, tangents, has_aux=False)",
    "loop": "(body, init, steps, *, checkpoints=None, bits=None, until=None)",
    "match": "(value, cases)",
    "one_hot": "(member, dtype=<class 'float'>)",
    "optimizer": "(tx)",
    "ordinal": "(member)",
    "pack": "(items, *, like=None, item=None)",
    "scan": (
        "(body, init, xs=None, length=None, *, reverse=False, unroll=1, checkpoints=None, "
        "bits=None)"
    ),
    "seq.argmax": "(xs)",
    "seq.argmin": "(xs)",
    "seq.concat": "(xs, ys)",
    "seq.cumsum": "(xs)",
    "seq.dense": "(fn, xs)",
    "seq.filter": "(keep, xs)",
    "seq.flatten": "(xss)",
    "seq.fold": "(fn, root, *, like)",
    "seq.indices": "(xs)",
    "seq.length": "(xs)",
    "seq.logsumexp": "(xs)",
    "seq.map": "(fn, xs, *more)",
    "seq.max": "(xs, initial=None)",
    "seq.mean": "(xs, initial=None)",
    "seq.min": "(xs, initial=None)",
    "seq.prod": "(xs)",
    "seq.reverse": "(xs)",
    "seq.scan": "(fn, init, xs)",
    "seq.segment": "(xs, ids, *, like, reduce='sum', initial=None)",
    "seq.slice": "(xs, start, stop)",
    "seq.softmax": "(xs)",
    "seq.sort": "(xs, key=None, reverse=False)",
    "seq.split_key": "(key, like)",
    "seq.stack": "(xs)",
    "seq.sum": "(xs, initial=None)",
    "seq.take": "(xs, i)",
    "sparse_hessian": "(f, argnums=0, has_aux=False, *, wrt=None, frozen=None)",
    "sparse_jacobian": "(f, argnums=0, has_aux=False, *, wrt=None, frozen=None)",
    "static_field": "(**kwargs)",
    "cell_index": "()",
    "stencil": "(fun=None, /, *, radius, ndim=None, boundary='zero', backend='auto')",
    "tiled": (
        "(f, *, halo=None, tile=None, memory=None, reduce=None, out=None, progress=False, "
        "align=None)"
    ),
    "to_grid": "(fun=None, /, *, size, ndim=None, boundary='zero', backend='auto')",
    "torch_to_jax": "(fn, *, out_shape=None)",
    "train_step": (
        "(loss, tx, *, has_aux=False, wrt=None, frozen=None, sparse=False, donate=None, jit=True, "
        "accumulate=1)"
    ),
    "tree.from_dict": "(like, flat)",
    "tree.leaves": "(tree)",
    "tree.map": "(fn, tree, *rest)",
    "tree.map_with_path": "(fn, tree, *rest)",
    "tree.norm": "(tree)",
    "tree.ravel": "(tree)",
    "tree.vdot": "(a, b)",
    "tree.replace": "(tree, selector, value)",
    "tree.to_dict": "(tree)",
    "tree.unwrap": "(wrapped)",
    "tree.wrap": "(tree)",
    "unpack": "(ragged)",
    "value_and_grad": f"({DERIVATIVE}, sparse=False)",
    "vjp": "(f, *primals, has_aux=False)",
    "vmap": "(f, in_axes=0, out_axes=0, axis_name=None, axis_size=None, spmd_axis_name=None)",
}
OTHERS = {"Pullback", "Ragged", "RecompileWarning", "seq", "tree"}


def signature(name):
    found = fd
    for part in name.split("."):
        found = getattr(found, part)
    parameters = inspect.signature(found).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    assert signature(name) == SIGNATURES[name]


def test_only_these_names_are_exported():
    inner = [
        f"{module}.{name}" for module in ("seq", "tree") for name in getattr(fd, module).__all__
    ]
    pinned = {name for name in SIGNATURES if not name[0].isupper() or "." not in name}
    assert {*fd.__all__, *inner} == pinned | OTHERS
    assert issubclass(fd.RecompileWarning, UserWarning)


LAYERS = [
    {"tree"},
    {"core"},
    {"transforms", "codegen"},
    {"seq", "sparse", "kernels", "loops"},
    {"optim", "tiling", "interop", "jacobians"},
    {"__init__"},
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_imports_point_downward_and_use_only_public_jax():
    level = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    for path in PACKAGE.rglob("*.py"):
        home = path.relative_to(PACKAGE).with_suffix("").parts[0]
        for module in imports(path):
            assert not module.startswith("jax._"), path
            if module.startswith("functad."):
                target = module.split(".")[1]
                assert target == home or level[target] < level[home], (path, module)
                assert target == home or "._" not in module, (path, module)


def test_importing_loads_no_peer():
    peers = {"torch", "equinox", "flax", "scipy", "llvmlite"}
    code = f"import sys, functad; print({peers} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_editors_see_through_jit_and_grad(tmp_path):
    pytest.importorskip("pyright")
    script = tmp_path / "user.py"
    script.write_text(
        "import functad as fd\n"
        "def loss(w: float, *, scale: int) -> float: return w * scale\n"
        "fd.jit(fd.grad(loss))(1.0, scale=2)\n"
        "fd.jit(loss)(1.0, skale=2)\n"
        "fd.grad(loss)(1.0, skale=2)\n"
    )
    command = [sys.executable, "-m", "pyright", "--pythonpath", sys.executable, script]
    report = subprocess.run(command, capture_output=True, text=True, cwd=PACKAGE.parent).stdout
    assert "user.py:3:" not in report and report.count('No parameter named "skale"') == 2
