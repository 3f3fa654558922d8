"""The nuclei and all scores of one virtual or real IHC slide. Nothing here writes a file."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from ..common.concurrency import ProgressCallback
from ..common.markers import normalize_marker, parse_markers
from ..errors import InputError, OptionError
from ..outputs.metadata import DISCLAIMER, OutputMetadata, read_metadata
from ..outputs.registered import read_registered_metadata
from ..readers.factory import open_slide
from ..readers.fingerprint import compute_slide_fingerprint
from ..readers.sources import SlideSource
from ..version import __version__
from .aggregation import DabMetrics
from .classification import calibrate_stain
from .custom_detections import read_detections
from .export import serialize_metrics
from .nuclei import NUCLEUS_DTYPE, Nuclei, select_nuclei
from .results import SlideMeasurement, measure_output
from .score_records import ScoredArea, ScoreRecord, identify_virtual_stain
from .scores import MARKER_SYNONYMS, compute_scores, find_hotspots, has_nuclear_scores, identify_marker
from .scoring_input import (
    ScoringInput,
    prepare_real_stain,
    prepare_virtual_stain,
    was_stained_with_mask,
)
from .scoring_settings import ScoringSettings
from .white_balance import balance_white

BUNDLED_DETECTOR = "bundled-3"
"""Increment the number when the weights or the classification change, so that scores.csv tells them apart."""
MAX_MPP = 1.25
"""At a larger pixel size, touching nuclei merge."""


class SlideScores(NamedTuple):
    """The result for one slide and marker."""

    record: ScoreRecord
    nuclei: Nuclei
    """Sorted by y. Empty for HER2."""
    region_shapes: list[BaseGeometry]
    """The outlines of `record.regions`, in level-0 pixels."""


def score_slide(
    source: SlideSource, settings: ScoringSettings, marker: str | None = None, progress: ProgressCallback | None = None
) -> SlideScores:
    """Detect, classify and score the nuclei of one slide, and measure its DAB area.

    Args:
        source: An output of `stain` or `register`, or an IHC scan.
        settings: The tissue, regions, thresholds and detector.
        marker: Required unless the file states it.
        progress: Receives the number of finished tiles and their total.

    Raises:
        OptionError: `marker` is missing or contradicts the file.
        InputError: A file is unreadable or unsuitable. NoTissueError if there is nothing to score.
    """
    path = source if isinstance(source, Path) else None
    with open_slide(source) as slide:
        marker, metadata = resolve_marker(path, marker), read_metadata(path) if path else None
        if path and metadata:
            image = prepare_virtual_stain(path, slide, metadata, settings)
        else:
            image = prepare_real_stain(path, slide, settings)
        nuclei, thresholds = None, None
        if has_nuclear_scores(marker):
            nuclei, thresholds = _find_nuclei(image, settings, progress)
        if path and metadata and settings.roi is None and settings.tissue == "auto":
            measurement: SlideMeasurement = measure_output(path)  # The same values as in the report.
        else:
            measurement = _measure_area(image, marker, settings.device)

    def score_area(metrics: DabMetrics, shapes: list[BaseGeometry], **identity: Any) -> ScoredArea:
        subset = select_nuclei(nuclei, shapely.union_all(shapes)) if nuclei is not None and shapes else nuclei
        return _score_area(subset, marker, image.level0_mpp, metrics, **identity)

    class_shapes: dict[str, list[BaseGeometry]] = {}
    for region in image.regions:
        class_shapes.setdefault(region.label.casefold(), []).append(region.shape)
    record = ScoreRecord(
        marker=marker,
        stain="virtual" if metadata else "real",
        scope=_describe_scope(image, metadata, settings),
        total=score_area(measurement.metrics, [], kind="slide"),
        classes=[
            score_area(part.metrics, class_shapes[label.casefold()], kind="class", roi_class=label)
            for label, part in measurement.classes.items()
        ],
        regions=[
            score_area(part.metrics, [region.shape], kind="region", region=region.name, roi_class=region.label)
            for region, part in zip(image.regions, measurement.regions, strict=True)
        ],
        dab_thresholds=thresholds,
        detector="" if nuclei is None else _describe_detector(settings),
        model=metadata.model_name if metadata else "",
        mpp=image.level0_mpp,
        background_color=image.background_color,
        notes=_collect_notes(image, marker, metadata),
        software_version=__version__,
        provenance={},
    )
    shapes = [region.shape for region in image.regions]
    return SlideScores(record, np.empty(0, NUCLEUS_DTYPE) if nuclei is None else nuclei, shapes)


def read_stated_marker(path: Path) -> str | None:
    """Return the marker that a virtual stain or a registered image states, or None."""
    if metadata := read_metadata(path):
        return metadata.provenance.marker
    return registered.marker if (registered := read_registered_metadata(path)) else None


def resolve_marker(path: Path | None, marker: str | None) -> str:
    """Return the marker of the file at `path`: the one that it states, or else `marker`.

    Raises:
        OptionError: There is not exactly one marker.
    """
    stated, requested = read_stated_marker(path) if path else None, parse_markers(marker or "", MARKER_SYNONYMS) or []
    if stated and requested and normalize_marker(stated) not in map(normalize_marker, requested):
        raise OptionError(f"{path} shows {stated}, not {marker}.", parameter="marker", hint="Omit `marker`.")
    if not stated and len(requested) != 1:
        hint = 'Name the one that it was stained for, such as `marker="Ki67"`.'
        raise OptionError(f"{path or 'The image'} does not state its marker.", parameter="marker", hint=hint)
    return stated or requested[0]


def describe_provenance(path: Path, marker: str, settings: ScoringSettings) -> dict[str, Any]:
    """Return everything that determines the scores, as plain JSON data. Files are identified by their content."""
    metadata = read_metadata(path)
    provenance = {
        "image": identify_virtual_stain(metadata) if metadata else compute_slide_fingerprint(path).value,
        "marker": marker,
        "mpp": None if metadata else settings.mpp,
        "tissue": str(settings.tissue),
        "roi": ",".join(map(str, settings.roi)) if isinstance(settings.roi, tuple | list) else str(settings.roi or ""),
        "roi_class": sorted(name.strip().casefold() for name in settings.roi_classes),
        "dab_thresholds": list(map(float, settings.thresholds)),
        "detector": "file" if settings.detections else _describe_detector(settings),
    }
    for name, input_path in settings.find_input_files().items():
        with input_path.open("rb") as file:
            provenance[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return provenance


def _measure_area(image: ScoringInput, marker: str, device_name: str) -> SlideMeasurement:
    from ..models.device import select_device
    from .nucleus_tiling import disable_intraop_threads
    from .slide_measurement import measure_slide

    slide, color = balance_white(image.slide, image.background_color), image.background_color
    device = select_device(device_name)
    with disable_intraop_threads():  # They would compete with the threads that decode the tiles.
        return measure_slide(slide, image.coverage, image.mpp, title=marker, background_color=color, device=device)


def _find_nuclei(
    image: ScoringInput, settings: ScoringSettings, progress: ProgressCallback | None
) -> tuple[Nuclei, tuple[float, float, float]]:
    if max(image.mpp) > MAX_MPP:
        message = f"{image.slide.name}: mpp={max(image.mpp):.3g} exceeds {MAX_MPP}, the limit for nucleus detection."
        raise InputError(message, parameter="mpp", hint="Use an image at 10x or more, or correct `mpp`.")
    circles = None
    if settings.detections:
        circles = read_detections(Path(settings.detections), image.level0_mpp)
        circles[:, :2] = image.from_level0(circles[:, :2])

    from .nucleus_tiling import detect_nuclei

    source = settings.detector if circles is None else circles
    rows, sample = detect_nuclei(image, settings.device, source, settings.detector_mpp, progress)
    if settings.detections and not len(rows):
        message = f"No detection in {settings.detections} lies on the tissue of {image.slide.name}."
        raise InputError(message, parameter="detections", hint="They must be in level-0 pixels of this slide.")
    calibration = calibrate_stain(sample[:, 3], sample[:, 4], settings.thresholds)
    nuclei = np.empty(len(rows), NUCLEUS_DTYPE)
    nuclei["x"], nuclei["y"] = image.to_level0(rows[:, :2]).round(1).T
    nuclei["radius_um"], nuclei["dab_od"] = rows[:, 2].round(1), calibration.correct_dab(rows[:, 3], rows[:, 4])
    nuclei["intensity"] = calibration.classify_nuclei(nuclei["dab_od"])
    nuclei = nuclei[np.lexsort((nuclei["x"], nuclei["y"]))]
    if image.regions:
        nuclei = select_nuclei(nuclei, shapely.union_all([region.shape for region in image.regions]))
    return nuclei, calibration.thresholds


def _score_area(
    nuclei: Nuclei | None, marker: str, mpp: tuple[float, float], metrics: DabMetrics, **identity: Any
) -> ScoredArea:
    values = serialize_metrics(metrics)
    hotspot_identity: dict[str, Any] = identity | {"kind": "hotspot"}
    return ScoredArea(
        scores=None if nuclei is None else compute_scores(nuclei, marker),
        tissue_mm2=values["tissue_mm2"],
        positive_area_percent=values.get("positive_percent"),
        mean_dab_od=values.get("mean_dab_od"),
        hotspots=[
            ScoredArea(**hotspot_identity, scores=compute_scores(subset, marker), level0_box=box)
            for box, subset in ([] if nuclei is None else find_hotspots(nuclei, mpp))
        ],
        **identity,
    )


def _describe_scope(image: ScoringInput, metadata: OutputMetadata | None, settings: ScoringSettings) -> str:
    if image.regions:
        labels = sorted({region.label or "unclassified" for region in image.regions})
        return "ROI" if labels == ["unclassified"] else f"ROI ({', '.join(labels)})"
    return "tissue mask" if settings.mask or (metadata and was_stained_with_mask(metadata)) else "all tissue"


def _describe_detector(settings: ScoringSettings) -> str:
    if detector := settings.detector:
        return f"{getattr(detector, '__qualname__', type(detector).__qualname__)} at {settings.detector_mpp:g} um/px"
    return Path(settings.detections).name if settings.detections else BUNDLED_DETECTOR


def _collect_notes(image: ScoringInput, marker: str, metadata: OutputMetadata | None) -> tuple[str, ...]:
    marker_notes = {
        "ER": "The H-score and the Allred score are not validated.",
        "PR": "The H-score and the Allred score are not validated.",
        "HER2": "HER2 is a membrane stain, so it has DAB area and intensity, and no nuclear score or grade.",
        None: f"The nuclear scores are meaningful only if {marker} is a nuclear stain.",
    }
    virtual_notes = (DISCLAIMER, metadata.model_notice) if metadata else ()
    return tuple(filter(None, (*virtual_notes, marker_notes.get(identify_marker(marker)), *image.notes)))
