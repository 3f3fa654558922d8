import json

import cv2
import numpy as np
import pytest
import shapely
import torch
from wsi_stain_trainer.nuclei.synthesis import synthesize_field

from tests.quantification.drawn_ihc import draw_ihc
from tests.support import create_section_image
from wsi_stain.cohort.scoring import quantify_slide
from wsi_stain.errors import InputError, NoTissueError, OptionError
from wsi_stain.quantification.nucleus_tiling import detect_nuclei
from wsi_stain.quantification.scoring_input import prepare_real_stain
from wsi_stain.quantification.scoring_settings import ScoringSettings
from wsi_stain.readers.base import ArraySlide


@pytest.fixture(scope="module")
def drawn():
    return draw_ihc()


@pytest.fixture(scope="module")
def wide():
    """An image of two detection tiles."""
    return draw_ihc((700, 120))


@pytest.fixture(scope="module")
def dense_input():
    """Nuclei that overlap or are barely visible, so that many are near the detection threshold."""
    pixels = np.vstack([np.hstack([synthesize_field(seed + offset).pixels for offset in (0, 1)]) for seed in (0, 2)])
    return prepare_real_stain(None, ArraySlide(pixels), ScoringSettings(mpp=1, tissue="all"))


@pytest.mark.parametrize("mpp", [0.17, 0.25, 0.37, 0.5, 0.65, 1.0])
def test_each_nucleus_is_found_and_classified_at_any_pixel_size(mpp):
    image = draw_ihc((180, 150), mpp)
    nuclei = quantify_slide(image.pixels, "Ki67", mpp=mpp).nuclei
    indices = image.match_nuclei(nuclei, 2 / mpp)
    assert len(indices) == len(image.centers)
    assert np.array_equal(nuclei["intensity"] > 0, image.dab[indices] > 0)
    assert np.abs((np.column_stack([nuclei["x"], nuclei["y"]]) - image.centers[indices]).mean(0)).max() * mpp < 0.4


@pytest.mark.parametrize(
    "appearance",
    [
        {"background": (240, 232, 185)},
        {"background": (185, 180, 182)},
        {"hematoxylin": (0.62, 0.62, 0.48)},
        {"dab_levels": (0, 0.22, 0.22, 0.22)},
        {"counterstain_levels": (0.2, 0.2, 1.5), "cytoplasm": 0.02},
        {"spacing_um": 30},
    ],
    ids=["yellow lamp", "dim lamp", "gray counterstain", "weak DAB", "pale beside dark nuclei", "large nuclei"],
)
def test_percent_positive_does_not_depend_on_the_laboratory(appearance):
    image = draw_ihc(**appearance)
    scores = quantify_slide(image.pixels, "Ki67", mpp=0.5).record.total.scores
    assert (scores.nucleus_count, scores.positive_count) == (len(image.dab), np.count_nonzero(image.dab))


@pytest.mark.parametrize("background", [(240, 232, 175), (150, 145, 147)])
def test_dab_area_does_not_depend_on_the_lamp(drawn, background):
    expected, actual = (
        quantify_slide(image.pixels, "HER2", mpp=0.5, tissue="all").record.total.positive_area_percent
        for image in (drawn, draw_ihc(background=background))
    )
    assert actual == pytest.approx(expected, rel=0.03)


def test_nearly_unstained_bodies_are_not_nuclei():
    image = draw_ihc(dab_levels=(0,), counterstain_levels=(0.4, 0.05), cytoplasm=0)
    indices = image.match_nuclei(quantify_slide(image.pixels, "Ki67", mpp=0.5, tissue="all").nuclei)
    assert sorted(indices) == list(range(0, len(image.centers), 2))


@pytest.mark.parametrize("start", [80, 88, 96])
def test_straight_border_adds_no_nuclei(start):
    image = draw_ihc(dab_levels=(0.95,))
    pixels = np.full_like(image.pixels, 243)
    pixels[:, start:380] = image.pixels[:, start:380]
    nuclei = quantify_slide(pixels, "ER", mpp=0.5, tissue="all").nuclei
    assert len(image.match_nuclei(nuclei, 7)) > 60


def test_negative_slide_with_gray_counterstain_has_allred_score_zero():
    image = draw_ihc(dab_levels=(0,), hematoxylin=(0.62, 0.62, 0.48))
    assert quantify_slide(image.pixels, "ER", mpp=0.5).record.total.scores.allred_score == 0


@pytest.mark.parametrize(
    ("thresholds", "expected"), [((), (0, 1, 2, 3)), (0.5, (0, 0, 2, 3)), ((0.1, 0.2, 1.5), (0, 2, 2, 2))]
)
def test_intensity_follows_the_stated_thresholds(thresholds, expected):
    levels = (0, 0.38, 0.68, 1.0)
    image = draw_ihc(dab_levels=levels)
    record, nuclei, _ = quantify_slide(image.pixels, "ER", mpp=0.5, dab_thresholds=thresholds)
    drawn_dab = image.dab[image.match_nuclei(nuclei)]
    assert np.array_equal(nuclei["intensity"], np.take(expected, np.searchsorted(levels, drawn_dab)))
    assert np.array_equal(nuclei["intensity"], (nuclei["dab_od"][:, None] >= np.float32(record.dab_thresholds)).sum(1))
    assert np.abs(nuclei["dab_od"] - drawn_dab).mean() < 0.05


@pytest.mark.parametrize("tile_size", [52, 128, 200])
def test_detections_do_not_depend_on_the_tile_grid(dense_input, tile_size):
    thread_count = torch.get_num_threads()
    expected, actual = (detect_nuclei(dense_input, "cpu", tile_size=size).nuclei for size in (512, tile_size))
    assert len(expected) > 200
    np.testing.assert_allclose(np.unique(actual, axis=0), np.unique(expected, axis=0), atol=1e-3)
    assert torch.get_num_threads() == thread_count


@pytest.mark.gpu
def test_cuda_detections_match_the_cpu(dense_input):
    expected, actual = (detect_nuclei(dense_input, device, tile_size=128).nuclei for device in ("cpu", "cuda"))
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_roi_has_the_same_nuclei_and_classes_as_the_whole_slide():
    image = draw_ihc((700, 120), dab_levels=lambda x, _: np.where(x < 300, 0.25, 1.5))
    whole, part = (quantify_slide(image.pixels, "ER", mpp=0.5, roi=roi) for roi in (None, (0, 0, 500, 240)))
    assert np.array_equal(part.nuclei, whole.nuclei[whole.nuclei["x"] <= 500])
    assert (whole.record.scope, part.record.scope) == ("all tissue", "ROI")


def segment_dark_pixels(pixels):
    return cv2.connectedComponents((pixels[..., 0] < 160).view(np.uint8))[1]


def locate_dark_pixels(pixels):
    return cv2.connectedComponentsWithStats((pixels[..., 0] < 160).view(np.uint8))[3][1:] + 0.5


@pytest.mark.parametrize(
    ("detector", "detector_mpp"),
    [(segment_dark_pixels, 0.5), (locate_dark_pixels, 0.35), (lambda pixels: pixels[..., 0] < 160, 0.5)],
)
def test_custom_detector_counts_each_nucleus_once_across_tiles(wide, detector, detector_mpp):
    nuclei = quantify_slide(wide.pixels, "ER", mpp=0.5, detector=detector, detector_mpp=detector_mpp).nuclei
    indices = wide.match_nuclei(nuclei, 1.5)
    assert len(indices) == len(wide.centers)
    assert np.array_equal(nuclei["intensity"] > 0, wide.dab[indices] > 0)


def create_cell(x, y):
    """Return a QuPath cell whose nucleus is off center."""
    nucleus, cell = shapely.Point(x, y).buffer(5), shapely.Point(x + 7, y).buffer(13)
    geometries = {"geometry": cell.__geo_interface__, "nucleusGeometry": nucleus.__geo_interface__}
    return {"type": "Feature", "properties": {"objectType": "cell"}} | geometries


@pytest.mark.parametrize("file_name", ["cells.geojson", "list.json", "points.csv"])
def test_detections_file_is_classified_at_its_coordinates(wide, tmp_path, file_name):
    centers = wide.centers[::3].tolist()
    annotation = {"geometry": shapely.box(60, 60, 80, 80).__geo_interface__, "properties": {"objectType": "annotation"}}
    features = [annotation, *(create_cell(x, y) for x, y in centers)]
    contents = {
        "cells.geojson": json.dumps({"type": "FeatureCollection", "features": features}),
        "list.json": "\ufeff" + json.dumps(features),
        "points.csv": "X;Y\n" + "".join(f"{x:.2f};{y:.2f}\n".replace(".", ",") for x, y in centers),
    }
    (tmp_path / file_name).write_text(contents[file_name], encoding="utf-8")
    nuclei = quantify_slide(wide.pixels, "PR", mpp=0.5, detections=tmp_path / file_name).nuclei
    indices = wide.match_nuclei(nuclei, 0.1)
    assert sorted(indices) == list(range(0, len(wide.centers), 3))
    assert np.array_equal(nuclei["intensity"] > 0, wide.dab[indices] > 0)


@pytest.mark.parametrize("content", ["", "{", "[]", '[{"geometry": {"type": "Point", "coordinates": [9000, 9000]}}]'])
def test_unusable_detections_are_an_input_error(drawn, tmp_path, content):
    (tmp_path / "cells.geojson").write_text(content)
    with pytest.raises(InputError) as raised:
        quantify_slide(drawn.pixels, "ER", mpp=0.5, detections=tmp_path / "cells.geojson")
    assert raised.value.parameter == "detections"


@pytest.mark.parametrize(
    ("options", "error_type", "parameter"),
    [
        ({"marker": None}, OptionError, "marker"),
        ({"marker": "ER,PR"}, OptionError, "marker"),
        ({"mpp": None}, InputError, "mpp"),
        ({"mpp": 2}, InputError, "mpp"),
        ({"roi": (5000, 0, 10, 10)}, InputError, "roi"),
        ({"roi_class": "Tumor"}, OptionError, "roi_class"),
        ({"dab_thresholds": (0.6, 0.4, 0.2)}, OptionError, "dab_thresholds"),
        ({"dab_thresholds": (0.2, 0.4)}, OptionError, "dab_thresholds"),
        ({"detector": lambda pixels: (pixels, {})}, OptionError, "detector"),
        ({"detector": lambda pixels: pixels[..., 0] / 255}, OptionError, "detector"),
        ({"threshold": 0.2}, OptionError, "threshold"),
    ],
)
def test_invalid_request_names_its_parameter(drawn, options, error_type, parameter):
    with pytest.raises(error_type) as raised:
        quantify_slide(drawn.pixels, **{"marker": "ER", "mpp": 0.5} | options)
    assert raised.value.parameter == parameter


def test_he_is_refused():
    with pytest.raises(InputError) as raised:
        quantify_slide(create_section_image(600, 400), "ER", mpp=0.5)
    assert raised.value.parameter == "any_stain"


def test_blank_slide_has_no_tissue_and_no_nuclei():
    pixels = np.random.default_rng(0).normal(235, 2, (400, 400, 3)).astype(np.uint8)
    with pytest.raises(NoTissueError):
        quantify_slide(pixels, "ER", mpp=0.5)
    assert len(quantify_slide(pixels, "ER", mpp=0.5, tissue="all").nuclei) == 0
