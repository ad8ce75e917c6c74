"""Bundle adjustment: find cameras and 3-D points from where the cameras saw the points.

Each residual depends on one camera and one point, so the Jacobian is almost all zeros.
`fd.sparse_jacobian` finds the rest from the plain model, and SciPy's `least_squares` takes
Gauss-Newton steps with it. The scene is synthetic, with half a pixel of noise.
"""

import argparse
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.sparse

import functad as fd

FOCAL_LENGTH = 500.0  # In pixels.


@dataclasses.dataclass
class Camera:
    rotation: jax.Array  # The axis, times the angle.
    position: jax.Array
    distortion: jax.Array


@dataclasses.dataclass
class Scene:
    cameras: Camera  # Each field has one entry a camera.
    points: jax.Array


def rotate(rotation: jax.Array, x: jax.Array) -> jax.Array:
    angle = jnp.linalg.norm(rotation)
    axis = rotation / angle
    along = axis * (axis @ x)
    return along + (x - along) * jnp.cos(angle) + jnp.cross(axis, x) * jnp.sin(angle)


def project(camera: Camera, point: jax.Array) -> jax.Array:
    """The pixel at which one camera sees one point."""
    x = rotate(camera.rotation, point - camera.position)
    flat = x[:2] / x[2]
    return FOCAL_LENGTH * flat * (1 + camera.distortion * (flat @ flat))


def pixels(scene: Scene, camera_ids: np.ndarray, point_ids: np.ndarray) -> jax.Array:
    cameras = fd.tree.map(lambda x: x[camera_ids], scene.cameras)
    return fd.vmap(project)(cameras, scene.points[point_ids])


def make_problem(cameras: int, points: int, views: int = 4):
    """A first guess at a random scene, and the function whose zeros we want."""
    rng = np.random.default_rng(0)

    def normal(scale, *shape):
        return rng.normal(0, scale, shape).astype("float32")

    positions = normal(2, cameras, 3) - np.float32([0, 0, 12])
    truth = Scene(
        Camera(normal(0.1, cameras, 3), positions, normal(0.1, cameras)), normal(1, points, 3)
    )
    camera_ids = np.concatenate([rng.choice(cameras, views, replace=False) for _ in range(points)])
    point_ids = np.repeat(np.arange(points), views)
    seen = fd.jit(pixels)(truth, camera_ids, point_ids) + normal(0.5, len(point_ids), 2)

    def residuals(scene: Scene) -> jax.Array:
        # The indices are closed over, which makes them part of the program and so of its pattern.
        return (pixels(scene, camera_ids, point_ids) - seen).ravel()

    return fd.tree.map(lambda x: x + normal(0.02, *x.shape), truth), residuals


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cameras", type=int, default=30)
    parser.add_argument("--points", type=int, default=2000)
    args = parser.parse_args()
    guess, residuals = make_problem(args.cameras, args.points)

    start, unravel = fd.tree.ravel(guess)
    errors = fd.jit(lambda x: residuals(unravel(x)))
    jacobian = fd.sparse_jacobian(lambda x: residuals(unravel(x)))

    def csr_jacobian(x: np.ndarray) -> scipy.sparse.csr_array:
        matrix = jacobian(x)
        rows, columns = np.asarray(matrix.indices).T
        return scipy.sparse.csr_array(
            (np.asarray(matrix.data, float), (rows, columns)), matrix.shape
        )

    start = np.asarray(start, float)
    first = csr_jacobian(start)
    print(f"Jacobian: {first.shape[0]:,} x {first.shape[1]:,}, with {first.nnz:,} entries")
    print(f"RMS error in pixels, of the guess: {np.sqrt(np.mean(errors(start) ** 2)):.3f}")
    fit = scipy.optimize.least_squares(
        lambda x: np.asarray(errors(x), float), start, csr_jacobian, x_scale="jac", ftol=1e-4
    )
    print(f"RMS error in pixels, after the fit: {np.sqrt(np.mean(fit.fun**2)):.3f}")
    print(f"It took {fit.njev} Jacobians. The first point is at {unravel(fit.x).points[0]}.")


if __name__ == "__main__":
    main()
