"""IHC images with known nuclei. They share no code with the detector's training data."""

from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial import KDTree

from wsi_stain.imaging.optical_density import DAB, HEMATOXYLIN


class DrawnIhc(NamedTuple):
    pixels: np.ndarray
    centers: np.ndarray
    dab: np.ndarray

    def match_nuclei(self, nuclei, max_distance=4):
        """Return the index of the drawn nucleus at each detection, which must be a one-to-one match."""
        distances, indices = KDTree(self.centers).query(np.column_stack([nuclei["x"], nuclei["y"]]))
        assert distances.max() <= max_distance
        assert len(set(indices)) == len(indices)
        return indices


def draw_ihc(
    size_um=(240, 200),
    mpp=0.5,
    dab_levels=(0, 0, 0, 0.9),
    background=(243, 243, 243),
    hematoxylin=HEMATOXYLIN,
    spacing_um=13,
    border_um=24,
    counterstain_levels=(1,),
    cytoplasm=0.1,
):
    """Return a rectangle of tissue whose nuclei take `dab_levels` in turn, or from a function of x and y in um."""
    rng = np.random.default_rng(0)
    axes = (np.arange(border_um + spacing_um / 2, size - border_um - spacing_um / 3, spacing_um) for size in size_um)
    centers = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    centers = centers + rng.uniform(-0.12, 0.12, centers.shape) * spacing_um
    dab = dab_levels(*centers.T) if callable(dab_levels) else np.resize(dab_levels, len(centers))
    stains = np.zeros((round(size_um[1] / mpp), round(size_um[0] / mpp), 2), np.float32)
    border = round(border_um / mpp)
    stains[border : len(stains) - border, border : stains.shape[1] - border, 0] = cytoplasm
    stains = cv2.GaussianBlur(stains, (0, 0), 3 / mpp)  # A sharp corner would resemble a quarter of a nucleus.
    for center, level, counterstain in zip(centers, dab, np.resize(counterstain_levels, len(dab)), strict=True):
        radii = rng.uniform(0.22, 0.3, 2) * spacing_um
        box = tuple(center / mpp - 0.5), tuple(2 * radii / mpp), rng.uniform(0, 180)
        cv2.ellipse(stains, box, (counterstain * rng.uniform(0.4, 0.6), float(level)), -1)
    density = cv2.GaussianBlur(stains, (0, 0), 0.3 / mpp) @ np.array([hematoxylin, DAB], np.float32)
    pixels = np.float32(background) * 10**-density + rng.standard_normal(density.shape, np.float32)
    return DrawnIhc(pixels.round().clip(0, 255).astype(np.uint8), centers / mpp, dab)
