"""NAME.scores.json, which holds all scores of one slide and marker, and the paths of the files beside it."""

import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from ..common.filesystem import write_atomically
from ..errors import InputError
from ..geometry.box import FloatBox
from ..outputs.metadata import OutputMetadata, read_metadata
from .scores import NuclearScores

FORMAT_VERSION = 1
RECORD_SUFFIX = ".scores.json"


class ScorePaths(NamedTuple):
    """The files of one slide and marker. The record is written last, so it marks the others as complete."""

    nuclei_csv: Path
    geojson: Path
    record: Path


class ScoredArea(Struct, frozen=True, kw_only=True):
    """The scores of the slide, a ROI class, a region or a hotspot. The field names are stored keys."""

    kind: Literal["slide", "class", "region", "hotspot"]
    region: str = ""
    roi_class: str = ""
    scores: NuclearScores | None
    """None for HER2."""
    tissue_mm2: float | None = None
    positive_area_percent: float | None = None
    mean_dab_od: float | None = None
    level0_box: FloatBox | None = None
    """Only for a hotspot."""
    hotspots: list[ScoredArea] = []
    """In descending order of their percentage of positive nuclei. Empty if no field has enough nuclei."""


class ScoreRecord(Struct, frozen=True, kw_only=True):
    """All scores of one slide and marker. The field names are stored keys."""

    format_version: int = FORMAT_VERSION
    marker: str
    stain: Literal["virtual", "real"]
    scope: str
    """What the scores cover: "all tissue", "tissue mask", "ROI", or the ROI's classes as in "ROI (Tumor)"."""
    total: ScoredArea
    classes: list[ScoredArea]
    regions: list[ScoredArea]
    """In the order of the ROI file."""
    dab_thresholds: tuple[float, float, float] | None
    """The lowest `dab_od` of the intensities 1, 2 and 3. None for HER2."""
    detector: str
    model: str
    """The name of the staining model. Empty for a real stain."""
    mpp: tuple[float, float]
    """The size of a level-0 pixel."""
    background_color: tuple[int, int, int]
    notes: tuple[str, ...]
    """Sentences to show with the scores."""
    software_version: str
    provenance: dict[str, Any]
    """Everything that determines the scores. Its key "image" identifies the measured image."""


def is_bundled_detector(name: str) -> bool:
    """Return whether `name` is that of the bundled detector, in any release."""
    return bool(re.fullmatch(r"bundled-\d+", name))


def get_score_paths(prefix: Path) -> ScorePaths:
    """Return the paths that start with `prefix`, which is a directory and NAME."""
    return ScorePaths(*(Path(f"{prefix}{suffix}") for suffix in (".nuclei.csv", ".nuclei.geojson", RECORD_SUFFIX)))


def write_score_record(path: Path, record: ScoreRecord) -> None:
    """Write `record` atomically."""
    with write_atomically(path) as temporary:
        temporary.write_bytes(msgspec.json.format(msgspec.json.encode(record)))


def read_score_record(path: Path) -> ScoreRecord | None:
    """Return the record at `path`, or None if the file is missing or is not a record.

    Raises:
        InputError: The record has a later format version.
    """
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict)
        if isinstance(version := fields.get("format_version"), int) and version > FORMAT_VERSION:
            raise InputError(f"{path} has format_version={version}.", hint="Upgrade wsi-stain to read it.")
        return msgspec.convert(fields, ScoreRecord)
    except OSError, msgspec.DecodeError:
        return None


def get_output_name(output: Path) -> str:
    """Return NAME for a virtual stain such as NAME.tif or NAME.ome.zarr."""
    return re.sub(r"(?i)(\.ome)?\.[^.]+$", "", output.name)


def identify_virtual_stain(metadata: OutputMetadata) -> dict[str, Any]:
    """Return the value of `ScoreRecord.provenance["image"]` for an output, as plain JSON data."""
    return msgspec.json.decode(msgspec.json.encode(metadata.provenance))


def find_scores(output: Path, directory: Path | None = None) -> tuple[ScoreRecord, ScorePaths] | None:
    """Return the scores of the virtual stain `output` in `directory` (default: beside it), and their paths.

    The result is None if there are none, or if they belong to an earlier version of the output.
    """
    paths = get_score_paths((directory or output.parent) / get_output_name(output))
    record, metadata = read_score_record(paths.record), read_metadata(output)
    return (
        (record, paths)
        if record and metadata and record.provenance["image"] == identify_virtual_stain(metadata)
        else None
    )
