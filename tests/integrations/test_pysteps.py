import inspect

import numpy as np
import pytest

from openstl_llmdiff import InputError, Nowcaster
from openstl_llmdiff.integrations.pysteps import forecast
from openstl_llmdiff.methods.extrapolation.method import Extrapolation
from openstl_llmdiff.methods.rain.method import RainNowcast

pysteps = pytest.importorskip("pysteps")
RATES = {"unit": "mm/h", "transform": None, "accutime": 5, "zerovalue": 0, "threshold": 0.1}


def linear_z(rain, metadata):
    return pysteps.utils.dB_transform(*pysteps.utils.to_reflectivity(rain, metadata), inverse=True)


CONVERSIONS = {
    "mm/h": pysteps.utils.to_rainrate,
    "mm": pysteps.utils.to_raindepth,
    "dBZ": pysteps.utils.to_reflectivity,
    "dBZ of another relation": lambda *given: pysteps.utils.to_reflectivity(*given, zr_a=300, zr_b=1.4),
    "Z": linear_z,
    "dB": pysteps.utils.dB_transform,
    "sqrt": pysteps.utils.sqrt_transform,
    "log": pysteps.utils.boxcox_transform,
    "Box-Cox": lambda *given: pysteps.utils.boxcox_transform(*given, Lambda=0.5, zerovalue=-2),
}


@pytest.fixture
def rain():
    rates = np.random.default_rng(0).uniform(0.5, 5, (5, 32, 32))
    rates[:, :8] = 0
    return rates


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_it_takes_the_call_of_steps_and_pysteps_takes_the_result(rain, make_model):
    from matplotlib import pyplot

    precip, metadata = pysteps.utils.dB_transform(rain, RATES, threshold=0.1, zerovalue=-15)
    call = precip, np.zeros((2, 32, 32)), [0, 1, 1.5], 3, 3
    options = {"precip_thr": -10, "kmperpixel": 2, "timestep": 10, "noise_method": "nonparametric", "seed": 1}
    theirs = pysteps.nowcasts.get_method("steps")(*call, **options)
    model = Nowcaster(make_model(scale={"quantity": "rain_rate", "minutes": 10, "pixel_km": 2}))
    ours = forecast(*call, **options, model=model, metadata=metadata)
    assert ours.shape == theirs.shape and ours.min() == theirs.min() == -15
    assert ours.dtype == theirs.dtype
    rates, _ = pysteps.utils.dB_transform(ours, metadata, inverse=True)
    assert 0 < pysteps.verification.probscores.CRPS(rates[:, 0], rain[-1]) < 80
    assert len(pysteps.visualization.plot_precip_field(rates[0, 0]).images) == 1
    pyplot.close("all")


def test_the_arguments_are_those_of_steps_and_any_other_is_an_error(rain):
    theirs = inspect.signature(pysteps.nowcasts.get_method("steps")).parameters
    ours = inspect.signature(forecast).parameters
    assert list(ours) == [*theirs, "metadata", "model"]
    assert all(ours[name].default == theirs[name].default for name in theirs)
    with pytest.raises(TypeError, match="sead"):
        forecast(rain, None, 4, sead=1, metadata=RATES)


@pytest.mark.parametrize("name", CONVERSIONS)
def test_the_result_has_the_inputs_units_grid_and_time_step(name, rain, tiled_doubling, grid_free_doubling):
    fine = rain.repeat(2, axis=1).repeat(2, axis=2)[:, :-1]
    fine[:, 20:22, :2] = np.nan
    precip, metadata = CONVERSIONS[name](fine, RATES)
    options = {"metadata": metadata, "kmperpixel": 1, "timestep": 5}
    for model in tiled_doubling, grid_free_doubling:
        ours = forecast(precip, None, [2, 4], 2, model=model, **options)
        assert ours.shape == (2, 2, 63, 64)
        rates, _ = pysteps.utils.to_rainrate(ours[1], metadata)
        np.testing.assert_allclose(rates[:, :62], np.multiply.outer([2, 4], fine[-1, :62]), rtol=1e-4)


def test_normal_quantiles_come_back_as_pysteps_inverts_them(rain, grid_free_doubling):
    rain[:, :20] = 0  # pysteps' inverse is right only where most pixels are dry
    rain[-1] /= 2
    precip, metadata = pysteps.utils.NQ_transform(rain, RATES)
    ours = forecast(
        precip, None, 1, 1, kmperpixel=2, timestep=10, metadata=metadata, model=grid_free_doubling
    )
    np.testing.assert_allclose(pysteps.utils.to_rainrate(ours[0, 0], metadata)[0], 2 * rain[-1], atol=0.02)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_result_keeps_the_dtype_and_the_order_of_rows(dtype, rain, grid_free_doubling):
    metadata = {**RATES, "yorigin": "lower"}
    options = {"kmperpixel": 2, "timestep": 10, "metadata": metadata, "model": grid_free_doubling}
    ours = forecast(rain.astype(dtype), None, 1, 1, **options)
    assert ours.dtype == dtype
    np.testing.assert_allclose(ours[0, 0], 2 * rain[-1], rtol=1e-6)
    np.testing.assert_allclose(grid_free_doubling.method.given["frames"][-1], rain[-1, ::-1], rtol=1e-6)


def test_between_a_tiled_models_steps_a_shower_moves_and_does_not_fade():
    y, x = np.mgrid[:48, :64]
    showers = [
        20 * np.exp(-((x - 10 - 5 * step) ** 2 + (y - 24) ** 2) / 18) for step in (0, 1, 2, 3, 3.4, 4.6)
    ]
    scale = {"quantity": "rain_rate", "minutes": 10, "pixel_km": 2}
    model = Nowcaster(Extrapolation({"observed": 4, "predicted": 2, "height": 16, "width": 16}, scale))
    options = {"kmperpixel": 2, "timestep": 10, "metadata": RATES, "model": model}
    np.testing.assert_allclose(
        forecast(showers[:4], None, [0.4, 1.6], 1, **options)[0], showers[4:], atol=1.5
    )


def test_lists_of_steps_callbacks_and_timing_work_as_in_steps(rain, grid_free_doubling):
    seen = []
    options = {"model": grid_free_doubling, "metadata": RATES, "kmperpixel": 2, "timestep": 10}
    ours, _, seconds = forecast(
        rain, None, [0, 0.5, 3], 1, callback=seen.append, measure_time=True, **options
    )
    np.testing.assert_allclose(ours[0], [2**0.5 * rain[-1], 8 * rain[-1]], rtol=1e-4)
    np.testing.assert_array_equal(np.stack(seen, axis=1), ours)
    assert seconds > 0 and forecast(rain, None, 1, return_output=False, **options) is None
    with pytest.raises(InputError, match="negative values"):
        forecast(rain - 15, None, 1, **options)
    with pytest.raises(InputError, match="too few frames"):
        forecast(rain[:1], None, 1, **options)
    with pytest.raises(InputError, match="180 minutes ahead at most"):
        forecast(rain, None, [18.5], **options)


def test_the_default_model_is_rain_and_it_serves_three_frames_and_fractional_steps(
    drifting_rain, monkeypatch
):
    monkeypatch.setattr("openstl_llmdiff.integrations.pysteps.load", {"rain": Nowcaster(RainNowcast())}.get)
    *observed, later = drifting_rain([0, 10, 20, 35]).numpy()
    members = forecast(np.stack(observed), None, [1.5], 4, kmperpixel=2, timestep=10, seed=0, metadata=RATES)
    assert members.shape == (4, 1, *later.shape)
    # Even untrained, it carries the rain along.
    assert np.abs(members.mean((0, 1)) - later).mean() < 0.7 * np.abs(observed[-1] - later).mean()
