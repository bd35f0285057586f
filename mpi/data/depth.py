"""From an array of any depth to 8 bits. A thermal camera uses only a sliver of its 16."""

import numpy as np
from scipy.ndimage import median_filter

from mpi.errors import InputError

NO_DATA = -1e30
STUCK = np.array([0, 65_535, NO_DATA], np.float32)  # what a dead pixel reads


def to_bytes(array: np.ndarray) -> np.ndarray:
    if array.ndim < 2 or array.shape[2:] not in [(), (3,), (4,)] or not array.size:
        raise InputError(f"an image array is (H, W), (H, W, 3) or (H, W, 4), not {array.shape}")
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind in "bf" and 0 <= array.min() <= array.max() <= 1:
        return (255 * array).round().astype(np.uint8)
    if array.ndim > 2 and array.dtype.kind != "u":
        raise InputError("a colour image array is uint8, uint16 or floats from 0 to 1")
    if array.dtype.kind in "iu" and not (array % 257).any():  # 8 bits that were saved as 16
        return (array >> 8).astype(np.uint8)
    return stretch(np.where(np.isfinite(array), array, NO_DATA).astype(np.float32))


def stretch(x: np.ndarray) -> np.ndarray:
    """From the scene's darkest value to its brightest, whatever the sensor's defects."""
    # A median along each axis removes dead pixels and lines, and keeps a hot target of 2x2 px.
    smooth = median_filter(median_filter(x, 3, mode="mirror", axes=[0]), 3, mode="mirror", axes=[1])
    # Wider defects are stuck at a limit, or are a border that has the image's extreme value.
    edges = np.concatenate([smooth[0], smooth[-1], smooth[:, 0], smooth[:, -1]])
    scene = smooth[~np.isin(smooth, [*STUCK, *np.intersect1d(edges, [x.min(), x.max()])])]
    low, high = (scene.min(), scene.max()) if scene.size and np.ptp(scene) else (x.min(), x.max())
    sound = (x >= low - (high - low) / 4) & (x <= high + (high - low) / 4)
    low, high = x[sound].min(), x[sound].max()
    x = np.where(~sound & np.isin(x, STUCK), smooth, x).clip(low, high)
    return ((x - low) / (high - low or 1) * 255).round().astype(np.uint8)
