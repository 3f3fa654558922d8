"""Random IHC fields with known nuclei. No real image contributes to them.

Stain amounts are painted as optical densities at 0.5 um/px, imaged by a random microscope, and halved in size.
The ranges are wider than those of real slides, so that a real slide is one more sample (domain randomization).
"""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

CANVAS_SIZE = 320
"""In pixels of 0.5 um, as are all lengths in this module unless their name has a unit."""
MAX_RADIUS = 20

type Plane = NDArray[np.float32]


class SyntheticField(NamedTuple):
    """One training sample at 1 um/px."""

    pixels: NDArray[np.uint8]
    """RGB on a background of about 240, (160, 160, 3)."""
    heatmap: NDArray[np.float16]
    """A Gaussian of height 1 at each round or oval nucleus, (160, 160)."""
    radius_um: NDArray[np.float16]
    """The radius of the nucleus that determines the heatmap, (160, 160)."""


class _NucleusStyle(NamedTuple):
    hematoxylin: float
    positive_fraction: float
    interior_density: float  # Relative to the nuclear membrane. Vesicular nuclei have a low value.
    is_target: bool


def synthesize_field(seed: int) -> SyntheticField:
    """Return the field that `seed` determines."""
    canvas = _Canvas(np.random.default_rng(seed))
    canvas.draw_tissue()
    canvas.draw_epithelial_nuclei()
    canvas.draw_stromal_nuclei()
    canvas.draw_pale_bodies()
    canvas.draw_debris()
    return SyntheticField(canvas.render_image(), canvas.heatmap.astype(np.float16), canvas.radius_um.astype(np.float16))


def _get_window(x: float, y: float, radius: float) -> tuple[slice, ...]:
    return tuple(slice(max(0, int(center - radius)), int(center + radius + 1)) for center in (y, x))


def _blur_plane(plane: Plane, sigma: float) -> Plane:
    return cv2.GaussianBlur(plane, (0, 0), sigma)


class _Canvas:
    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        shape = CANVAS_SIZE, CANVAS_SIZE
        self.hematoxylin, self.dab, self.nuclear_hematoxylin, self.nuclear_dab, self.nuclear_mask = np.zeros(
            (5, *shape), np.float32
        )
        self.artifact, self.unstained = np.zeros((2, *shape), np.float32)
        self.heatmap, self.radius_um = np.zeros((2, CANVAS_SIZE // 2, CANVAS_SIZE // 2), np.float32)
        self.y, self.x = np.indices(shape, np.float32)
        # Ellipses in warped coordinates have irregular outlines.
        roughness, bending = rng.uniform(0.2, 1.4), rng.uniform(0, 2.5)
        self.warped_x, self.warped_y = (
            axis + roughness * self._sample_noise(8) + bending * self._sample_noise(20) for axis in (self.x, self.y)
        )
        self.chromatin = self._sample_noise(rng.uniform(1.5, 3)) + rng.uniform(0, 1) * self._sample_noise(5)
        self.unevenness = self._sample_noise(rng.uniform(6, 14))
        self.granules = np.maximum(self._sample_noise(rng.uniform(2.5, 6)), 0) ** 1.5

        self.counterstain = self._sample_log_uniform(0.08, 0.65)
        self.max_dab = self._sample_log_uniform(0.4, 4.5)
        self.dab_spread = rng.uniform(0.25, 1.3)
        self.positive_fraction = rng.choice([0, rng.uniform(0.03, 0.5), rng.uniform(0.5, 1)], p=[0.08, 0.62, 0.3])
        self.texture_strength, self.membrane_strength = rng.uniform(0.04, 0.3), rng.uniform(0, 0.6)
        self.density_spread = rng.uniform(0.12, 0.45)

        self.tissue = self._sample_noise(rng.uniform(30, 120)) + 0.15 * self._sample_noise(10) < rng.uniform(0, 4)
        nests = self._sample_noise(self._sample_log_uniform(25, 160)) > rng.uniform(-1.8, 2)
        self.epithelium = nests & self.tissue
        self.is_imaged = self._sample_imaged_area()
        self.fiber_angle = rng.uniform(0, np.pi)
        self.clearance = np.full(shape, np.inf, np.float32)  # The distance to the nearest circle's outline.

    def draw_tissue(self) -> None:
        """Paint cytoplasm and fibrous stroma."""
        rng = self.rng
        epithelium = _blur_plane(self.epithelium.astype(np.float32), rng.uniform(1, 4))
        stroma = _blur_plane((self.tissue & ~self.epithelium).astype(np.float32), rng.uniform(0.7, 3))
        # Ridges of a noise field resemble cell membranes, and vacuoles between them.
        membranes = np.exp(-((self._sample_noise(rng.uniform(7, 18)) / 0.25) ** 2))
        cytoplasm = np.exp(
            rng.uniform(0.05, 0.35) * self._sample_noise(rng.uniform(2, 7)) + 0.2 * self._sample_noise(35)
        ) * (1 + rng.uniform(-0.5, 0.8) * membranes)
        fibers = np.exp(rng.uniform(0.1, 0.6) * self._sample_fibers() + rng.uniform(0, 0.4) * self._sample_noise(14))
        if rng.random() < 0.3:  # Loose stroma and fat are a mesh of thin strands.
            strands = np.exp(-((self._sample_noise(self._sample_log_uniform(7, 50)) / rng.uniform(0.08, 0.3)) ** 2))
            fibers *= rng.uniform(0, 0.7) + rng.uniform(0.7, 2) * strands * np.exp(0.5 * self._sample_noise(12))
        elif rng.random() < 0.75:  # Clefts divide collagen into bundles, some of the size of a nucleus.
            bundles = self._sample_noise(rng.uniform(9, 26)) + rng.uniform(0.1, 1) * self._sample_fibers()
            clefts = np.exp(-((bundles / rng.uniform(0.15, 0.6)) ** 2))
            gaps = 1 / (1 + np.exp(5 * (bundles + rng.uniform(0, 2.5))))
            fibers = fibers**0.6 * (1 - rng.uniform(0.6, 1) * np.maximum(clefts, gaps))
        cytoplasm, fibers = cytoplasm * epithelium, fibers * stroma
        self.hematoxylin += self.counterstain * (rng.uniform(0.04, 0.5) * cytoplasm + 0.5 * rng.random() ** 2 * fibers)
        granularity = np.exp(rng.uniform(0, 0.3) * (self.chromatin + self._sample_noise(16)))
        self.dab += self.max_dab * self.positive_fraction**2 * rng.uniform(0, 0.6) ** 2 * cytoplasm * granularity
        self.dab += self._sample_log_uniform(0.003, 0.12) * (rng.random() * cytoplasm + rng.random() * fibers)
        mottling = np.exp(rng.uniform(0, 0.6) * self._sample_noise(self._sample_log_uniform(6, 22)))
        self.unstained += self._sample_log_uniform(0.01, 0.09) * (cytoplasm + fibers) * mottling

    def draw_epithelial_nuclei(self) -> None:
        """Paint round and oval nuclei, which are the targets, and faint caps of nuclei outside the section."""
        rng = self.rng
        candidate_count = int(self._sample_log_uniform(200, 6000))
        radii = self._sample_log_uniform(5.5, 14) * rng.lognormal(0, rng.uniform(0.08, 0.3), candidate_count)
        spacing, max_aspect = self._sample_log_uniform(0.6, 1.45), rng.uniform(1.4, 2.6)
        style = _NucleusStyle(self.counterstain, self.positive_fraction, rng.uniform(0.35, 1.1), True)
        angle_spread = self._sample_log_uniform(0.3, 5)
        # A few cells lie singly in the stroma.
        allowed = self.epithelium | (self.tissue & (rng.random(self.tissue.shape) < rng.uniform(0, 0.04)))
        for x, y, radius in self._sample_circles(radii.clip(4, MAX_RADIUS), spacing, allowed):
            angle = self.fiber_angle + rng.normal(0, angle_spread)
            if rng.random() < 0.04:
                cap = style._replace(hematoxylin=0.2 * self.counterstain, positive_fraction=0, is_target=False)
                self._draw_nucleus(x, y, 0.7 * radius, rng.uniform(1, 2), angle, cap)
            else:
                self._draw_nucleus(x, y, radius, rng.uniform(1, max_aspect), angle, style)

    def draw_stromal_nuclei(self) -> None:
        """Paint lymphocytes, which are targets, and spindle-shaped nuclei, which are not."""
        rng = self.rng
        stroma = self.tissue & (~self.epithelium | (rng.random(self.tissue.shape) < 0.1))
        density = min(0.9, self.counterstain * self._sample_log_uniform(0.9, 4))
        spindle = _NucleusStyle(density, 0.3 * rng.random() ** 2 * self.positive_fraction, 1, False)
        angle_spread = self._sample_log_uniform(0.15, 1.5)
        radii, spacing = rng.uniform(3, 8, int(self._sample_log_uniform(6, 200))), 1.0
        if rng.random() < 0.25:  # Crushed cells and vessel walls form dense clusters.
            radii, spacing = np.resize(radii, 1500), rng.uniform(0.5, 0.9)
            stroma &= self._sample_noise(rng.uniform(25, 90)) > rng.uniform(0.3, 1.3)
        for x, y, radius in self._sample_circles(radii, spacing, stroma):
            aspect = self._sample_log_uniform(2.4 if radius > 4.5 else 1.6, 6)
            self._draw_nucleus(x, y, radius, aspect, self.fiber_angle + rng.normal(0, angle_spread), spindle)
        lymphocyte = _NucleusStyle(density * rng.uniform(1, 1.4), 0.1 * self.positive_fraction, 1, True)
        radii = rng.uniform(3.8, 5.5, int(self._sample_log_uniform(1, 30 if rng.random() < 0.85 else 700)))
        for x, y, radius in self._sample_circles(radii, 0.95, stroma):
            self._draw_nucleus(x, y, radius, rng.uniform(1, 1.4), rng.uniform(0, np.pi), lymphocyte)

    def draw_pale_bodies(self) -> None:
        """Paint erythrocytes, cytoplasm and collagen that have the shape of a nucleus, but little hematoxylin."""
        rng = self.rng
        bodies = np.zeros_like(self.artifact)
        allowed = self.tissue if rng.random() < 0.6 else self.tissue & ~self.epithelium
        radii = rng.uniform(3, rng.uniform(5, 12), int(self._sample_log_uniform(5, 800)))
        for x, y, radius in self._sample_circles(radii, 0.7, allowed):
            diameters = 2 * radius, 2 * radius * rng.uniform(0.5, 1)
            cv2.ellipse(bodies, ((x, y), diameters, rng.uniform(0, 180)), rng.uniform(0.2, 1), cv2.FILLED)
        bodies = _blur_plane(bodies, self._sample_log_uniform(0.7, 3)) * np.exp(0.15 * self.chromatin)
        self.hematoxylin += rng.uniform(0, 0.3) * self.counterstain * bodies
        self.unstained += self._sample_log_uniform(0.02, 0.15) * bodies
        self.dab += rng.uniform(0, 0.25) ** 2 * bodies

    def draw_debris(self) -> None:
        """Paint ink or shadows, which are larger than any nucleus, and fragments, which are smaller."""
        rng = self.rng
        if rng.random() < 0.15:
            artifact = _blur_plane(
                (self._sample_noise(rng.uniform(50, 150)) > 1.5).astype(np.float32), rng.uniform(1, 8)
            )
            self.artifact += artifact * self._sample_log_uniform(0.1, 2)
        style = _NucleusStyle(self.counterstain, rng.random() * (self.positive_fraction > 0), 1, False)
        for x, y in rng.uniform(0, CANVAS_SIZE, (int(self._sample_log_uniform(1, 50)), 2)):
            self._draw_nucleus(x, y, rng.uniform(0.8, 2.8), rng.uniform(1, 2.5), rng.uniform(0, np.pi), style)

    def render_image(self) -> NDArray[np.uint8]:
        """Return the image of a microscope with random stain colors, flare, focus, noise and compression."""
        rng = self.rng
        outside = 1 - rng.uniform(0.2, 0.9) * self.nuclear_mask
        halo = _blur_plane(self.nuclear_mask, 2) * (1 - self.nuclear_mask)
        outside *= 1 - np.clip(rng.uniform(-2, 2), 0, None) * halo
        diffusion = rng.uniform(0, 0.25) * _blur_plane(self.nuclear_dab, rng.uniform(2, 6))
        dab = self.dab * outside + self.nuclear_dab + diffusion * np.exp(0.3 * self.chromatin)
        hematoxylin = self.hematoxylin * outside + self.nuclear_hematoxylin
        vectors = np.array(
            [
                [0.68, rng.uniform(0.4, 0.85), rng.uniform(0.05, 0.45)],
                [rng.uniform(0.12, 0.42), rng.uniform(0.48, 0.62), 0.78],
                rng.uniform(0.3, 1, 3),
                rng.uniform((0.5, 0.7, 0.7), (1, 1, 1.2)),  # Unstained tissue is gray or yellow.
            ]
        )
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        amounts = cv2.merge([hematoxylin, dab, self.artifact, self.unstained * outside])
        density = cv2.transform(amounts.clip(0), vectors.T)
        flare = self._sample_log_uniform(0.005, 0.12)
        light = _blur_plane(np.exp(-2.303 * density) * (1 - flare) + flare, self._sample_log_uniform(0.45, 2))
        if rng.random() < 0.4:
            light += rng.uniform(0, 1) * (light - _blur_plane(light, 1.5))
        # Cameras raise the contrast, which can make strong DAB black.
        light = (light.clip(0) ** rng.uniform(0.85, 1.4) - rng.uniform(-0.02, 0.06) * (1 - light)).clip(0)
        light = 240 * light + (rng.uniform(0.3, 3) * self._sample_noise(1.3))[..., None]
        pixels = light.clip(0, 255).astype(np.uint8)
        quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(55, 98))]
        pixels = cv2.imdecode(cv2.imencode(".jpg", pixels[..., ::-1], quality)[1], cv2.IMREAD_COLOR)[..., ::-1]
        pixels = np.where(self.is_imaged[..., None], pixels, np.uint8(240))
        return cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)

    def _draw_nucleus(
        self, x: float, y: float, radius: float, aspect: float, angle: float, style: _NucleusStyle
    ) -> None:
        rng = self.rng
        is_positive = rng.random() < style.positive_fraction
        radius = float(radius * (1 + 0.45 * rng.random() ** 2 if is_positive else 1))
        major, minor = radius * aspect**0.5, radius / aspect**0.5
        window = _get_window(x, y, major + 8)
        dx, dy = self.warped_x[window] - float(x), self.warped_y[window] - float(y)
        cosine, sine = float(np.cos(angle)), float(np.sin(angle))
        distance = np.hypot((dx * cosine + dy * sine) / major, (dy * cosine - dx * sine) / minor)
        depth = (1 - distance) * minor
        mask = (depth / self._sample_log_uniform(0.8, 3) + 0.5).clip(0, 1)
        membrane = np.exp(-(((depth - 0.7) / 1.3) ** 2))
        texture = np.exp(self.texture_strength * rng.uniform(0.5, 1.5) * self.chromatin[window])
        interior = min(1.1, style.interior_density * rng.uniform(0.75, 1.3))
        profile = (interior + (1 - interior + self.membrane_strength * 0.4) * membrane) * texture
        offset_x, offset_y = rng.normal(0, 0.25 * minor, 2).tolist()
        nucleolus = np.exp(-((dx - offset_x) ** 2 + (dy - offset_y) ** 2) / rng.uniform(1.5, 6))
        profile += max(0.0, rng.uniform(-1, 1.5)) * (1.2 - interior) * nucleolus
        hematoxylin = style.hematoxylin * max(0.55, rng.lognormal(0, self.density_spread))
        if is_positive:
            dab = max(0.1, self.max_dab * float(np.exp(-abs(rng.normal(0, self.dab_spread)))))
            granularity = rng.random() ** 2 * (1 if dab < 0.6 * self.max_dab else 0.6)
            pattern = (1 - granularity) * profile**0.6 + granularity * (self.granules[window] + 1.5 * nucleolus + 0.1)
            pattern *= np.exp(rng.uniform(0, 0.35) * self.unevenness[window])
            self.nuclear_dab[window] += dab * pattern * mask * (1 - 0.6 * self.nuclear_mask[window])
            hematoxylin *= rng.uniform(0.3, 1)
        self.nuclear_hematoxylin[window] += hematoxylin * profile * mask * (1 - 0.4 * self.nuclear_mask[window])
        if style.is_target or style.hematoxylin >= 0.5 * self.counterstain:
            np.maximum(self.nuclear_mask[window], mask, out=self.nuclear_mask[window])
        if style.is_target:
            row, column = min(int(y), CANVAS_SIZE - 1), min(int(x), CANVAS_SIZE - 1)
            center_x = x - (self.warped_x[row, column] - column) / 2
            center_y = y - (self.warped_y[row, column] - row) / 2
            if self.is_imaged[row, column]:
                self._draw_target((center_x - 0.5) / 2, (center_y - 0.5) / 2, radius / 2)

    def _draw_target(self, x_um: float, y_um: float, radius_um: float) -> None:
        sigma = 0.7 + 0.27 * radius_um
        rows, columns = (
            slice(max(0, int(center) - 9), min(CANVAS_SIZE // 2, int(center) + 11)) for center in (y_um, x_um)
        )
        peak = np.exp(-((self.x[rows, columns] - x_um) ** 2 + (self.y[rows, columns] - y_um) ** 2) / (2 * sigma**2))
        is_higher = peak > self.heatmap[rows, columns]
        self.heatmap[rows, columns][is_higher] = peak[is_higher]
        self.radius_um[rows, columns][is_higher] = radius_um

    def _sample_circles(
        self, radii: NDArray[np.float64], spacing: float, allowed: NDArray[np.bool]
    ) -> list[list[float]]:
        """Return x, y and radius of the circles that random sequential placement accepts."""
        centers = self.rng.uniform(0, CANVAS_SIZE, (len(radii), 2))
        is_allowed = allowed[centers[:, 1].astype(int), centers[:, 0].astype(int)]
        accepted = []
        for x, y, radius in np.column_stack([centers, radii])[is_allowed].tolist():
            if self.clearance[int(y), int(x)] > spacing * radius:
                window = _get_window(x, y, 2 * MAX_RADIUS)
                distance = np.hypot(self.x[window] - x, self.y[window] - y) - spacing * radius
                np.minimum(self.clearance[window], distance, out=self.clearance[window])
                accepted.append([x, y, radius])
        return accepted

    def _sample_imaged_area(self) -> NDArray[np.bool]:
        """Return the pixels inside the image or ROI. Its border cuts tissue into corners that resemble nuclei."""
        rng, is_imaged = self.rng, np.ones(self.x.shape, bool)
        if rng.random() < 0.4:
            first_angle = rng.choice([0, rng.uniform(0, np.pi)], p=[0.7, 0.3])
            for angle in first_angle + np.arange(4) * np.pi / 2:
                distance = (self.x - CANVAS_SIZE / 2) * np.cos(angle) + (self.y - CANVAS_SIZE / 2) * np.sin(angle)
                is_imaged &= distance < rng.uniform(0.2, 0.5) * CANVAS_SIZE
        return is_imaged

    def _sample_log_uniform(self, low: float, high: float) -> float:
        return float(low * (high / low) ** self.rng.random())

    def _sample_noise(self, wavelength: float) -> Plane:
        """Return smooth noise with a standard deviation of about 1."""
        size = int(CANVAS_SIZE / wavelength) + 2
        noise = self.rng.standard_normal((size, size), np.float32)
        return 1.15 * cv2.resize(noise, (CANVAS_SIZE, CANVAS_SIZE), interpolation=cv2.INTER_CUBIC)

    def _sample_fibers(self) -> Plane:
        """Return noise that is elongated along `fiber_angle`, in waves."""
        cosine, sine = float(np.cos(self.fiber_angle)), float(np.sin(self.fiber_angle))
        along = (self.x * cosine + self.y * sine) / self.rng.uniform(8, 40)
        across = self.y * cosine - self.x * sine + self.rng.uniform(1, 9) * self._sample_noise(45)
        noise = self.rng.standard_normal((128, 128), np.float32)
        return cv2.remap(noise, along, across / self.rng.uniform(2, 6), cv2.INTER_CUBIC, borderMode=cv2.BORDER_WRAP)
