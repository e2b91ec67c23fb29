"""Places a small graph's nodes, so that linked ones are near and no two labels overlap."""

import math
from collections.abc import Sequence

import numpy as np

ROUNDS = 60
CELL_WIDTH, CELL_HEIGHT = 190, 84


def placed(links: Sequence[tuple[str, str]]) -> dict[str, tuple[float, float]]:
    """Forces find the shape, and each node then takes the nearest free cell of a grid."""
    names = list(dict.fromkeys(name for link in links for name in link))
    number_of = {name: number for number, name in enumerate(names)}
    linked = np.zeros((len(names), len(names)))
    for one, other in links:
        linked[number_of[one], number_of[other]] = linked[number_of[other], number_of[one]] = 1
    turns = np.arange(len(names))
    points = np.sqrt(turns + 1) * np.exp(2.4j * turns)
    for reach in np.linspace(1.5, 0.02, ROUNDS):
        apart = points[:, None] - points
        distance = np.abs(apart) + 1e-3
        force = (apart * (1 / distance**2 - linked * distance)).sum(1) - 0.5 * points
        points += force / (np.abs(force) + 1e-9) * np.minimum(np.abs(force), reach)
    columns = min(5, math.ceil(math.sqrt(1.5 * len(names))))
    rows = math.ceil(1.8 * len(names) / columns)
    # Every other row is shifted, so that few links run through a node.
    free = [complex(x + y % 2 / 2, y) for x in range(columns) for y in range(rows)]
    wanted = _spread(points.real) * (columns - 0.5) + 1j * _spread(points.imag) * (rows - 1)
    places = {}
    for number in np.argsort(-linked.sum(1), kind="stable"):
        cell = free.pop(int(np.abs(np.array(free) - wanted[number]).argmin()))
        places[names[number]] = (cell.real + 0.5) * CELL_WIDTH, (cell.imag + 0.5) * CELL_HEIGHT
    return places


def _spread(values: np.ndarray) -> np.ndarray:
    spread: np.ndarray = (values - values.min()) / (np.ptp(values) or 1)
    return spread
