"""The MIMIC-III reader against a loop over the demo's raw rows."""

import csv
import gzip
import shutil
from collections import defaultdict
from datetime import datetime, timedelta

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import winordx as wx
from winordx.datasets import mimic

CHARTED = {
    "heart rate": ({211, 220045}, 300),
    "systolic pressure": ({51, 442, 455, 6701, 220179, 220050}, 400),
    "respiratory rate": ({615, 618, 220210, 224690}, 70),
    "SpO2": ({646, 220277}, 100),
}
LABS = {"lactate": {50813}, "glucose": {50809, 50931}, "potassium": {50822, 50971}, "WBC": {51300, 51301}}
when = datetime.fromisoformat


@pytest.fixture(scope="module")
def demo(real_data):
    return real_data("mimic3-demo") / "mimic3-demo"


@pytest.fixture(scope="module")
def data(demo):
    with pytest.warns(UserWarning, match="1 of the 68 stays have no vital sign"):
        return wx.datasets.mimic3(demo, cache=False)


def rows(folder, name):
    with gzip.open(folder / f"{name}.csv.gz", "rt", newline="") as file:
        yield from csv.DictReader(file)


def test_the_cohort_and_every_cell_of_nine_features(demo, data):
    born = {row["subject_id"]: when(row["dob"]) for row in rows(demo, "PATIENTS")}
    died = {row["hadm_id"]: row["deathtime"] for row in rows(demo, "ADMISSIONS")}
    stays = {
        row["icustay_id"]: row
        for row in rows(demo, "ICUSTAYS")
        if when(row["outtime"]) - when(row["intime"]) >= timedelta(days=2)
        and 18 <= (when(row["intime"]) - born[row["subject_id"]]).days / 365.2425 < 90
    }
    seen = defaultdict(list)

    def note(stay, row, feature, value):
        seen[stay["icustay_id"], feature, (when(row["charttime"]) - when(stay["intime"])) // timedelta(hours=1)].append(
            value
        )

    for row in rows(demo, "CHARTEVENTS"):
        if (stay := stays.get(row["icustay_id"])) and row["valuenum"] and row["error"] != "1":
            item, value = int(row["itemid"]), float(row["valuenum"])
            for feature, (items, bound) in CHARTED.items():
                if item in items and 0 < value <= bound:
                    note(stay, row, feature, value)
            if item in (223761, 678) and 70 <= value <= 120:
                note(stay, row, "temperature", (value - 32) * 5 / 9)
            if item in (223762, 676) and 10 <= value <= 50:
                note(stay, row, "temperature", value)
    for row in rows(demo, "LABEVENTS"):
        for feature in (name for name, items in LABS.items() if int(row["itemid"]) in items):
            for stay in stays.values():
                if stay["subject_id"] == row["subject_id"] and float(row["valuenum"] or 0) > 0:
                    note(stay, row, feature, float(row["valuenum"]))

    assert sorted(map(str, [*data.train.ids, *data.test.ids])) == sorted(stays)
    for part in (data.train, data.test):
        for s, stay in enumerate(stays[str(id_)] for id_ in part.ids):
            assert part.y[s] == (stay["intime"] <= died[stay["hadm_id"]] <= stay["outtime"])
            for feature in [*CHARTED, *LABS, "temperature"]:
                f = data.feature_names.index(feature)
                hours = [seen.get((stay["icustay_id"], feature, hour)) for hour in range(48)]
                value, expected = np.nan, []
                for values in hours:
                    value = sum(values) / len(values) if values else value
                    expected.append(value)
                assert part.measured[s, :, f].tolist() == [bool(values) for values in hours]
                assert_allclose(part.raw[s, :, f], expected, rtol=1e-5)


def test_a_patient_stays_on_one_side_and_training_is_standardised(data):
    assert len(set(data.train.subjects)) < len(data.train)  # or no split could divide a patient
    for one, other in [(data.train, data.test), *data.folds(3)]:
        assert not set(one.subjects) & set(other.subjects)
    known = np.ma.masked_array(data.train.x, np.isnan(data.train.raw))
    assert_allclose(known.mean((0, 1)), 0, atol=1e-4)
    assert_allclose(known.std((0, 1)), 1, atol=1e-3)


def test_a_stay_with_no_vital_signs_is_kept_with_the_training_mean(data):
    vitals = np.concatenate([part.x[~part.measured[..., :8].any((1, 2)), :, :8] for part in (data.train, data.test)])
    assert_array_equal(vitals, np.zeros((1, 48, 8)))


@pytest.mark.filterwarnings("ignore:.*no vital sign")
def test_the_full_databases_spelling_small_pieces_and_the_cache(demo, data, tmp_path, monkeypatch):
    for name in mimic._COLUMNS:
        header, body = gzip.decompress((demo / f"{name}.csv.gz").read_bytes()).split(b"\n", 1)
        quoted = b",".join(b'"%s"' % column for column in header.strip().upper().split(b","))
        (tmp_path / f"{name}.csv").write_bytes(quoted + b"\n" + body)
    monkeypatch.setattr(mimic, "_ROWS", 50_000)
    assert_allclose(wx.datasets.mimic3(tmp_path, cache=tmp_path / "cache").test.x, data.test.x, atol=1e-5)

    with monkeypatch.context() as patch:
        patch.delattr(mimic, "_read")
        assert_array_equal(wx.datasets.mimic3(tmp_path, cache=tmp_path / "cache").test.ids, data.test.ids)
    (tmp_path / "CHARTEVENTS.csv").write_text("ICUSTAY_ID,ITEMID,CHARTTIME,VALUENUM,ERROR\n")
    assert np.isnan(wx.datasets.mimic3(tmp_path, cache=tmp_path / "cache").test.raw[..., 0]).all()


def test_what_is_missing_or_damaged_is_named(demo, tmp_path):
    for name in ("PATIENTS", "ADMISSIONS", "ICUSTAYS", "LABEVENTS"):
        shutil.copy(demo / f"{name}.csv.gz", tmp_path)
    with pytest.raises(FileNotFoundError, match=r"no CHARTEVENTS\.csv"):
        wx.datasets.mimic3(tmp_path, cache=False)
    (tmp_path / "CHARTEVENTS.csv.gz").write_bytes((demo / "CHARTEVENTS.csv.gz").read_bytes()[:500_000])
    with pytest.raises(ValueError, match=r"CHARTEVENTS\.csv\.gz is damaged"):
        wx.datasets.mimic3(tmp_path, cache=False)
