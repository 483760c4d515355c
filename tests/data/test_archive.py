import pickle

import h5py
import numpy as np
import pytest
import torch

from openstl_llmdiff import InputError
from openstl_llmdiff.data import ArchiveDataset, OpenSTLExportDataset
from openstl_llmdiff.data.pack import write_pack

SETTINGS = {
    "scale": {"quantity": "rain_rate", "minutes": 10, "pixel_km": 2},
    "val_from": "2020-07-01 14:00",
    "test_from": "2020-07-01 15:00",
    "observed": 3,
    "predicted": 2,
    "size": 16,
}


@pytest.fixture
def numbered(make_rain, tmp_path):
    """Frame n is code 100 + n, at 12:00 + 5n minutes. 12:15 is absent, and 13:55 is there twice."""
    rain = make_rain(frames=48, minutes=5, shape=(16, 36))
    rain.values[:] = np.exp((100 + np.arange(48) - 83.9) / 38.9)[:, None, None]
    rain.values[..., 18:] = np.nan
    (tmp_path / "radar").mkdir()
    rain[:24].drop_isel(time=3).to_netcdf(tmp_path / "radar" / "b.nc")
    rain[23:].to_netcdf(tmp_path / "radar" / "a.nc")
    return tmp_path / "radar"


@pytest.fixture
def config(tiny_config, numbered, tmp_path):
    data = {"_delete_": True, "type": "ArchiveDataset", "root": str(numbered), **SETTINGS}
    lines = [f"_base_ = {str(tiny_config)!r}", f"model = dict(scale={SETTINGS['scale']})"]
    lines += [f"{s}_dataloader = dict(dataset={data | {'split': s}})" for s in ("train", "val", "test")]
    (tmp_path / "own.py").write_text("\n".join(lines))
    return tmp_path / "own.py"


def frame_numbers(dataset):
    samples = (dataset[index] for index in range(len(dataset)))
    return [(torch.cat([s["observed"], s["target"]]).amin((1, 2, 3)) - 100).tolist() for s in samples]


def test_windows_are_regular_thinned_and_within_one_split(numbered):
    # Starts 1 and 3 need the absent frame, 15 the repeated one. Uncovered tiles are left out.
    starts = {"train": [0, 2, *range(4, 15)], "val": [24], "test": [36]}
    for split, firsts in starts.items():
        dataset = ArchiveDataset(numbered, split, crops=1, **SETTINGS)
        assert frame_numbers(dataset) == [list(range(first, first + 9, 2)) for first in firsts]


def test_training_crops_find_the_rain_and_follow_torchs_seed(make_rain, tmp_path):
    rain = make_rain(frames=24, shape=(64, 96)).fillna(0)
    rain.values[:] = 0
    rain.values[4:, 50, 70] = 5
    rain.to_netcdf(tmp_path / "rain.nc")
    dataset = ArchiveDataset(tmp_path / "rain.nc", "train", augment=True, crops=3, **SETTINGS)
    torch.manual_seed(0)
    samples = [dataset[index] for index in range(len(dataset))]
    assert all(sample["observed"][-1].max() == 147 for sample in samples)  # 83.9 + 38.9 ln 5
    assert len({sample["id"] for sample in samples}) > 20
    torch.manual_seed(0)
    assert torch.equal(pickle.loads(pickle.dumps(dataset))[0]["observed"], samples[0]["observed"])


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("name", ["turned.nc", "rain.zarr", "rain.npy", "packed.nc"])
def test_a_sample_of_a_large_grid_reads_only_its_own_pixels(name, make_rain, tmp_path, monkeypatch):
    monkeypatch.setattr("openstl_llmdiff.data.archive.LARGE_GRID", 1000)
    monkeypatch.setattr("openstl_llmdiff.data.pack.CHUNK_SIDE", 16)
    codes = np.random.default_rng(0).choice([0, 90, 150, 255], (10, 40, 50), p=[0.7, 0.1, 0.1, 0.1])
    rates = np.where(codes == 255, np.nan, (codes > 0) * np.exp((codes - 83.9) / 38.9))
    # Pixels of 1 km, with a row and a column that fill no block.
    fine = np.pad(rates.repeat(2, 1).repeat(2, 2), [(0, 0), (0, 1), (0, 1)])
    rain, path = make_rain(frames=10, km=1, shape=(81, 101)).copy(data=fine), tmp_path / name
    settings = SETTINGS | {"val_from": "2020-07-01 12:45", "test_from": "2020-07-01 12:50"}
    if name == "rain.zarr":
        rain.to_dataset().to_zarr(path, encoding={"rain": {"chunks": (1, 40, 50)}})
    elif name == "rain.npy":
        np.save(path, fine)
        settings["reading"] = {"units": "mm/h", "pixel_km": 1, "minutes": 10, "start": "2020-07-01 12:00"}
    else:
        rain[:, ::-1, ::-1].T.to_netcdf(tmp_path / "turned.nc")
    if name == "packed.nc":
        source = ArchiveDataset(tmp_path / "turned.nc", "train", **settings)
        write_pack(source.radar, source.conversion, path)

    train, test = (ArchiveDataset(path, split, **settings) for split in ("train", "test"))
    train[0]  # the first draw finds the window's rain
    rainy = np.argwhere((codes[:3] != 255).all(0) & (codes[2] > 0))
    torch.manual_seed(1)
    pixel = rainy[torch.randint(len(rainy), ())]
    corner = np.clip(pixel - [int(torch.randint(16, ())) for _ in "yx"], 0, [24, 34])
    torch.manual_seed(1)
    sizes = []

    def counted(read):
        return lambda *part: (values := read(*part), sizes.append(values.size))[0]

    for dataset, first, (top, left), row in (train, 0, corner, 3 * 50), (test, 5, (4, 17), 0):
        sizes.clear()
        dataset.radar.frames[:] = [
            frame._replace(stored=counted(frame.stored)) for frame in dataset.radar.frames
        ]
        sample = dataset[1]
        frames = torch.cat([sample["observed"], sample["target"]])[:, 0]
        np.testing.assert_array_equal(frames, codes[first : first + 5, top : top + 16, left : left + 16])
        assert sum(sizes) == (5 * 16 * 16 + row) * (1 if name == "packed.nc" else 4)


def test_loader_workers_read_what_the_parent_reads(numbered):
    dataset = ArchiveDataset(numbered, "train", crops=1, **SETTINGS)
    dataset[0]
    loader = torch.utils.data.DataLoader(dataset, num_workers=2)
    assert [int(batch["observed"].min()) - 100 for batch in loader] == [0, 2, *range(4, 15)]


def test_a_split_without_a_window_is_refused(numbered):
    with pytest.raises(InputError, match=r"no window of 5 frames, 10 minutes apart, in the val split"):
        ArchiveDataset(numbered, "val", **SETTINGS | {"test_from": "2020-07-01 14:30"})


def test_a_packed_archive_gives_the_same_samples_whatever_the_reading(
    config, numbered, llmdiff, refusal, tmp_path
):
    assert "is an input" in refusal("pack", config, "--out", numbered / "a.nc")
    (tmp_path / "other.nc").write_bytes((numbered / "a.nc").read_bytes())
    assert "is not replaced" in refusal("pack", config, "--out", tmp_path / "other.nc")
    llmdiff("pack", config, "--out", tmp_path / "packed.nc")
    plain = ArchiveDataset(numbered, "train", **SETTINGS)
    packed = ArchiveDataset(
        tmp_path / "packed.nc", "train", reading={"units": "dBZ", "pixel_km": 1}, **SETTINGS
    )
    assert len(packed) == len(plain)
    for index in 0, 100:
        torch.manual_seed(index)
        expected = plain[index]
        torch.manual_seed(index)
        assert torch.equal(packed[index]["target"], expected["target"])


def test_check_data_says_what_an_archive_holds_and_drops(config, llmdiff, refusal, capsys):
    llmdiff("check-data", config)
    out = capsys.readouterr().out
    assert "48 frames in 2 files, 5 minutes apart, from 2020-07-01 12:00 to 2020-07-01 15:55" in out
    assert "at 1 frame(s), as a frame is absent (first: 2020-07-01 12:05)" in out
    assert "as a time is repeated (first: 2020-07-01 13:15)" in out
    assert "train: 13 windows, 208 random crops" in out and "test: 1 window, 1 tile" in out
    assert "50.0% are covered" in out
    assert "codes 16 = 0.154, 74 = 0.775, 133 = 3.53, 160 = 7.07, 181 = 12.1, 219 = 32.2 mm/h" in out
    assert "give both the same" in refusal("check-data", config, "--cfg-options", "model.scale.minutes=5")


def test_check_data_counts_what_a_sevir_catalog_drops(tiny_config, storms, llmdiff, capsys, tmp_path):
    header, first, second, *rows = (storms / "CATALOG.csv").read_text().splitlines()
    (tmp_path / "CATALOG.csv").write_text("\n".join([header, first + ".5", second, second, *rows]))
    (tmp_path / "data").symlink_to(storms / "data")
    llmdiff("check-data", tiny_config, "--data-root", tmp_path)
    out = capsys.readouterr().out
    assert "train: 9 windows" in out and "test: 5 windows" in out
    assert "20 VIL rows: 1 with missing pixels, 2 with a repeated id" in out


def test_openstls_export_gives_its_codes_and_refuses_scaled_values(tmp_path):
    codes = np.random.default_rng(0).integers(0, 256, (10, 6, 8, 25)).astype(np.float32)
    for name, values in ("training", codes), ("testing", codes / 255):
        with h5py.File(tmp_path / f"vil_{name}.h5", "w") as file:
            file["IN"], file["OUT"] = values[..., :13], values[..., 13:]
    val = OpenSTLExportDataset(tmp_path, "val", observed=4, predicted=2)
    assert (len(OpenSTLExportDataset(tmp_path, "train")), len(val)) == (8, 2)
    frames = torch.cat([val[1]["observed"], val[1]["target"]])
    np.testing.assert_array_equal(frames[:, 0], np.moveaxis(codes[9, ..., 9:15], -1, 0))
    with pytest.raises(InputError, match="not whole codes"):
        OpenSTLExportDataset(tmp_path, "test")[0]
