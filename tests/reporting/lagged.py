"""A model without weights and a tiny dataset, whose scores can be worked out by hand."""

import torch

from openstl_llmdiff.cli import main
from openstl_llmdiff.evaluation import score
from openstl_llmdiff.methods import Method

IDS = ["fmi-a:0", "fmi-a:1", "fmi-b:0", "mrms-a:0", "mrms-b:0", "mrms-c:0"]
FRAMES = torch.randint(230, (6, 4, 1, 16, 16), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)

CONFIG = """
model = dict(
    type="Lagged",
    shape=dict(observed=2, predicted=2, height=16, width=16),
    scale=dict(quantity="rain_rate", minutes=10, pixel_km=2),
    lags=2,
)
test_dataloader = dict(batch_size=4, dataset=dict(type="Noise", subset=None, gain=1))
val_dataloader = dict(batch_size=4, dataset=dict(type="Noise", subset=2))
test_cfg = dict()
test_evaluator = [dict(type="VerificationMetric")]
"""


class Lagged(Method):
    """Has no weights. Its members are the last `lags` observed frames, however many are asked for."""

    stochastic = True

    def __init__(self, shape, scale, lags):
        super().__init__(shape, scale, "auto", "auto")
        self.lags = lags

    def loss(self, observed, target, valid):
        raise AssertionError("a test must not train")

    def predict(self, observed, ids, sampling):
        return {"forecast": observed[:, -self.lags :, None].expand(-1, -1, 2, -1, -1, -1)}


class Noise(list):
    def __init__(self, subset, gain=1):
        pairs = list(zip(IDS, (FRAMES * gain).byte(), strict=True))[:subset]
        super().__init__({"id": name, "observed": x[:2], "target": x[2:]} for name, x in pairs)


def llmdiff(*arguments):
    main([str(argument) for argument in arguments])


def by_hand(rows, lags, **options):
    members = FRAMES[rows, 2 - lags : 2, None, 0].expand(-1, -1, 2, -1, -1)
    return score(members, FRAMES[rows, 2:, 0], **options)
