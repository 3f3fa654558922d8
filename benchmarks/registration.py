"""Accuracy, time and memory of `wsi-stain register`: python -m benchmarks.registration --help"""

import argparse
import functools
import itertools
import math
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pyvips
import simplejpeg
import tifffile

from benchmarks.harness import measure_command, print_header, print_row
from tests.support import BACKGROUND, COMMAND
from wsi_stain.geometry.box import ceil_div
from wsi_stain.models.card import MIST_MPP
from wsi_stain.outputs.registered import read_registered_arrays, read_registered_metadata
from wsi_stain.pipeline.registration import register_slides
from wsi_stain.registration.slide_transform import read_transform

LESION_MPP = 3.48
STAINS = ("HE", "CD31", "CC10", "Ki67", "proSPC")
MIST_SIZE, TIFF_TILE_SIZE = 1024, 256
MAX_OFFSET, MIN_PEAK_CORRELATION = 96, 0.12
WARP_AMPLITUDE_UM, WARP_WAVELENGTH_UM, WARP_DEGREES, TEAR_WIDTH_UM = 40, 4000, 37, 100


def read_image(path):
    return cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)


def create_rotation(size, degrees, is_mirrored=False):
    """Return the (2, 3) matrix that rotates an image of `size` into a canvas that just holds it, and that size."""
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    linear = np.array([[cosine, -sine], [sine, cosine]]) * (-1 if is_mirrored else 1, 1)
    canvas_size = np.ceil(np.abs(linear) @ size).astype(int)
    return np.column_stack([linear, canvas_size / 2 - linear @ size / 2]), canvas_size.tolist()


def measure_landmarks(data_directory, directory, is_rotated):
    """Print the rTRE of each pair: the median landmark distance, divided by the image diagonal."""
    print_header("Fixed", "Moving", "Rotation", "Mirrored", "rTRE", "Usable")
    random, errors = np.random.default_rng(0), []
    for index, (fixed, moving) in enumerate(itertools.combinations(STAINS, 2)):
        fixed_path, moving_path = (data_directory / f"lesion3_{name}.jpg" for name in (fixed, moving))
        expected, points = (
            np.loadtxt(p.with_suffix(".csv"), delimiter=",", skiprows=1) for p in (fixed_path, moving_path)
        )
        degrees, is_mirrored = (random.uniform(0, 360), index % 2 == 0) if is_rotated else (0, False)
        if is_rotated:
            image = cv2.imread(str(moving_path))
            matrix, size = create_rotation(image.shape[1::-1], degrees, is_mirrored)
            points = points @ matrix[:, :2].T + matrix[:, 2]
            matrix[:, 2] += matrix[:, :2].sum(axis=1) / 2 - 0.5  # OpenCV's origin is the first pixel's center.
            cv2.imwrite(
                str(moving_path := directory / "rotated.png"),
                cv2.warpAffine(image, matrix, size, borderValue=(255,) * 3),
            )
        result = register_slides(
            fixed_path, moving_path, directory / "pair", mpp=LESION_MPP, skip_image=True, overwrite=True
        )
        distances = np.linalg.norm(read_transform(result.transform).map_to_he(points) - expected, axis=1)
        errors.append(np.median(distances) / math.hypot(*read_image(fixed_path).shape[:2]))
        print_row(fixed, moving, f"{degrees:.0f}", is_mirrored, f"{errors[-1]:.4f}", f"{result.usable_fraction:.0%}")
    print(f"\nMedian {np.median(errors):.4f}, maximum {max(errors):.4f}")


def measure_small_pair(data_directory, directory):
    paths = (data_directory / f"lesion3_{name}.jpg" for name in STAINS[:2])
    options = "--mpp", LESION_MPP, "-o", directory / "pair", "--overwrite"
    print_header("Pair", "Time", "Memory")
    print_row("HE, CD31", measure_command(COMMAND, "register", *paths, *options, repeat_count=3))


def read_mist_pairs(data_directory):
    paths = sorted(data_directory.glob("*/TrainValAB/*A/*.jpg"))[:64]
    return [(read_image(path), read_image(path.parents[1] / f"{path.parent.name[:-1]}B" / path.name)) for path in paths]


def remove_offsets(pairs):
    """Crop each pair so that its two images coincide. A pair with no distinct correlation peak is dropped.

    The offset comes from plain cross-correlation of the red channels, which shares no code with `register`.
    """

    def filter_band(image):
        density = -np.log(image[..., 0] + np.float32(10))
        band = cv2.GaussianBlur(density, (0, 0), 5) - cv2.GaussianBlur(density, (0, 0), 40)
        return band / np.sqrt(cv2.GaussianBlur(band**2, (0, 0), 60) + 1e-3)

    center, size = (slice(MAX_OFFSET, -MAX_OFFSET),) * 2, MIST_SIZE - 2 * MAX_OFFSET
    cropped, offsets_um = [], []
    for he, ihc in pairs:
        correlations = cv2.matchTemplate(filter_band(ihc), filter_band(he)[center], cv2.TM_CCOEFF_NORMED)
        _, peak, _, (x, y) = cv2.minMaxLoc(correlations)
        if peak >= MIN_PEAK_CORRELATION:
            cropped.append((he[center], ihc[y : y + size, x : x + size]))
            offsets_um.append(MIST_MPP * math.hypot(x - MAX_OFFSET, y - MAX_OFFSET))
    print(f"{len(cropped)} of {len(pairs)} pairs have a peak, at a median offset of {np.median(offsets_um):.1f} um.")
    return cropped


class MistMosaic:
    """A grid of image pairs, each chosen and oriented at random."""

    def __init__(self, pairs, tile_count):
        self.pairs = pairs
        self.choices = np.random.default_rng(0).integers(4 * len(pairs), size=(tile_count, tile_count))
        self.read_tile = functools.cache(self._read_tile)

    def _read_tile(self, choice, is_ihc, downsample=1):
        if downsample > 1:
            return cv2.resize(
                self.read_tile(choice, is_ihc), (MIST_SIZE // downsample,) * 2, interpolation=cv2.INTER_AREA
            )
        return np.rot90(self.pairs[choice // 4][is_ihc], choice % 4)

    def create_image(self, is_ihc, downsample=1):
        return np.vstack(
            [np.hstack([self.read_tile(c, is_ihc, downsample) for c in row]) for row in self.choices.tolist()]
        )

    def write_large_slide(self, path, is_ihc, size):
        """Write the mosaic on a background of `size` pixels a side. The IHC is displaced by a tile."""
        offset = 2 if is_ihc else 1
        background = np.full((TIFF_TILE_SIZE, TIFF_TILE_SIZE, 3), BACKGROUND, np.uint8)

        def encode_tile(pixels):
            return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), 80, colorsubsampling="420")

        @functools.cache
        def get_tile(choice, downsample, y, x):
            if choice is None:
                return encode_tile(background)
            return encode_tile(self.read_tile(choice, is_ihc, downsample)[y:, x:][:TIFF_TILE_SIZE, :TIFF_TILE_SIZE])

        def iter_tiles(downsample):
            for y, x in itertools.product(range(0, size // downsample, TIFF_TILE_SIZE), repeat=2):
                (row, y), (column, x) = (divmod(value, MIST_SIZE // downsample) for value in (y, x))
                is_inside = offset <= min(row, column) and max(row, column) < offset + len(self.choices)
                choice = int(self.choices[row - offset, column - offset]) if is_inside else None
                yield get_tile(choice, downsample, y, x)

        layout = {
            "tile": (TIFF_TILE_SIZE,) * 2,
            "compression": "jpeg",
            "metadata": None,
            "resolutionunit": "CENTIMETER",
        }
        with tifffile.TiffWriter(path, bigtiff=True) as writer:
            for downsample in (1, 4):
                shape, resolution = (size // downsample,) * 2 + (3,), (1e4 / MIST_MPP / downsample,) * 2
                options = {"resolution": resolution, "subfiletype": int(downsample > 1)}
                writer.write(iter_tiles(downsample), shape=shape, dtype=np.uint8, **options, **layout)
            reduced, start = self.create_image(is_ihc, 16), offset * MIST_SIZE // 16
            padding = (start, size // 16 - start - len(reduced))
            writer.write(
                np.pad(reduced, (padding, padding, (0, 0)), constant_values=BACKGROUND), subfiletype=1, **layout
            )
        return path


def save_slide(path, pixels):
    image = pyvips.Image.new_from_array(pixels).copy(xres=1000 / MIST_MPP, yres=1000 / MIST_MPP, interpretation="srgb")
    image.tiffsave(
        str(path), pyramid=True, tile=True, tile_width=256, tile_height=256, compression="jpeg", Q=85, resunit="cm"
    )
    return path


def measure_known_warp(mosaic, directory):
    """Rotate, warp and tear the IHC mosaic. Return table cells that compare the transform with the warp."""
    he_path, ihc = save_slide(directory / "he.tif", mosaic.create_image(False)), mosaic.create_image(True)
    size = len(ihc)
    tear_rows, tear_columns = slice(size // 3, size // 3 + round(TEAR_WIDTH_UM / MIST_MPP)), slice(0, size // 2)
    ihc[tear_rows, tear_columns] = BACKGROUND
    matrix, (canvas_size, _) = create_rotation((size, size), WARP_DEGREES)

    def map_to_unwarped(points):
        points = (points - matrix[:, 2]) @ matrix[:, :2]
        phases = 2 * math.pi * MIST_MPP / WARP_WAVELENGTH_UM * points[..., ::-1] + (1, 2)
        return points + WARP_AMPLITUDE_UM / MIST_MPP * np.sin(phases)

    centers = 16 * (np.arange(ceil_div(canvas_size, 16)) + 0.5)
    positions = (map_to_unwarped(np.dstack(np.meshgrid(centers, centers))) - 0.5).astype(np.float32)
    warped = cv2.remap(
        ihc, cv2.resize(positions, None, fx=16, fy=16), None, cv2.INTER_LINEAR, borderValue=(BACKGROUND,) * 3
    )
    result = register_slides(he_path, save_slide(directory / "ihc.tif", warped), directory / "pair", overwrite=True)

    points = np.random.default_rng(0).uniform(0, canvas_size, (5000, 2))
    points = points[((map_to_unwarped(points) > 0) & (map_to_unwarped(points) < size)).all(axis=1)]
    errors = np.linalg.norm(read_transform(result.transform).map_to_he(points) - map_to_unwarped(points), axis=1)
    scale = read_registered_metadata(result.registered).mask_downsample
    tear = tuple(slice(round(part.start / scale), round(part.stop / scale)) for part in (tear_rows, tear_columns))
    masked_fraction = 1 - read_registered_arrays(result.registered).usable[tear].mean()
    percentiles = (f"{MIST_MPP * value:.1f} um" for value in np.percentile(errors, (50, 90)))
    return *percentiles, f"{masked_fraction:.0%}", f"{result.usable_fraction:.0%}"


def measure_scaling(data_directory, directory, tile_counts, size=50_000):
    print_header(f"Tissue on {size:,} x {size:,} pixels", "Time", "Memory")
    for tile_count in tile_counts:
        mosaic = MistMosaic(read_mist_pairs(data_directory), tile_count)
        paths = [mosaic.write_large_slide(directory / f"{is_ihc}.tif", is_ihc, size) for is_ihc in (False, True)]
        cost = measure_command(COMMAND, "register", *paths, "-o", directory / "large", "--overwrite")
        print_row(f"{(tile_count * MIST_SIZE * MIST_MPP / 1000) ** 2:.0f} mm2", cost)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=["landmarks", "rotated", "time", "warp", "scaling"])
    parser.add_argument("data", type=Path, help="the lung lesion's images and landmarks; MIST for warp and scaling")
    parser.add_argument("--tiles", type=int, nargs="+", default=[10], help="MIST tiles per side of a mosaic, up to 46")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        match arguments.measurement:
            case "landmarks" | "rotated":
                measure_landmarks(arguments.data, Path(name), arguments.measurement == "rotated")
            case "time":
                measure_small_pair(arguments.data, Path(name))
            case "warp":
                pairs = read_mist_pairs(arguments.data)
                mosaics = {"Offsets removed": remove_offsets(pairs), "As published": pairs}
                print_header("Pairs", "Median error", "90th percentile", "Tear masked", "Tissue usable")
                for title, tiles in mosaics.items():
                    print_row(title, *measure_known_warp(MistMosaic(tiles, arguments.tiles[0]), Path(name)))
            case "scaling":
                measure_scaling(arguments.data, Path(name), arguments.tiles)


if __name__ == "__main__":
    main()
