"""Accuracy, invariance, speed and memory of nucleus detection: python -m benchmarks.nuclei --help"""

import argparse
import statistics
import time
from pathlib import Path

import cv2
import numpy as np
import pyvips
import simplejpeg
import tifffile
from PIL import Image
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from skimage import color, feature, filters, segmentation

from benchmarks.harness import SlideFactory, measure_command, print_header, print_row
from tests.quantification.drawn_ihc import draw_ihc
from tests.support import COMMAND
from wsi_stain.cohort.scoring import quantify_cohort, quantify_slide
from wsi_stain.common.csv_io import read_table
from wsi_stain.quantification.nucleus_tiling import detect_nuclei
from wsi_stain.quantification.scoring_input import prepare_real_stain
from wsi_stain.quantification.scoring_settings import ScoringSettings
from wsi_stain.readers.base import ArraySlide

MATCH_DISTANCE_PX = 8
SUBSETS = {  # The directory, the images by sorted index, and their pixel size.
    "tuning": ("bcdata", slice(0, None, 2), 0.448),
    "held-out": ("bcdata", slice(1, None, 2), 0.448),
    "shidc": ("shidc", slice(None), 0.47),
}


def list_images(data_directory, subset):
    directory, selection, _ = SUBSETS[subset]
    return sorted((data_directory / directory).glob("*.jpg"))[selection]


def measure_accuracy(arguments):
    """Compare default settings with the labels. A labelled lymphocyte counts as a negative nucleus."""
    print_header("Images", "Labels", "F1", "Precision", "Recall", "Class accuracy", "Error in % positive", "Bias")
    for subset in arguments.subsets:
        detection_count, label_count, agreements, errors = 0, 0, [], []
        for path in list_images(arguments.data, subset):
            rows = read_table(path.with_suffix(".csv"), ["x", "y", "class"])
            labels = np.array([(float(row["x"]), float(row["y"]), row["class"] == "positive") for row in rows])
            nuclei = quantify_slide(path, "Ki67", mpp=SUBSETS[subset][2], tissue=arguments.tissue).nuclei
            distances = cdist(np.column_stack([nuclei["x"], nuclei["y"]]), labels[:, :2])
            is_near = distances <= MATCH_DISTANCE_PX
            pairs = np.column_stack(linear_sum_assignment(np.where(is_near, distances, 1e6)))
            pairs = pairs[is_near[*pairs.T]]
            agreements += ((nuclei["intensity"][pairs[:, 0]] > 0) == labels[pairs[:, 1], 2]).tolist()
            errors.append(100 * (np.mean(nuclei["intensity"] > 0) - labels[:, 2].mean()))
            detection_count, label_count = detection_count + len(nuclei), label_count + len(labels)
        match_count = len(agreements)
        f1 = 2 * match_count / (detection_count + label_count)
        fractions = (f1, match_count / detection_count, match_count / label_count, np.mean(agreements))
        points = f"{np.abs(errors).mean():.2f}", f"{np.mean(errors):+.2f}"
        print_row(f"{subset}: {len(errors)}", label_count, *(f"{value:.3f}" for value in fractions), *points)


def create_mosaic(data_directory, images_per_side):
    """Return a square of real fields, each white-balanced to 240, because a slide has one background color."""
    fields = [np.asarray(Image.open(path)) for path in list_images(data_directory, "tuning")]
    fields = [cv2.transform(field, np.diag(240 / np.quantile(field[::4, ::4], 0.95, (0, 1)))) for field in fields]
    indices = np.resize(range(len(fields)), (images_per_side, images_per_side))
    return np.vstack([np.hstack([fields[index] for index in row]) for row in indices])


def measure_invariance(arguments):
    """Count the nuclei of a mosaic of real fields, shifted on the slide and saved at other magnifications."""
    mosaic, mpp = create_mosaic(arguments.data, arguments.images_per_side), SUBSETS["tuning"][2]
    counts = {}
    for x, y in [(65, 64), (67, 69), (70, 66), (365, 577), (64, 64)]:
        shifted = cv2.copyMakeBorder(mosaic, y, 64, x, 64, cv2.BORDER_CONSTANT, value=(240, 240, 240))
        counts[f"Shifted by {x - 64}, {y - 64} px"] = len(quantify_slide(shifted, "Ki67", mpp=mpp).nuclei)
    scoring_input = prepare_real_stain(None, ArraySlide(shifted), ScoringSettings(mpp=mpp))
    for tile_size in (200, 364, 700):
        nuclei = detect_nuclei(scoring_input, arguments.device, tile_size=tile_size).nuclei
        counts[f"Tiles of {tile_size} um"] = len(nuclei)
    with SlideFactory(None) as factory:
        for name, new_mpp in {"20x": mpp, "40x": mpp / 2, "0.25 um/px": 0.25}.items():
            image = pyvips.Image.new_from_array(shifted).resize(mpp / new_mpp)
            counts[f"{name} JPEG pyramid"] = len(
                quantify_slide(factory.save("copy.tif", image, new_mpp), "Ki67").nuclei
            )
    print_header("Copy", "Nuclei", "Change")
    for name, count in counts.items():
        print_row(name, count, f"{count / counts['Shifted by 0, 0 px'] - 1:+.2%}")


def count_with_scikit_image(path):
    """Return the nucleus and positive counts of the textbook pipeline, on tiles without a margin."""
    image, nucleus_count, positive_count = tifffile.imread(path), 0, 0
    for top in range(0, image.shape[0], 1024):
        for left in range(0, image.shape[1], 1024):
            stains = color.rgb2hed(image[top : top + 1024, left : left + 1024])
            smoothed = filters.gaussian(stains[..., 0] + stains[..., 2], 2)
            mask = smoothed > filters.threshold_otsu(smoothed)
            distance = ndimage.distance_transform_edt(mask)
            peaks = feature.peak_local_max(distance, min_distance=5)
            seeds = np.zeros(mask.shape, int)
            seeds[*peaks.T] = np.arange(1, len(peaks) + 1)
            labels = segmentation.watershed(-distance, seeds, mask=mask)
            dab = ndimage.mean(stains[..., 2], labels, np.arange(1, len(peaks) + 1))
            nucleus_count, positive_count = nucleus_count + len(peaks), positive_count + int((dab > 0.05).sum())
    return nucleus_count, positive_count


def measure_speed(arguments):
    """Time both pipelines in this process, after their imports, on one 20x slide that is all tissue."""
    with SlideFactory(None) as factory:
        image = pyvips.Image.new_from_array(create_mosaic(arguments.data, arguments.images_per_side))
        path, output = factory.save("slide.tif", image, arguments.mpp), factory.directory / "scores"
        pipelines = {
            "wsi-stain quantify, with all files": lambda: quantify_cohort(
                path, output, "Ki67", overwrite=True, device=arguments.device
            ).rows[0]["nucleus_count"],
            "scikit-image": lambda: count_with_scikit_image(path)[0],
        }
        print_header(f"{image.width} x {image.height} px", "Nuclei", "Median time", "Runs")
        for name, count_nuclei in pipelines.items():
            durations = []
            for _ in range(arguments.repeats):
                start_time = time.perf_counter()
                count = count_nuclei()
                durations.append(time.perf_counter() - start_time)
            print_row(name, count, f"{statistics.median(durations):.2f} s", np.round(durations, 2).tolist())


def measure_memory(arguments):
    """Run the command on a slide of densely packed nuclei, at 1 um/px so that it takes little time to write."""
    field = draw_ihc((256, 256), 1, spacing_um=8, border_um=0)
    side = 256 * int(np.ceil(np.sqrt(arguments.nuclei / len(field.centers))))
    tile = simplejpeg.encode_jpeg(field.pixels, 90, colorsubsampling="420")
    layout = {"tile": (256, 256), "compression": "jpeg", "dtype": np.uint8, "resolutionunit": "CENTIMETER"}
    with SlideFactory(None) as factory:
        path, output = factory.directory / "dense.tif", factory.directory / "scores"
        tiles = (tile for _ in range((side // 256) ** 2))
        tifffile.imwrite(path, tiles, shape=(side, side, 3), resolution=(1e4, 1e4), **layout)
        cost = measure_command(COMMAND, "quantify", path, "--marker", "Ki67", "-o", output)
        print_header("Slide", "Nuclei", "Time", "Peak memory")
        print_row(f"{side} x {side} px", read_table(output / "scores.csv", ["nucleus_count"])[0]["nucleus_count"], cost)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    measurements = {"accuracy": measure_accuracy, "invariance": measure_invariance}
    measurements |= {"speed": measure_speed, "memory": measure_memory}
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("--data", type=Path, help="has bcdata/ and shidc/, each with NAME.jpg and NAME.csv (x,y,class)")
    parser.add_argument("--subsets", nargs="+", choices=SUBSETS, default=list(SUBSETS))
    parser.add_argument("--tissue", default="auto")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--images-per-side", type=int, default=16)
    parser.add_argument("--mpp", type=float, default=SUBSETS["tuning"][2])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--nuclei", type=int, default=5_100_000)
    arguments = parser.parse_args()
    if arguments.measurement != "memory" and not arguments.data:
        parser.error(f"{arguments.measurement} needs --data")
    measurements[arguments.measurement](arguments)


if __name__ == "__main__":
    main()
