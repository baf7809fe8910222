import numpy as np
import pytest

from segrepro.readers.benchmarks.hha import Camera, encode_hha

CAMERA = Camera(520.0, 480.0, 325.3, 234.6)
ROWS, COLUMNS = np.indices((480, 640))
RAYS = np.dstack([(COLUMNS - 325.3) / 520, (ROWS - 234.6) / 480, np.ones(ROWS.shape)])


def room(pitch_degrees, roll_degrees):
    """Depth, height in cm and angle to gravity of a floor 1.4 m below the camera, two walls and a ceiling."""
    pitch, roll = np.radians([pitch_degrees, roll_degrees])
    down = np.array([np.sin(roll) * np.cos(pitch), np.cos(roll) * np.cos(pitch), np.sin(pitch)])
    right = np.cross(down, [0.3, 0, 1])
    right /= np.linalg.norm(right)
    planes = [(down, 1.4, 0), (np.cross(right, down), 4.0, 90), (right, 1.2, 90), (-down, 1.0, 180)]
    depths = np.stack([distance / (RAYS @ normal).clip(1e-9) for normal, distance, _ in planes])
    metres, angles = depths.min(axis=0), np.array([angle for *_, angle in planes])[depths.argmin(axis=0)]
    return metres, 140 - 100 * metres * (RAYS @ down), angles


@pytest.mark.parametrize(("pitch", "roll"), [(0, 0), (20, 0), (10, -12)])
def test_a_room_seen_by_a_tilted_camera(pitch, roll):
    metres, height, angle = room(pitch, roll)
    encoded = encode_hha(metres, CAMERA).astype(int)
    assert np.abs(encoded[..., 0] - 310 / metres).max() <= 0.5 + 1e-9
    assert np.abs(encoded[..., 1] - height).max() <= 2
    assert (np.abs(encoded[..., 2] - (angle + 38)) <= 1).mean() > 0.95  # The rest straddle an edge.


def test_normals_equal_a_least_squares_fit_in_each_window():
    random = np.random.default_rng(0)
    metres = 3 + 0.02 * random.standard_normal(ROWS.shape)
    measured = random.random(ROWS.shape) > 0.3
    # A clean floor and wall fix gravity; the noisy corner is what is checked.
    clean = (ROWS > 20) | (COLUMNS > 20)
    metres[clean] = (0.5 / RAYS[..., 1].clip(0.5 / 3))[clean]
    encoded = encode_hha(metres, CAMERA, measured)
    for row, column in [(0, 0), (0, 9), (7, 2), (10, 10), (15, 4)]:
        window = measured & (abs(ROWS - row) <= 3) & (abs(COLUMNS - column) <= 3)
        normal = np.linalg.lstsq(RAYS[window], 1 / metres[window])[0]
        degrees = np.degrees(np.arccos(normal[1] / np.linalg.norm(normal)))
        assert abs(encoded[row, column, 2] - (degrees + 38)) <= 1


def test_a_lone_near_wall_keeps_the_cameras_own_down():
    encoded = encode_hha(np.full(ROWS.shape, 0.8), CAMERA)
    assert (encoded[..., 0] == 255).all() and (encoded[..., 2] == 128).all()
    assert np.abs(encoded[..., 1] - (130 - 80 * RAYS[..., 1])).max() <= 0.5 + 1e-9


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0.0, np.nan, np.inf])
@pytest.mark.parametrize("size", [(1, 1), (9, 14)])
def test_a_frame_with_no_depth(value, size):
    assert np.unique(encode_hha(np.full(size, value), CAMERA).reshape(-1, 3), axis=0).tolist() == [
        [255, 130, 218]
    ]
