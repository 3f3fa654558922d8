"""Nucleus centers and their mean stain amounts, in tensor operations that run on any device."""

import functools
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from ..common.array_types import Color, RGBImage
from ..imaging.optical_density import DAB, HEMATOXYLIN
from .nucleus_network import NucleusNetwork, compress_density

WEIGHTS_PATH = Path(__file__).with_name("nucleus_network.safetensors")
MIN_PROBABILITY, REFERENCE_RADIUS_UM, MAX_WEIGHTED_RADIUS_UM = 0.2, 3.5, 5.0
"""The threshold is inversely proportional to the radius: small, uncertain objects are usually fragments."""
MIN_STAIN_DENSITY = 0.04
"""Of both stains together. Anything paler is collagen or an erythrocyte."""
SUPPRESSION_RADIUS = 2
"""A center is the maximum of the heatmap within this many pixels along each axis."""
MEASURED_RADIUS_FRACTION = 0.8
"""Stain is averaged over this fraction of the radius, which excludes the blurred outline."""
SAMPLE_COUNT = 16


class NucleusDetector:
    """The bundled network and the stain measurement, for tiles of one slide at about 1 um/px."""

    def __init__(self, background_color: Color, device: torch.device) -> None:
        self._device, self._network = device, _load_network(device)
        self._background = torch.tensor(background_color, dtype=torch.float32, device=device).add(1).log10()
        self._unmixing = torch.tensor(np.linalg.pinv([HEMATOXYLIN, DAB]), dtype=torch.float32, device=device)
        # A golden-angle spiral covers the unit disk evenly.
        indices = np.arange(SAMPLE_COUNT)
        spiral = np.sqrt((indices + 0.5) / SAMPLE_COUNT) * np.exp(1j * indices * np.pi * (3 - np.sqrt(5)))
        self._disk = torch.tensor(np.column_stack([spiral.real, spiral.imag]), dtype=torch.float32, device=device)

    @torch.inference_mode()
    def measure_tile(self, pixels: RGBImage, circles: NDArray[np.floating] | None = None) -> NDArray[np.float32]:
        """Return one row per nucleus: x, y and radius in pixels, then the hematoxylin and DAB optical densities.

        Args:
            pixels: (height, width, 3), where 4 divides the height and the width.
            circles: (N, 3): x, y and radius of known nuclei. Default: detect them.
        """
        rows = torch.from_numpy(pixels).to(self._device).flatten(1).float().add_(1).log10_()
        # A CPU vectorizes along whole rows, but not along three channels.
        torch.sub(self._background.repeat(pixels.shape[1]), rows, out=rows)
        density = rows.view(1, *pixels.shape).permute(0, 3, 1, 2)
        found = self._detect_circles(density) if circles is None else density.new_tensor(circles)
        points = found[:, None, :2] + MEASURED_RADIUS_FRACTION * found[:, None, 2:] * self._disk
        grid = 2 * points / density.new_tensor(pixels.shape[1::-1]) - 1
        mean_density = functional.grid_sample(density, grid[None], align_corners=False)[0].mean(2).T
        nuclei = torch.cat([found, mean_density @ self._unmixing], dim=1).cpu().numpy()
        return nuclei[nuclei[:, 3:].clip(0).sum(1) >= MIN_STAIN_DENSITY] if circles is None else nuclei

    def _detect_circles(self, density: Tensor) -> Tensor:
        logits, log_radii = (output[0] for output in self._network(compress_density(density)))
        maxima = functional.pad(logits, (SUPPRESSION_RADIUS,) * 4, value=-torch.inf)
        for axis, size in enumerate(logits.shape):  # Ten times as fast as max_pool2d on a CPU.
            shifts = (maxima.narrow(axis, offset, size) for offset in range(2 * SUPPRESSION_RADIUS + 1))
            maxima = functools.reduce(torch.maximum, shifts)
        lowest_threshold = MIN_PROBABILITY * REFERENCE_RADIUS_UM / MAX_WEIGHTED_RADIUS_UM
        min_logit = float(np.log(lowest_threshold / (1 - lowest_threshold)))
        rows, columns = torch.nonzero(logits >= maxima.clamp_(min=min_logit), as_tuple=True)
        radii_um = log_radii[rows // 2, columns // 2].exp()
        is_nucleus = logits[rows, columns].sigmoid() * radii_um >= MIN_PROBABILITY * REFERENCE_RADIUS_UM
        return torch.stack([columns + 0.5, rows + 0.5, radii_um], dim=1)[is_nucleus]


@functools.cache
def _load_network(device: torch.device) -> NucleusNetwork:
    with torch.device("meta"):
        network = NucleusNetwork()
    network.load_state_dict(load_file(WEIGHTS_PATH), assign=True)
    return network.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
