"""The comparison of a slide's colors with a model's training distribution, and the decision to correct them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..common.array_types import RGBImage
from ..common.stain_profile import StainProfile, Vector
from ..imaging.normalization import (
    GAIN_RANGE,
    ColorTransform,
    apply_color_transform,
    create_color_transform,
    estimate_stain_profile,
    round_vector,
)
from ..models.card import TrainingDistribution
from ..outputs.metadata import ColorStatus

PATCH_SIZE = 128
MAX_PATCH_COUNT = 64

# A slide is in range if it is within all three tolerances of one training image.
INTENSITY_TOLERANCE = 0.12
"""Of the mean logarithm of the channels' intensity ratios."""
BALANCE_TOLERANCE = 0.12
"""Of the spread of those logarithms."""
BACKGROUND_TOLERANCE = 0.08
"""Of each channel's background density."""
MATCH_WEIGHT = 10
"""For the target of "auto", each tolerance that a training image meets multiplies its weight by this."""

MAX_GAIN_RATIO = 2.8
MAX_STAIN_ANGLE_DEGREES = 25


class ColorAssessment(NamedTuple):
    """The result of `assess_colors`."""

    status: ColorStatus
    transform: ColorTransform | None = None
    """None if the slide is left unchanged."""
    shift: float = 0.0
    """The mean absolute change of the sampled tissue, in gray levels."""
    reason: str = ""
    """Why the colors are beyond correction, or were not checked."""

    def format_note(self) -> str:
        """Return the message for the user, which is empty for a slide in range."""
        change = f"by {self.shift:.0f} gray levels on average"
        match self.status:
            case "corrected":
                return f"The colors were corrected toward the training data, {change}."
            case "out of range":
                return 'The colors are outside the training range, and were not corrected. Use `normalize="always"`.'
            case "beyond correction":
                action = f"They were changed {change}, but the" if self.transform else "The"
                return f"The colors are beyond correction: {self.reason}. {action} prediction is unreliable."
            case "not checked":
                return f"The colors were not checked: {self.reason}."
        return ""


def assess_colors(patches: NDArray[np.uint8], distribution: TrainingDistribution, mode: str) -> ColorAssessment:
    """Compare a slide with the training images, and return its transform.

    Args:
        patches: Tissue without ink, at the model's pixel size, with shape (count, height, width, 3).
        distribution: The model's training distribution.
        mode: "auto", "always" or "off".
    """
    if not (profile := estimate_stain_profile(patches)):
        return ColorAssessment("not checked", reason="there is too little stained tissue")
    matches = np.array([_compare_profiles(profile, reference) for reference in distribution.profiles])
    is_in_range = matches.all(1).any()
    if is_in_range and mode != "always":
        return ColorAssessment("in range")
    # The weights keep what is already in range: a dark slide with a yellow background loses only the tint.
    weights = 1 if mode == "always" else MATCH_WEIGHT ** matches.sum(1)
    transform = create_color_transform(profile, *_compute_target(distribution.profiles, weights))
    reason = "" if is_in_range else _find_uncorrectable_cause(profile, transform, distribution)
    if mode == "off":
        return ColorAssessment("beyond correction" if reason else "out of range", reason=reason)
    pixels = patches.reshape(-1, *patches.shape[2:])
    shift = np.abs(apply_color_transform(pixels, transform).astype(np.int16) - pixels).mean()
    return ColorAssessment("beyond correction" if reason else "corrected", transform, round(float(shift), 1), reason)


def normalize_image(image: RGBImage, distribution: TrainingDistribution | None, mode: str) -> RGBImage:
    """Return a tissue `image` (height, width, 3) at the model's pixel size as the model should receive it.

    The result is `image` itself if it needs no correction, `mode` is "off" or `distribution` is None.
    """
    if not distribution:
        return image
    mode = distribution.resolve_normalize_mode(mode, image.shape[:2])
    transform = mode != "off" and assess_colors(sample_patches(image), distribution, mode).transform
    return apply_color_transform(image, transform) if transform else image


def sample_patches(image: RGBImage) -> NDArray[np.uint8]:
    """Return up to `MAX_PATCH_COUNT` patches of `image`, with shape (count, height, width, 3)."""
    height, width = np.minimum(image.shape[:2], PATCH_SIZE)
    corners = select_patch_corners(np.ones((image.shape[0] // height, image.shape[1] // width), bool))
    return np.stack([image[y : y + height, x : x + width] for x, y in corners])


def select_patch_corners(is_candidate: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return the pixel (x, y) of up to `MAX_PATCH_COUNT` cells that are spread over a grid of candidate patches."""
    corners = np.argwhere(is_candidate)[:, ::-1] * PATCH_SIZE
    if len(corners) <= MAX_PATCH_COUNT:
        return corners
    # One patch per stratum, at a golden-ratio offset: a constant step could select a single column.
    strata = np.arange(MAX_PATCH_COUNT)
    return corners[np.unique(((strata + strata * 0.618034 % 1) * len(corners) / MAX_PATCH_COUNT).astype(int))]


def _compare_profiles(profile: StainProfile, reference: StainProfile) -> tuple[np.bool_, ...]:
    """Return whether the intensity, the balance and the background are within their tolerances."""
    log_ratios = np.log(np.divide(profile.intensity, reference.intensity))
    return (
        abs(log_ratios.mean()) <= INTENSITY_TOLERANCE,
        np.ptp(log_ratios) <= BALANCE_TOLERANCE,
        np.abs(np.subtract(profile.background, reference.background)).max() <= BACKGROUND_TOLERANCE,
    )


def _compute_target(profiles: tuple[StainProfile, ...], weights: int | NDArray[np.int64]) -> tuple[Vector, Vector]:
    """Return the medians of `profiles` with integer `weights`: a gray background, and the intensity."""
    rows = np.repeat([(profile.background, profile.intensity) for profile in profiles], weights, axis=0)
    gray = float(np.median(rows[:, 0]))
    return (gray, gray, gray), round_vector(np.median(rows[:, 1], 0))


def _find_uncorrectable_cause(
    profile: StainProfile, transform: ColorTransform, distribution: TrainingDistribution
) -> str:
    gain = np.array(transform.gain)
    if gain.max() >= GAIN_RANGE[1]:
        return f"one channel has under 1/{GAIN_RANGE[1]:g} of the training density"
    if gain.min() <= GAIN_RANGE[0]:
        return f"one channel has over {1 / GAIN_RANGE[0]:g} times the training density"
    nuclear, stromal = vectors = gain * [profile.nuclear_vector, profile.stromal_vector]
    # In H&E, nuclei absorb more red relative to blue than stroma does. No gain can change that order.
    if profile.intensity[0] < profile.intensity[2] and nuclear[0] * stromal[2] < nuclear[2] * stromal[0]:
        return "the nuclei are redder than the stroma, as if the red and blue channels were swapped"
    if (ratio := gain.max() / gain.min()) > MAX_GAIN_RATIO:
        return f"the channels are unbalanced by a factor of {ratio:.1f}, as if they were swapped"
    references = np.array([(reference.nuclear_vector, reference.stromal_vector) for reference in distribution.profiles])
    cosines = (references * vectors).sum(-1).max(0) / np.linalg.norm(vectors, axis=1)
    if (angle := np.degrees(np.arccos(cosines.min().clip(-1, 1)))) > MAX_STAIN_ANGLE_DEGREES:
        return f"a stain vector remains {angle:.0f} degrees from those of the training images"
    return ""
