"""Color shifts of H&E tiles, and the models and pairs that the normalization and uncertainty benchmarks share."""

import argparse
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from PIL import Image
from wsi_stain_trainer.data.loading import load_dataset
from wsi_stain_trainer.metrics.dab import compute_dab_metrics

from wsi_stain import load_model
from wsi_stain.imaging.optical_density import HEMATOXYLIN

EOSIN = (0.072, 0.990, 0.105)


class Tile(NamedTuple):
    marker: str
    he: np.ndarray
    ihc: np.ndarray


def create_rotation(hematoxylin_degrees, eosin_degrees):
    """Return the optical density matrix that rotates each stain vector (out of, within) the plane of both."""
    normal = np.cross(HEMATOXYLIN, EOSIN) / np.linalg.norm(np.cross(HEMATOXYLIN, EOSIN))
    rotated = []
    for vector, degrees in ((HEMATOXYLIN, hematoxylin_degrees), (EOSIN, eosin_degrees)):
        axis = np.radians(degrees) @ np.array([np.cross(vector, normal), normal])
        rotated.append(cv2.Rodrigues(axis)[0] @ vector)
    return np.linalg.solve([HEMATOXYLIN, EOSIN, normal], [*rotated, normal])


COLOR_SHIFTS = {
    "Density x 0.5": (0.5 * np.eye(3), 0),
    "Density x 0.75": (0.75 * np.eye(3), 0),
    "Density x 1.3": (1.3 * np.eye(3), 0),
    "Density x 1.7": (1.7 * np.eye(3), 0),
    "Channels x (1.35, 1, 0.65)": (np.diag([1.35, 1, 0.65]), 0),
    "Channels x (0.65, 1, 1.35)": (np.diag([0.65, 1, 1.35]), 0),
    "Yellow background": (np.eye(3), (0.02, 0.05, 0.25)),
    "Density x 0.6, unbalanced and yellow": (0.6 * np.diag([1.2, 1, 0.8]), (0.02, 0.05, 0.25)),
    "Stain vectors rotated by 11 degrees": (create_rotation((10, 5), (-10, -5)), 0),
    "Stain vectors rotated by 15 degrees": (create_rotation((-15, 0), (15, 0)), 0),
}


def to_density(image):
    return -np.log((image + np.float32(1)) / 256)


def from_density(density):
    return (256 * np.exp(-density) - 1).round().clip(0, 255).astype(np.uint8)


def shift_colors(image, matrix, offset):
    return from_density(cv2.transform(to_density(image), np.column_stack([matrix.T, np.broadcast_to(offset, 3)])))


def create_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="pairs at the model's pixel size, such as MIST")
    parser.add_argument("--model", default="demo")
    parser.add_argument("--encoder-weights", type=Path)
    parser.add_argument("--precision", default="fp32")
    return parser


def load_benchmark_model(arguments):
    model = load_model(arguments.model, encoder_weights=arguments.encoder_weights, precision=arguments.precision)
    if not model.card.training_distribution:
        raise SystemExit(f"{arguments.model} has no training distribution.")
    return model


def read_tiles(data_path, split):
    pairs = [pair for pair in load_dataset(data_path, [], None)[0].pairs if pair.split == split]
    return [
        Tile(pair.marker, *(np.array(Image.open(path).convert("RGB")) for path in (pair.he_path, pair.ihc_path)))
        for pair in pairs
    ]


def predict_stain(model, windows, marker):
    """Return the stained `windows`, as uint8 (count, size, size, 3), and their class tokens."""
    prediction = model.predictor.predict_windows(
        np.stack(windows), [[model.card.get_label_index(marker)] * len(windows)]
    )
    return prediction.images[0].cpu(), prediction.class_tokens


def compare_with_ihc(generated, real_windows):
    """Return the paper's DAB metrics of each window."""
    real = torch.from_numpy(np.stack(real_windows))
    return compute_dab_metrics(generated.movedim(-1, 1) / 255, real.movedim(-1, 1) / 255)
