import hashlib

import numpy as np

from lockstep.kernels.rotary import Angles, Rope, frequencies


def test_angles_are_the_nearest_float32_or_its_neighbour():
    positions = np.int32([0, 1, 2, 1023, 1024, 5000, 131071])
    angles = positions[:, None] * 500000.0 ** (-np.arange(0, 16, 2) / 16)
    table = Angles(Rope(500000.0), 16, 131072).at(positions)
    assert np.abs(table - np.hstack([np.cos(angles), np.sin(angles)])).max() < 3.1e-8


def test_a_position_does_not_depend_on_when_it_is_reached():
    early, late = (Angles(Rope(1e4), 8, 3000) for _ in range(2))
    first = early.at(np.int32([5])).copy()
    assert (late.at(np.int32([2999, 5]))[1] == first).all()


def test_frequencies_keep_their_bits():
    ropes = [
        Rope(1e5),
        Rope(1e4, "linear", 8.0),
        Rope(5e5, "llama3", 8.0, 8192, 1.0, 4.0),
        Rope(1e6, "yarn", 4.0, 32768, 1.0, 32.0),
    ]
    joined = b"".join(frequencies(rope, 128).tobytes() for rope in ropes)
    assert hashlib.sha256(joined).hexdigest()[:16] == "dc8e4f8f6866b6e9"
