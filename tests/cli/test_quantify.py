import csv
import json
from unittest.mock import Mock

import numpy as np
import pytest
import shapely
import tifffile
from click.testing import CliRunner

from tests.quantification.drawn_ihc import draw_ihc
from tests.readers.vendor_files import write_scn
from tests.support import create_tissue_image, write_slide
from wsi_stain import stain_slide
from wsi_stain.cli.main import cli
from wsi_stain.cohort.scoring import quantify_cohort, quantify_slide
from wsi_stain.quantification.nuclei import read_nuclei, select_nuclei
from wsi_stain.quantification.score_records import find_scores

IDENTITY = {"model": "identity", "any_stain": True, "compression": "deflate"}


@pytest.fixture(scope="module")
def drawn():
    """Nuclei are positive left of x = 400 px."""
    return draw_ihc((480, 400), dab_levels=lambda x, _: np.where(x < 200, 0.95, 0))


@pytest.fixture(autouse=True)
def real_slide(tmp_path, monkeypatch, drawn):
    monkeypatch.chdir(tmp_path)
    return write_slide(tmp_path / "ihc.tif", drawn.pixels)


def run_quantify(*arguments, expected_status=0):
    result = CliRunner().invoke(cli, ["quantify", "-o", "scores", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    return result


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_roi(path, *regions):
    features = [
        {"type": "Feature", "geometry": shapely.box(*edges).__geo_interface__}
        | {"properties": {"name": name, "classification": {"name": label}}}
        for name, label, edges in regions
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def test_real_slide_gives_consistent_files(tmp_path, drawn):
    result = run_quantify("ihc.tif", "--marker", "ki-67")

    [row] = read_rows(tmp_path / "scores/scores.csv")
    nuclei = read_rows(tmp_path / "scores/ihc.nuclei.csv")
    features = json.loads((tmp_path / "scores/ihc.nuclei.geojson").read_text())["features"]
    detections = [feature for feature in features if feature["properties"]["objectType"] == "detection"]
    assert [row[key] for key in ("slide", "marker", "stain", "scope")] == ["ihc.tif", "Ki67", "real", "all tissue"]
    assert int(row["nucleus_count"]) == len(nuclei) == len(drawn.centers)
    assert float(row["ki67_index"]) == pytest.approx(100 * np.mean(drawn.dab > 0), abs=0.001)
    assert float(row["ki67_hotspot_index"]) > float(row["ki67_index"])
    assert row["h_score"] == row["allred_score"] == ""
    assert 5 < float(row["positive_area_percent"]) < 15
    indices = drawn.match_nuclei(read_nuclei(tmp_path / "scores/ihc.nuclei.csv"))
    assert [nucleus["class"] for nucleus in nuclei] == np.where(drawn.dab[indices], "positive", "negative").tolist()
    assert [d["geometry"]["coordinates"] for d in detections] == [[float(n["x"]), float(n["y"])] for n in nuclei]
    assert {detection["properties"]["classification"]["name"] for detection in detections} == {"Negative", "3+"}
    assert "real Ki67, all tissue" in result.stdout


def test_scores_per_class_and_region(tmp_path, drawn):
    regions = ("a", "Tumor", (0, 0, 300, 400)), ("=b", "Tumor", (0, 200, 300, 800)), ("c", "Stroma", (500, 0, 960, 800))
    write_roi(tmp_path / "roi.geojson", *regions)
    run_quantify("ihc.tif", "-m", "ER", "--roi", "roi.geojson")

    rows = {(row["kind"], row["region"], row["class"]): row for row in read_rows(tmp_path / "scores/region_scores.csv")}
    nuclei = read_nuclei(tmp_path / "scores/ihc.nuclei.csv")
    tumor, stroma = rows["class", "", "Tumor"], rows["region", "c", "Stroma"]
    assert int(tumor["nucleus_count"]) == np.count_nonzero(nuclei["x"] <= 300) > 200  # The overlap counts once.
    assert int(tumor["nucleus_count"]) + int(stroma["nucleus_count"]) == len(nuclei)
    assert (tumor["allred_score"], tumor["h_score"], stroma["allred_score"]) == ("8", "300.0", "0")
    assert float(stroma["positive_area_percent"]) == 0 < float(tumor["positive_area_percent"])
    assert rows["region", "'=b", "Tumor"]["scope"] == "ROI (Stroma, Tumor)"


def test_directory_of_virtual_stains_needs_no_marker(tmp_path, real_slide):
    outputs = stain_slide(real_slide, tmp_path / "ihc_{marker}.tif", markers="ER,HER2", **IDENTITY).outputs
    rows = {row["marker"]: row for row in json.loads(run_quantify(".", "--json").stdout)}

    real = quantify_slide(real_slide, "ER").record.total
    assert [(row["slide"], row["stain"]) for row in rows.values()] == [("ihc", "virtual")] * 2
    assert rows["ER"]["h_score"] == real.scores.h_score
    assert rows["HER2"]["positive_area_percent"] == pytest.approx(real.positive_area_percent, rel=0.01)
    assert rows["HER2"]["nucleus_count"] is rows["HER2"]["positive_nuclei_percent"] is None
    assert not (tmp_path / "scores/ihc_HER2.nuclei.csv").exists()
    assert find_scores(outputs["ER"], tmp_path / "scores")[0].total.scores == real.scores
    run_quantify(outputs["ER"], "--marker", "PR", expected_status=2)


@pytest.mark.parametrize("roi", [None, (0, 300, 500, 500)])
def test_cropped_and_rescaled_output_has_level0_coordinates(tmp_path, real_slide, drawn, roi):
    stained_box = shapely.box(310, 206, 810, 606)
    options = {"roi": (310, 206, 500, 400), "crop": True, "output_mpp": 0.7}
    stain_slide(real_slide, tmp_path / "crop.tif", markers="ER", **IDENTITY | options)

    record, nuclei, _ = quantify_slide(tmp_path / "crop.tif", roi=roi)

    area = stained_box.intersection(shapely.box(0, 300, 500, 800)) if roi else stained_box
    indices = drawn.match_nuclei(select_nuclei(nuclei, area.buffer(-8)))  # The crop cuts the others.
    assert set(np.flatnonzero(shapely.contains_xy(area.buffer(-12), *drawn.centers.T))) <= set(indices)
    assert shapely.intersects_xy(area, nuclei["x"], nuclei["y"]).all()
    assert record.total.tissue_mm2 == pytest.approx(area.area * 0.25e-6, rel=0.06)
    assert record.scope == "ROI"


def test_manifest_columns_are_kept_and_failures_are_listed(tmp_path, drawn):
    write_slide(tmp_path / "no_mpp.tif", drawn.pixels, mpp=None)
    write_slide(tmp_path / "blank.tif", np.full((300, 300, 3), 243, np.uint8))
    (tmp_path / "cells.csv").write_text("x,y\n100,100\n200,200\n")
    (tmp_path / "cohort.csv").write_text(
        "slide,markers,mpp,Patient ID,h_score,detections\n"
        'ihc.tif,ER,,007,"15,5",\nno_mpp.tif,PR,0.5,008,<1%,cells.csv\nmissing.tif,ER,,009,,\nblank.tif,ER,,010,,\n'
    )
    run_quantify("cohort.csv", expected_status=1)

    rows = read_rows(tmp_path / "scores/scores.csv")
    assert [
        (row["Patient ID"], row["manifest_h_score"], row["scoring_status"], row["nucleus_count"]) for row in rows
    ] == [
        ("007", "15,5", "done", str(len(drawn.centers))),
        ("008", "<1%", "done", "2"),
        ("009", "", "failed", ""),
        ("010", "", "no tissue", ""),
    ]


def test_interrupted_run_resumes_and_keeps_earlier_rows(tmp_path, drawn):
    for name in ("second.tif", "third.tif"):
        write_slide(tmp_path / name, drawn.pixels[:300])

    def interrupt_second_slide(finished_count, _):
        if finished_count > 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantify_cohort(["ihc.tif", "second.tif"], "scores", "ER", progress=interrupt_second_slide)
    modification_time_ns = (tmp_path / "scores/ihc.nuclei.csv").stat().st_mtime_ns
    run_quantify("ihc.tif", "second.tif", "-m", "ER")
    run_quantify("third.tif", "-m", "PR")

    assert (tmp_path / "scores/ihc.nuclei.csv").stat().st_mtime_ns == modification_time_ns
    assert [row["slide"] for row in read_rows(tmp_path / "scores/scores.csv")] == ["ihc.tif", "second.tif", "third.tif"]


def test_scores_of_an_earlier_detector_stay_finished(tmp_path, drawn, monkeypatch):
    monkeypatch.setattr("wsi_stain.quantification.score_export.log", log := Mock())
    write_slide(tmp_path / "second.tif", drawn.pixels[:300])
    with monkeypatch.context() as patch:
        patch.setattr("wsi_stain.quantification.slide_scoring.BUNDLED_DETECTOR", "bundled-2")
        run_quantify("ihc.tif", "-m", "ER")
    run_quantify("ihc.tif", "second.tif", "-m", "ER")
    assert [row["detector"] == "bundled-2" for row in read_rows(tmp_path / "scores/scores.csv")] == [True, False]
    run_quantify("ihc.tif", "second.tif", "-m", "ER", "--overwrite")
    [warning] = log.warning.call_args_list
    assert warning.args[-1].startswith("bundled-2 and")


@pytest.mark.parametrize("change", ["threshold", "roi", "pixels"])
def test_changed_request_needs_overwrite(tmp_path, drawn, change):
    write_roi(tmp_path / "roi.geojson", ("a", "Tumor", (0, 0, 600, 300)))
    arguments = ["ihc.tif", "-m", "ER", "--roi", "roi.geojson"]
    run_quantify(*arguments)
    before = (tmp_path / "scores/scores.csv").read_bytes()
    if change == "threshold":
        arguments += ["--dab-thresholds", "2"]
    elif change == "roi":
        write_roi(tmp_path / "roi.geojson", ("a", "Tumor", (0, 0, 300, 300)))
    else:
        write_slide(tmp_path / "ihc.tif", drawn.pixels[:, ::-1])

    assert "--overwrite" in run_quantify(*arguments, expected_status=1).stderr
    assert (tmp_path / "scores/scores.csv").read_bytes() == before
    run_quantify(*arguments, "--overwrite")
    assert (tmp_path / "scores/scores.csv").read_bytes() != before


@pytest.mark.parametrize("name", ["scores.csv", "ihc.nuclei.csv", "ihc.nuclei.geojson", "ihc.scores.json"])
def test_file_of_the_user_is_not_replaced(tmp_path, name):
    (tmp_path / "scores").mkdir()
    (tmp_path / "scores" / name).write_text("x,y\n100,100\n")
    assert name in run_quantify("ihc.tif", "-m", "ER", expected_status=1).stderr
    assert [path.read_text() for path in (tmp_path / "scores").iterdir()] == ["x,y\n100,100\n"]


def test_detections_input_is_never_replaced(tmp_path):
    run_quantify("ihc.tif", "-m", "ER")
    run_quantify("ihc.tif", "-m", "ER", "--detections", "scores/ihc.nuclei.geojson", "--overwrite", expected_status=1)


def test_mask_limits_the_nuclei(tmp_path, drawn):
    tifffile.imwrite(tmp_path / "mask.tif", np.tile(np.arange(120) < 29, (100, 1)).astype(np.uint8) * 255)
    [row] = json.loads(run_quantify("ihc.tif", "-m", "PR", "--tissue", "mask.tif", "--json").stdout)
    assert (row["scope"], row["positive_nuclei_percent"]) == ("tissue mask", 100)
    indices = drawn.match_nuclei(read_nuclei(tmp_path / "scores/ihc.nuclei.csv"))
    assert sorted(indices) == np.flatnonzero(drawn.centers[:, 0] < 232).tolist()


@pytest.mark.parametrize(
    ("arguments", "expected_status"),
    [([], 2), (["-m", "ER", "--dab-thresholds", "x"], 2), (["-m", "ER", "--mpp", "4"], 1)],
)
def test_invalid_request_writes_nothing(tmp_path, arguments, expected_status):
    run_quantify("ihc.tif", *arguments, expected_status=expected_status)
    assert not (tmp_path / "scores").exists()


def test_asap_region_of_a_virtual_stain_is_relative_to_the_scanned_bounds(tmp_path):
    slide = write_scn(tmp_path / "slide.scn", create_tissue_image(768, 512), (1000, 600))
    stain_slide(slide, tmp_path / "out.tif", markers="ER", model="identity")
    corners = [(1100, 700), (1400, 700), (1400, 900), (1100, 900)]
    coordinates = "".join(f'<Coordinate Order="{i}" X="{x}" Y="{y}"/>' for i, (x, y) in enumerate(corners))
    (tmp_path / "roi.xml").write_text(f"<ASAP_Annotations><Annotation>{coordinates}</Annotation></ASAP_Annotations>")
    actual, expected = (
        quantify_slide(tmp_path / "out.tif", roi=roi)[1] for roi in (tmp_path / "roi.xml", (100, 100, 300, 200))
    )
    assert len(expected) > 10
    assert np.array_equal(actual, expected)
