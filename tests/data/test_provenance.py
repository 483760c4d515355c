import numpy as np

from openstl_llmdiff.data.provenance import fingerprint_of, overlap


def test_a_mixture_overlaps_each_of_its_radars():
    def record(place):
        return {"fingerprint": place, "place": place, "period": ["2024-06-01T00:00", "2024-06-02T00:00"]}

    mixture = record("45.0 N, 9.0 E; 52.0 N, 5.0 E")
    assert overlap(mixture, record("52.0 N, 5.0 E")) and overlap(record("45.0 N, 9.0 E"), mixture)
    assert not overlap(mixture, record("60.0 N, 25.0 E"))


class Noise:
    reads = 0

    def __len__(self):
        return 3

    def __getitem__(self, index):
        self.reads += 1
        return {"observed": np.random.default_rng().random(2)}


def test_samples_that_cannot_be_repeated_do_not_change_a_fingerprint():
    assert fingerprint_of(Noise()) == fingerprint_of(Noise())


def test_one_of_our_datasets_is_read_once(monkeypatch):
    monkeypatch.setattr(Noise, "__module__", "openstl_llmdiff.data.noise")
    dataset = Noise()
    fingerprint_of(dataset)
    assert dataset.reads == 3
