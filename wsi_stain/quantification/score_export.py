"""The files of one slide's scores, and the two tables of a cohort."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import shapely
from shapely.geometry.base import BaseGeometry

from ..common.csv_io import normalize_column, read_table, write_table
from ..common.filesystem import write_atomically
from ..errors import InputError
from ..geometry.box import FloatBox
from .nuclei import INTENSITY_COLORS, INTENSITY_NAMES, NUCLEI_CSV_HEADER, Nuclei, iter_nucleus_batches
from .score_records import (
    FORMAT_VERSION,
    RECORD_SUFFIX,
    ScoredArea,
    ScoreRecord,
    get_score_paths,
    is_bundled_detector,
    read_score_record,
)
from .scores import NuclearScores, identify_marker

log = logging.getLogger(__name__)

SCORE_TABLE_NAME, REGION_TABLE_NAME = "scores.csv", "region_scores.csv"
SUBJECT_COLUMNS = ("slide", "marker", "stain", "scope")
VALUE_COLUMNS = (
    *NuclearScores.__struct_encode_fields__,
    *("hotspot_positive_nuclei_percent", "ki67_index", "ki67_hotspot_index"),
    *("tissue_mm2", "positive_area_percent", "mean_dab_od"),
)
THRESHOLD_COLUMNS = ("weak_threshold", "moderate_threshold", "strong_threshold")
SCORE_COLUMNS = (
    *(*SUBJECT_COLUMNS, *VALUE_COLUMNS, *THRESHOLD_COLUMNS),
    *("detector", "staining_model", "output_name", "scoring_status", "scoring_notes", "format_version"),
)
REGION_COLUMNS = (
    *(*SUBJECT_COLUMNS, "kind", "region", "class", "rank", *FloatBox._fields),
    *(*VALUE_COLUMNS, "output_name", "format_version"),
)
GEOJSON_PREFIX = '{"type":"FeatureCollection","generator":"wsi-stain quantify"'
HOTSPOT_COLOR = (230, 90, 20)
_RESERVED_COLUMN_KEYS = frozenset(map(normalize_column, SCORE_COLUMNS))


class ScoreRow(NamedTuple):
    """One slide and marker of a cohort."""

    slide: str
    marker: str
    name: str
    """NAME of its files, relative to the output directory."""
    manifest_columns: Mapping[str, str]
    record: ScoreRecord | None
    status: str = "done"
    """Without a record: failed, no tissue or pending."""
    reason: str = ""


def is_score_file(path: Path) -> bool:
    """Return whether the content of the file at `path` shows that this package wrote it."""
    if path.name.endswith(RECORD_SUFFIX):
        return read_score_record(path) is not None
    prefixes = (NUCLEI_CSV_HEADER, GEOJSON_PREFIX, ",".join(SCORE_COLUMNS), ",".join(REGION_COLUMNS))
    try:
        with path.open("rb") as file:
            return file.read(1024).startswith(tuple(map(str.encode, prefixes)))
    except OSError:
        return False


def write_nuclei_geojson(
    path: Path, record: ScoreRecord, nuclei: Nuclei, region_shapes: Sequence[BaseGeometry]
) -> None:
    """Write the regions and hotspots as QuPath annotations with their scores, and each nucleus as a point detection."""
    templates = [
        '{"type":"Feature","geometry":{"type":"Point","coordinates":[%.1f,%.1f]},"properties":{"objectType":'
        f'"detection","classification":{{"name":"{name}","color":{list(color)}}},'
        '"measurements":{"dab_od":%.3f,"intensity":%d,"radius_um":%.1f}}}'
        for name, color in zip(INTENSITY_NAMES, INTENSITY_COLORS, strict=True)
    ]
    note = " ".join([f"{record.stain.capitalize()} {record.marker}; scores cover: {record.scope}.", *record.notes])
    annotations = list(map(json.dumps, _iter_annotations(record, region_shapes)))
    with write_atomically(path) as temporary, temporary.open("w", encoding="ascii") as file:
        file.write(f'{GEOJSON_PREFIX},"format_version":{FORMAT_VERSION},"note":{json.dumps(note)},"features":[\n')
        file.write(",\n".join(annotations))
        for index, batch in enumerate(iter_nucleus_batches(nuclei)):
            file.write(",\n" if index or annotations else "")
            file.write(",\n".join([templates[nucleus[3]] % nucleus for nucleus in batch]))
        file.write("\n]}\n")


def write_tables(directory: Path, rows: Sequence[ScoreRow]) -> None:
    """Write scores.csv and region_scores.csv into `directory`."""
    values = list(map(serialize_row, rows))
    columns = dict.fromkeys([*SCORE_COLUMNS, *(column for row in values for column in row)])
    write_table(directory / SCORE_TABLE_NAME, list(columns), values)
    write_table(directory / REGION_TABLE_NAME, REGION_COLUMNS, _iter_region_rows(rows))
    detectors = sorted(filter(is_bundled_detector, {row.record.detector for row in rows if row.record}))
    if len(detectors) > 1:
        message = "%s mixes the detectors %s. To compare its slides, quantify them all again with `overwrite=True`."
        log.warning(message, directory / SCORE_TABLE_NAME, " and ".join(detectors))


def read_score_rows(directory: Path) -> list[ScoreRow]:
    """Return the rows of the scores.csv in `directory` whose records still exist."""
    try:
        table = read_table(directory / SCORE_TABLE_NAME, SCORE_COLUMNS)
    except InputError:
        return []
    return [
        ScoreRow(row["slide"], row["marker"], row["output_name"], row.extra_cells, record)
        for row in table
        if row["stain"] and (record := read_score_record(get_score_paths(directory / row["output_name"]).record))
    ]


def serialize_row(row: ScoreRow) -> dict[str, Any]:
    """Return a row of scores.csv, by column. A manifest column that has one of our names gets the prefix manifest_."""
    values = dict.fromkeys(SCORE_COLUMNS) | _describe_subject(row)
    values |= {"scoring_status": row.status, "scoring_notes": row.reason}
    if record := row.record:
        values |= _serialize_area(record.total, record.marker)
        values |= dict(zip(THRESHOLD_COLUMNS, record.dab_thresholds or (), strict=False))
        values |= {"detector": record.detector, "staining_model": record.model, "scoring_notes": " ".join(record.notes)}
    for column, text in row.manifest_columns.items():
        values[f"manifest_{column}" if normalize_column(column) in _RESERVED_COLUMN_KEYS else column] = text
    return values


def _describe_subject(row: ScoreRow) -> dict[str, Any]:
    subject = {"slide": row.slide, "marker": row.marker, "output_name": row.name, "format_version": FORMAT_VERSION}
    return subject | ({"stain": row.record.stain, "scope": row.record.scope} if row.record else {})


def _serialize_area(area: ScoredArea, marker: str) -> dict[str, Any]:
    """Return the VALUE_COLUMNS that have a value."""
    values = msgspec.to_builtins(area.scores) or {}
    if area.hotspots and (scores := area.hotspots[0].scores):
        values["hotspot_positive_nuclei_percent"] = scores.positive_nuclei_percent
    if identify_marker(marker) == "Ki67":
        values["ki67_index"] = values["positive_nuclei_percent"]
        values["ki67_hotspot_index"] = values.get("hotspot_positive_nuclei_percent")
    values |= {"tissue_mm2": area.tissue_mm2, "positive_area_percent": area.positive_area_percent}
    return {key: value for key, value in (values | {"mean_dab_od": area.mean_dab_od}).items() if value is not None}


def _iter_region_rows(rows: Iterable[ScoreRow]) -> Iterator[dict[str, Any]]:
    for row in rows:
        for parent in (row.record.total, *row.record.classes, *row.record.regions) if row.record else ():
            for rank, area in enumerate((parent, *parent.hotspots)):
                identity = {"kind": area.kind, "region": area.region, "class": area.roi_class, "rank": rank or None}
                box = dict(zip(FloatBox._fields, map(round, area.level0_box or ()), strict=False))
                yield _describe_subject(row) | identity | box | _serialize_area(area, row.marker)


def _iter_annotations(record: ScoreRecord, region_shapes: Sequence[BaseGeometry]) -> Iterator[dict[str, Any]]:
    title = f"{record.stain.capitalize()} {record.marker}"

    def create_feature(area: ScoredArea, shape: BaseGeometry, name: str, classification: dict | None) -> dict[str, Any]:
        measurements = {f"{title}: {key}": value for key, value in _serialize_area(area, record.marker).items()}
        properties = {"objectType": "annotation", "isLocked": True, "name": name, "measurements": measurements}
        properties |= {"classification": classification} if classification else {}
        return {"type": "Feature", "geometry": shapely.geometry.mapping(shape), "properties": properties}

    for area, shape in zip(record.regions, region_shapes, strict=True):
        yield create_feature(area, shape, area.region, {"name": area.roi_class} if area.roi_class else None)
    for rank, area in enumerate(record.total.hotspots, 1):
        x, y, width, height = area.level0_box or (0, 0, 0, 0)
        classification = {"name": f"{record.marker} nuclear hotspot", "color": HOTSPOT_COLOR}
        name = f"{title} hotspot {rank} in {record.scope}"
        yield create_feature(area, shapely.box(x, y, x + width, y + height), name, classification)
