"""Color normalization and input quality control, mostly with the demo model."""

import logging

import cv2
import msgspec
import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import create_section_image, get_max_difference, stain_to_array, write_slide
from wsi_stain import OptionError, load_model, stain_image, stain_slide
from wsi_stain.imaging.normalization import apply_color_transform
from wsi_stain.inference.normalization import assess_colors, normalize_image, sample_patches
from wsi_stain.inference.training_distribution import compute_training_distribution
from wsi_stain.inference.window_features import WindowScorer
from wsi_stain.models.bundled_distribution import add_published_distribution, read_mist_distribution
from wsi_stain.models.card import MIST
from wsi_stain.models.serialization import load_generator, save_model
from wsi_stain.outputs.metadata import read_arrays, read_metadata
from wsi_stain.sample import draw_sample

COLOR_SHIFTS = [
    ((0.5, 0.5, 0.5), (1, 1, 1)),
    ((1.7, 1.7, 1.7), (1, 1, 1)),
    ((1.35, 1, 0.65), (1, 1, 1)),
    ((0.65, 1, 1.35), (1, 1, 1)),
    ((1, 1, 1), (0.98, 0.95, 0.78)),
]


def shift_colors(image, gain, tint=1):
    table = 255 * np.multiply(tint, np.linspace(0, 1, 256)[:, None] ** gain)
    return cv2.LUT(image, table.round().astype(np.uint8).reshape(1, 256, 3))


def read_tiles(shared, split):
    return [np.array(Image.open(path).convert("RGB")) for path in sorted(shared.glob(f"data/MIST/*/*/{split}A/*"))]


def score_image(image, distribution):
    windows = torch.from_numpy(np.stack([image[y : y + 512, x : x + 512] for y in (0, 512) for x in (0, 512)]))
    return WindowScorer(distribution, torch.device("cpu"), False).score_windows(windows, None).movedim(1, 0).numpy()


@pytest.fixture(scope="module")
def demo_model():
    return load_model("demo")


@pytest.fixture(scope="module")
def val_tiles(shared):
    tiles = read_tiles(shared, "val")
    assert len(tiles) == 9
    return tiles


@pytest.fixture(scope="module")
def faded_section():
    return shift_colors(create_section_image(1100, 700), (0.6, 0.6, 0.7))


def test_bundled_distribution_is_that_of_the_training_split(shared):
    actual, expected = compute_training_distribution(read_tiles(shared, "train")), read_mist_distribution()
    assert len(actual.profiles) == 33
    profiles = (list(map(msgspec.structs.astuple, distribution.profiles)) for distribution in (actual, expected))
    np.testing.assert_allclose(*profiles, atol=2e-3)
    features = (np.hstack(msgspec.structs.astuple(distribution.appearance)) for distribution in (actual, expected))
    np.testing.assert_allclose(*features, atol=2e-3)
    assert actual.min_sharpness == pytest.approx(expected.min_sharpness, abs=1e-3)


def test_val_tiles_are_unchanged_and_not_flagged(val_tiles):
    distribution = read_mist_distribution()
    for tile in val_tiles:
        assert normalize_image(tile, distribution, "auto") is tile
        assert ((score_image(tile, distribution) > 1).mean((1, 2, 3)) < 0.05).all()


@pytest.mark.parametrize(("gain", "tint"), COLOR_SHIFTS)
def test_color_shift_is_corrected(val_tiles, gain, tint):
    distribution = read_mist_distribution()
    for tile in val_tiles[::2]:
        shifted = shift_colors(tile, gain, tint)
        assert assess_colors(sample_patches(shifted), distribution, "auto").status == "corrected"
        assert normalize_image(shifted, distribution, "off") is shifted
        images = (normalize_image(image, distribution, "always") for image in (tile, shifted))
        assert cv2.absdiff(*images).mean() < 4


@pytest.mark.parametrize(("gain", "tint"), COLOR_SHIFTS[2:])
def test_auto_keeps_an_intensity_that_is_in_range(val_tiles, gain, tint):
    dark_tile, distribution = val_tiles[0], read_mist_distribution()
    shifted = shift_colors(dark_tile, gain, tint)
    auto_error, always_error = (
        cv2.absdiff(normalize_image(shifted, distribution, mode), dark_tile).mean() for mode in ("auto", "always")
    )
    assert auto_error < always_error / 2


def test_stroma_stays_paler_than_tumor_on_another_slide(val_tiles, shared):
    stroma = np.array(Image.open(next(shared.glob("data/MIST/HER2/*/trainA/100M2004069_21_13.jpg"))))
    stroma, tumor = (normalize_image(x, read_mist_distribution(), "always") for x in (stroma, val_tiles[2]))
    assert stroma[..., 0].mean() > tumor[..., 0].mean() + 10


def test_swapped_channels_are_beyond_correction_and_blur_is_flagged(val_tiles):
    distribution = read_mist_distribution()
    for tile in val_tiles:
        for order in ([2, 1, 0], [0, 2, 1]):
            assert assess_colors(sample_patches(tile[..., order]), distribution, "auto").status == "beyond correction"
        assert (score_image(cv2.GaussianBlur(tile, (0, 0), 2), distribution)[0] > 1).mean() > 0.95


def test_output_locates_a_blurred_region(val_tiles, demo_model, tmp_path, caplog):
    image = val_tiles[2][:512].copy()
    image[:, 640:] = cv2.GaussianBlur(image, (0, 0), 3)[:, 640:]
    with caplog.at_level(logging.INFO, "wsi_stain"):
        output = stain_slide(
            write_slide(tmp_path / "in.tif", image), tmp_path / "out.tif", markers="ER", model=demo_model
        ).outputs["ER"]
    metadata, maps = read_metadata(output), read_arrays(output).quality_maps
    assert metadata.training_tissue == "breast"
    assert "breast" in caplog.text
    assert "38%" in caplog.text
    assert metadata.input_quality.out_of_focus_fraction == 3 / 8
    assert maps.level0_box[:2] == (0, 0)
    assert maps.level0_box.width == 128 * maps.scores["out_of_focus"].shape[1]
    assert np.array_equal(np.flatnonzero((maps.scores["out_of_focus"] > 1).any(0)), [5, 6, 7])


def test_model_receives_the_stored_transform_in_every_region(faded_section, demo_model, tmp_path):
    slide = write_slide(tmp_path / "in.tif", faded_section)
    complete = stain_to_array(slide, tmp_path, model=demo_model, tissue="all")
    quality = read_metadata(tmp_path / "stained.tif").input_quality
    assert quality.color_status == "corrected"
    assert quality.color_shift > 5
    region = stain_to_array(slide, tmp_path, model=demo_model, tissue="all", roi=(300, 200, 60, 50), crop=True)
    assert np.array_equal(region, complete[200:250, 300:360])
    corrected = apply_color_transform(faded_section, quality.color_transform)[:512, :512]
    expected = stain_image(corrected, markers="HER2", model=demo_model, mpp=0.5, normalize="off")
    assert get_max_difference(complete[:384, :384], expected[:384, :384]) <= 1


def test_resumed_run_has_the_same_pixels_and_quality(faded_section, demo_model, tmp_path):
    def interrupt_run(completed_count, total_count):
        if completed_count == total_count:
            raise KeyboardInterrupt

    slide = write_slide(tmp_path / "in.tif", np.vstack([faded_section[:, 300:812]] * 2))
    stain_to_array(slide, tmp_path / "reference", model=demo_model, tissue="all")
    with pytest.raises(KeyboardInterrupt):
        stain_to_array(slide, tmp_path, model=demo_model, tissue="all", progress=interrupt_run)
    assert list(tmp_path.glob("stained.tif.partial/*/checkpoint.npz"))
    stain_to_array(slide, tmp_path, model=demo_model, tissue="all", overwrite=False)
    assert read_arrays(tmp_path / "stained.tif").quality_maps
    assert (tmp_path / "stained.tif").read_bytes() == (tmp_path / "reference/stained.tif").read_bytes()


def test_identity_model_is_never_normalized(faded_section, tmp_path):
    slide = write_slide(tmp_path / "in.tif", faded_section)
    assert np.array_equal(stain_to_array(slide, tmp_path, tissue="all", normalize="always"), faded_section)
    assert read_metadata(tmp_path / "stained.tif").input_quality is None


def test_published_model_leaves_only_a_single_window_uncorrected(faded_section):
    distribution, window = add_published_distribution(MIST).training_distribution, faded_section[:512, 300:812]
    assert normalize_image(window, distribution, "auto") is window
    assert not np.array_equal(normalize_image(window, distribution, "always"), window)
    assert not np.array_equal(normalize_image(faded_section, distribution, "auto"), faded_section)


def test_model_without_distribution_works_and_can_be_given_one(tiny_model, tmp_path):
    training_images = [draw_sample()[700 + y : 1212 + y, 1000:2024] for y in (0, 300)]
    slide, model = write_slide(tmp_path / "in.tif", training_images[0][:, :512]), load_model(**tiny_model)
    stain_to_array(slide, tmp_path, model=model)
    assert read_metadata(tmp_path / "stained.tif").input_quality.color_status == "not checked"
    with pytest.raises(OptionError) as error:
        stain_to_array(slide, tmp_path, model=model, normalize="always")
    assert error.value.parameter == "normalize"

    distribution = compute_training_distribution(
        training_images, lambda window: model.predictor.predict_windows(window[None], [[0]]).class_tokens[0]
    )
    card, generator = load_generator(tiny_model["model"])
    save_model(
        tmp_path / "model.safetensors", msgspec.structs.replace(card, training_distribution=distribution), generator
    )
    model = load_model(tmp_path / "model.safetensors", encoder_weights=tiny_model["encoder_weights"])
    assert len(model.card.training_distribution.class_tokens.mean) == 32
    for gain, status, fraction in ((1, "in range", 0), (2.5, "out of range", 1)):
        write_slide(slide, shift_colors(training_images[0][:, :512], np.full(3, gain)))
        stain_to_array(slide, tmp_path, model=model, normalize="off")
        quality = read_metadata(tmp_path / "stained.tif").input_quality
        assert (quality.color_status, quality.out_of_distribution_fraction) == (status, fraction)


@pytest.mark.parametrize("size", [(1, 1), (3, 700), (40, 40), (600, 600)])
def test_blank_or_tiny_image_is_not_corrected(size):
    image = np.full((*size, 3), 240, np.uint8)
    assert compute_training_distribution([image]) is None
    assert normalize_image(image, read_mist_distribution(), "always") is image
