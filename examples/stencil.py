"""Jacobi iteration with a five-point stencil: each core keeps a block of the grid, and exchanges halos every step."""

import numpy as np

import waferscale as ws

WIDTH, HEIGHT, BLOCK, STEPS = 4, 3, 8, 20


def pack(core, u, top, bottom, left, right):
    for i in range(BLOCK):
        top[i], bottom[i], left[i], right[i] = u[0, i], u[-1, i], u[i, 0], u[i, -1]


def relax(core, u, new, north, south, west, east):
    for i in range(BLOCK):
        for j in range(BLOCK):
            above, below = u[i - 1, j] if i else north[j], u[i + 1, j] if i + 1 < BLOCK else south[j]
            before, after = u[i, j - 1] if j else west[i], u[i, j + 1] if j + 1 < BLOCK else east[i]
            new[i, j] = (above + below + before + after) / 4


grid = np.random.default_rng(0).random((HEIGHT * BLOCK, WIDTH * BLOCK))
mesh = ws.Mesh(WIDTH, HEIGHT)
u, new = mesh.scatter("u", grid), mesh.array("new", (BLOCK, BLOCK))
top, bottom, left, right = edges = [mesh.array(name, BLOCK) for name in ("top", "bottom", "left", "right")]
north, south, west, east = halos = [mesh.array(name, BLOCK) for name in ("north", "south", "west", "east")]
for _ in range(STEPS):
    mesh.compute(pack, u, *edges, flops=4 * BLOCK)
    mesh.shift(bottom, north, dy=1)  # The top row has no sender, so its halo stays zero.
    mesh.shift(top, south, dy=-1)
    mesh.shift(right, west, dx=1)
    mesh.shift(left, east, dx=-1)
    mesh.compute(relax, u, new, *halos, flops=4 * BLOCK**2)
    u, new = new, u
result = mesh.run()

for _ in range(STEPS):
    padded = np.pad(grid, 1)
    grid = (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]) / 4
np.testing.assert_allclose(result.gather(u), grid, atol=1e-5)
print(result)
