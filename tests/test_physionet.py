"""The PhysioNet 2012 reader: on small made-up records, from a local server, and on the real files."""

import dataclasses
import functools
import hashlib
import http.server
import shutil
import socket
import tarfile
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import winordx as wx
from winordx.cli import main
from winordx.datasets import physionet

QUIRKS = """Time,Parameter,Value
00:00,HR,70
00:00,RecordID,{id}
00:00,Age,60
00:00,Gender,-1
00:00,Height,462
00:00,ICUType,2
00:00,Weight,-1
00:30,HR,80
00:30,HR,9e+01
01:05,Urine,100
01:05,Urine,50
02:00,,1.9
02:10,Temp,-17.8
02:20,pH,735
02:30,SysABP,0
02:30,DiasABP,-1
03:00,Weight,81.5
05:00,MechVent,1
48:00,HR,{pulse}
"""
BARE = "Time,Parameter,Value\r\n00:00,RecordID,{id}\r\n00:00,Age,40\r\n"


@pytest.fixture
def published(tmp_path):
    """The publisher's layout, with two stays in each set."""
    folder = tmp_path / "published"
    for letter, first, pulse in [("a", 100, 100), ("b", 200, 120), ("c", 300, 140)]:
        records = tmp_path / "unpacked" / f"set-{letter}"
        records.mkdir(parents=True)
        (records / f"{first}.txt").write_text(QUIRKS.format(id=first, pulse=pulse))
        (records / f"{first + 1}.txt").write_bytes(BARE.format(id=first + 1).encode())
        folder.mkdir(exist_ok=True)
        with tarfile.open(folder / f"set-{letter}.tar.gz", "w:gz") as archive:
            archive.add(records, records.name)
        for place in (folder, records.parent):
            (place / f"Outcomes-{letter}.txt").write_text(
                f"RecordID,SOFA,In-hospital_death\n{first + 1},1,0\n{first},9,1\n"
            )
    return folder


@pytest.fixture(autouse=True)
def only_this_machine(monkeypatch):
    """Point downloads at a port here that is held but not listening, unless a test serves the files."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/"
        monkeypatch.setattr(physionet, "PHYSIONET", dataclasses.replace(physionet.PHYSIONET, url=url))
        yield


@pytest.fixture
def served(published, monkeypatch):
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *args):
            requests.append(self.path)

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=published))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    hashes = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in published.iterdir()}
    source = dataclasses.replace(physionet.PHYSIONET, url=f"http://127.0.0.1:{server.server_port}/", hashes=hashes)
    monkeypatch.setattr(physionet, "PHYSIONET", source)
    yield requests
    server.shutdown()
    server.server_close()


def test_every_quirk(published):
    data = wx.datasets.physionet2012(published)
    raw = dict(zip(data.feature_names, data.train.raw[0].T))
    assert (data.train.ids.tolist(), data.train.y.tolist()) == ([100, 101], [1, 0])
    assert_array_equal(raw["HR"], [80] * 47 + [100])
    assert_array_equal(raw["Urine"], [np.nan] + [150] * 47)
    assert_array_equal(raw["Weight"], [np.nan] * 3 + [81.5] * 45)
    assert_array_equal(raw["MechVent"], [0] * 5 + [1] * 43)
    assert (raw["Cardiac surgery ICU"] == 1).all() and (raw["Medical ICU"] == 0).all()
    assert all(np.isnan(raw[name]).all() for name in ["Gender", "Height", "Temp", "pH", "SysABP", "DiasABP"])
    assert data.train.measured[1].sum() == 1 and np.isfinite(data.train.x).all()
    pulse = data.feature_names.index("HR")
    assert_allclose(data.test.x[0, -1, pulse], (120 - raw["HR"].mean()) / raw["HR"].std(), rtol=1e-5)


def test_folders_archives_and_the_environment_agree(published, tmp_path, monkeypatch):
    expected = wx.datasets.physionet2012(published, test="c")
    assert expected.test.ids.tolist() == [300, 301]
    assert_array_equal(wx.datasets.physionet2012(str(tmp_path / "unpacked"), test="c").test.x, expected.test.x)
    shutil.copytree(published, tmp_path / "all" / "physionet2012")
    monkeypatch.setenv("WINORDX_DATA", str(tmp_path / "all"))
    assert_array_equal(wx.datasets.physionet2012(test="c").test.x, expected.test.x)


def test_only_what_is_missing_is_downloaded_and_only_once(served, tmp_path):
    for _ in range(2):
        assert wx.datasets.physionet2012(tmp_path / "cache").test.ids.tolist() == [200, 201]
    assert sorted(served) == ["/Outcomes-a.txt", "/Outcomes-b.txt", "/set-a.tar.gz", "/set-b.tar.gz"]


def test_a_download_with_the_wrong_hash_is_not_kept(served, published, tmp_path):
    (published / "set-a.tar.gz").write_bytes(b"something else")
    with pytest.raises(FileNotFoundError, match="SHA256"):
        wx.datasets.physionet2012(tmp_path / "cache")
    assert not list((tmp_path / "cache" / "physionet2012").iterdir())


def test_no_data_and_no_network(tmp_path, capsys):
    assert main(["demo", "--data", "physionet2012", "--root", str(tmp_path)]) == 2
    message = capsys.readouterr().err
    assert "set-a.tar.gz, Outcomes-a.txt, set-b.tar.gz, Outcomes-b.txt" in message
    assert f"put them in {tmp_path / 'physionet2012'}" in message


@pytest.mark.parametrize(
    "file, content, message",
    [
        ("unpacked/set-a/100.txt", b"Time,Parameter,Value\n00:00,HR,high\n", "Record 100.txt"),
        ("unpacked/set-a/100.txt", b"Time,Parameter,Value\n00:00,HR,72,5\n", "Record 100.txt"),
        ("unpacked/set-a/101.txt", b"Time,Parameter,Value\nnoon,HR,72\n", "Record 101.txt"),
        ("unpacked/set-a/101.txt", b"Time;Parameter;Value\n00:00;HR;72\n", "Record 101.txt"),
        ("unpacked/set-a/101.txt", b"00:00,HR,72\n", "Record 101.txt"),
        ("unpacked/Outcomes-b.txt", b"RecordID,In-hospital_death\n200,1\n", "no outcome of 0 or 1 for record 201"),
        ("unpacked/Outcomes-b.txt", b"<html>", "not a table with columns"),
        ("published/set-b.tar.gz", b"\x1f\x8b\x08", "damaged"),
    ],
)
def test_a_damaged_file_is_named(published, tmp_path, file, content, message):
    (tmp_path / file).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        wx.datasets.physionet2012(tmp_path / file.split("/")[0])


def test_real_stays_match_their_raw_rows(real_data):
    root = real_data("physionet2012")
    data = wx.datasets.physionet2012(root, test="c")
    assert [(len(part), part.y.sum()) for part in (data.train, data.test)] == [(4000, 554), (4000, 585)]
    assert_allclose(data.train.x.mean((0, 1), np.float64), 0, atol=1e-4)
    assert np.nanmin(data.test.raw) >= 0
    static = data.extras(data.test)
    assert_array_equal(static["age"], data.test.raw[:, -1, data.feature_names.index("Age")])
    unit_features = [data.feature_names.index(data.categories["unit"][code]) for code in static["unit"]]
    assert (data.test.raw[range(4000), -1, unit_features] == 1).all()

    path = physionet.PHYSIONET.find(root, "set-c.tar.gz", "set-c")
    texts = dict(physionet._texts(path))
    for s in range(0, 4000, 100):
        rows = [line.split(",") for line in texts[f"{data.test.ids[s]}.txt"].decode().split()[1:]]
        for name, combine in [("GCS", np.mean), ("Urine", np.sum), ("Creatinine", np.mean), ("Age", np.mean)]:
            value, expected = np.nan, []
            for hour in range(48):
                seen = [float(v) for t, p, v in rows if p == name and min(int(t[:2]), 47) == hour]
                value = combine(seen) if seen else value
                expected.append(value)
            assert_allclose(data.test.raw[s, :, data.feature_names.index(name)], expected, rtol=1e-6)
