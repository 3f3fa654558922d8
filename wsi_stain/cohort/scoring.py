"""Quantification of many slides: resuming, the files of each slide, and the cohort's tables."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import msgspec

from ..common.concurrency import ProgressCallback
from ..common.filesystem import lock_directory, validate_output_paths
from ..errors import InputError, NoTissueError, OptionError, OutputError
from ..quantification.nuclei import write_nuclei
from ..quantification.score_export import (
    REGION_TABLE_NAME,
    SCORE_TABLE_NAME,
    ScoreRow,
    is_score_file,
    read_score_rows,
    serialize_row,
    write_nuclei_geojson,
    write_tables,
)
from ..quantification.score_records import (
    ScorePaths,
    ScoreRecord,
    find_scores,
    get_output_name,
    get_score_paths,
    is_bundled_detector,
    read_score_record,
    write_score_record,
)
from ..quantification.scores import has_nuclear_scores
from ..quantification.scoring_settings import ScoringOptions, ScoringSettings, create_scoring_settings
from ..quantification.slide_scoring import SlideScores, describe_provenance, score_slide
from ..readers.file_sets import list_slide_files
from ..readers.sources import resolve_slide_source
from ..settings import PathName
from .roster import read_cohort
from .scoring_jobs import ScoringJob, create_scoring_jobs

log = logging.getLogger(__name__)


class CohortScores(NamedTuple):
    """The result of `quantify_cohort`."""

    table: Path
    """The path of scores.csv."""
    rows: list[dict[str, Any]]
    """Its rows for the slides of this call, by column. None is an empty cell."""


def quantify_slide(
    slide: PathName | Any,
    marker: str | None = None,
    *,
    progress: ProgressCallback | None = None,
    **options: Unpack[ScoringOptions],
) -> SlideScores:
    """Return the nuclei and scores of one virtual or real IHC slide, without writing a file.

    Args:
        slide: A path, an OpenSlide or TiffSlide object, or a uint8 RGB array, which needs `mpp`.
        marker: Required unless the file states it.
        progress: Receives the number of finished tiles and their total.
        options: See docs/quantification.md.

    Raises:
        OptionError: An option or the marker is invalid.
        InputError: A file is unreadable or unsuitable. NoTissueError if there is nothing to score.
    """
    return score_slide(resolve_slide_source(slide), create_scoring_settings(options), marker, progress)


def quantify_cohort(
    sources: PathName | Sequence[PathName],
    output: PathName,
    marker: str | None = None,
    *,
    overwrite: bool = False,
    progress: Callable[[float, float], None] | None = None,
    **options: Unpack[ScoringOptions],
) -> CohortScores:
    """Score the slides in `sources`, as `wsi-stain quantify` does. Slides that are already scored are skipped.

    Among several slides, an unreadable one gets the scoring_status "failed", and the others go on.

    Args:
        sources: Slide files, directories and manifests.
        output: The directory for scores.csv and the files of each slide.
        marker: The marker of the scans. Virtual stains state their own.
        overwrite: Replace scores that were computed from other inputs or settings.
        progress: Receives the number of finished slides, with a fraction, and their total.
        options: See docs/quantification.md.

    Raises:
        OptionError: An option or the marker is invalid.
        InputError: A source is missing or invalid, or the only slide cannot be scored.
        OutputError: An output exists or cannot be written.
    """
    source_paths = [Path(sources)] if isinstance(sources, str | PathLike) else list(map(Path, sources))
    directory = Path(output)
    if directory.is_file() or (directory.suffix.lower() == ".csv" and not directory.is_dir()):
        raise OptionError(f"{directory} is not a directory.", parameter="output", hint="Set `output` to one.")
    jobs = create_scoring_jobs(source_paths, marker, create_scoring_settings(options))
    named_files = (path for path in source_paths if path.is_file())
    _validate_outputs(jobs, directory, overwrite, _get_table_paths(directory), named_files)

    def report_progress(finished_count: int, tile_count: int, total_tile_count: int) -> None:
        if progress:
            progress(finished_count + tile_count / total_tile_count, len(jobs))

    rows: list[ScoreRow] = []
    try:
        for index, job in enumerate(jobs):
            report_progress(index, 0, 1)
            row = ScoreRow(job.slide, job.marker, job.name, job.manifest_columns, None)
            try:
                row = row._replace(record=_execute_job(job, directory, overwrite, partial(report_progress, index)))
            except InputError as error:
                if len(jobs) == 1:
                    raise
                row = row._replace(
                    status="no tissue" if isinstance(error, NoTissueError) else "failed", reason=str(error)
                )
                log.warning("%s: %s. %s", job.name, row.status, row.reason)
            rows.append(row)
        report_progress(len(jobs), 0, 1)
    finally:
        if rows:
            with lock_directory(directory, math.inf):  # Several runs may share the directory.
                rows_by_name = {row.name.casefold(): row for row in (*read_score_rows(directory), *rows)}
                write_tables(directory, list(rows_by_name.values()))
    return CohortScores(directory / SCORE_TABLE_NAME, list(map(serialize_row, rows)))


def score_outputs(outputs: Mapping[str, Path], device: str, overwrite: bool) -> None:
    """Write the score files beside each of a slide's virtual stains, given by marker, unless they are up to date.

    Raises:
        StainError: An output cannot be scored, or a file cannot be written.
    """
    for marker, path in outputs.items():
        job = ScoringJob(path, path.name, marker, get_output_name(path), ScoringSettings(device=device), {})
        # The scores of an earlier version of the output are obsolete, so replacing them loses nothing.
        is_obsolete = is_score_file(get_score_paths(path.parent / job.name).record) and not find_scores(path)
        _validate_outputs([job], path.parent, overwrite or is_obsolete)
        _execute_job(job, path.parent, overwrite)


def validate_table_paths(directory: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    """Raise OutputError if `write_batch_tables` would replace an input or, without `overwrite`, a user's file."""
    validate_output_paths(_get_table_paths(directory), inputs, overwrite, is_replaceable=is_score_file)


def write_batch_tables(directory: Path) -> None:
    """Write scores.csv and region_scores.csv for all slides in the output directory of a batch."""
    rows = []
    for slide in read_cohort(directory):
        row = ScoreRow(slide.name, "", "", slide.extra_cells, None, slide.status, slide.reason or "")
        rows += [] if slide.outputs else [row]
        for marker, path in slide.outputs.items():
            name = path.with_name(get_output_name(path)).relative_to(directory).as_posix()
            record = found[0] if (found := find_scores(path)) else None
            rows.append(row._replace(marker=marker, name=name, record=record, status="done" if found else "pending"))
    write_tables(directory, rows)


def _get_table_paths(directory: Path) -> list[Path]:
    return [directory / SCORE_TABLE_NAME, directory / REGION_TABLE_NAME]


def _list_written_files(paths: ScorePaths, marker: str) -> Sequence[Path]:
    return paths if has_nuclear_scores(marker) else [paths.record]


def _validate_outputs(
    jobs: Sequence[ScoringJob],
    directory: Path,
    overwrite: bool,
    other_outputs: Iterable[Path] = (),
    other_inputs: Iterable[Path] = (),
) -> None:
    outputs, inputs = list(other_outputs), list(other_inputs)
    for job in jobs:
        outputs += get_score_paths(directory / job.name)
        inputs += [job.path, *job.settings.find_input_files().values()]
        with suppress(InputError):  # The job reports an unreadable slide.
            inputs += list_slide_files(job.path)
    validate_output_paths(outputs, inputs, overwrite, is_replaceable=is_score_file)
    for job in () if overwrite else jobs:
        record_path = get_score_paths(directory / job.name).record
        with suppress(InputError):
            if (record := read_score_record(record_path)) and (changes := _find_changes(record, job)):
                raise OutputError(
                    f"{record_path} has scores that were computed with a different {' and '.join(changes)}.",
                    parameter="overwrite",
                    hint="Use `overwrite=True` to replace them, or choose another `output`.",
                )


def _find_changes(record: ScoreRecord, job: ScoringJob) -> list[str]:
    provenance = describe_provenance(job.path, job.marker, job.settings)
    if is_bundled_detector(provenance["detector"]) and is_bundled_detector(record.provenance.get("detector", "")):
        del provenance["detector"]  # The scores of an earlier release stay finished.
    return [key for key, value in provenance.items() if record.provenance.get(key) != value]


def _execute_job(
    job: ScoringJob, directory: Path, overwrite: bool, progress: ProgressCallback | None = None
) -> ScoreRecord:
    paths = get_score_paths(directory / job.name)
    record = None if overwrite or job.settings.detector else read_score_record(paths.record)  # A function may change.
    if record and not _find_changes(record, job) and all(map(Path.exists, _list_written_files(paths, job.marker))):
        return record

    record, nuclei, region_shapes = score_slide(job.path, job.settings, job.marker, progress)
    record = msgspec.structs.replace(record, provenance=describe_provenance(job.path, job.marker, job.settings))
    for path in reversed(paths):  # An interruption must not leave the previous record beside new nuclei.
        path.unlink(missing_ok=True)
    if has_nuclear_scores(job.marker):
        write_nuclei(paths.nuclei_csv, nuclei)
        write_nuclei_geojson(paths.geojson, record, nuclei, region_shapes)
    write_score_record(paths.record, record)
    return record
