import torch
import torch.distributed as dist
from mmengine.model import MMDistributedDataParallel
from mmengine.optim import OptimWrapper

from openstl_llmdiff.methods.base import Method, masked_mse


class Fading(Method):
    def __init__(self):
        shape = {"observed": 1, "predicted": 1, "height": 2, "width": 2}
        super().__init__(shape, {"quantity": "vil", "minutes": 5, "pixel_km": 1}, "auto", "auto")
        self.factor = torch.nn.Parameter(torch.ones(()))

    def loss(self, observed, target, valid):
        return masked_mse(observed * self.factor, target, valid)

    def predict(self, observed, ids, sampling):
        return {"forecast": (observed * self.factor)[:, None]}


def test_mmengines_distributed_wrapper_trains_and_validates_a_method(tmp_path):
    frame = torch.full((1, 1, 2, 2), 51, dtype=torch.uint8)  # 0.2 of the scale
    batch = {"observed": [frame], "target": [0 * frame], "id": ["storm:0"], "extra": [None]}
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        wrapped = MMDistributedDataParallel(Fading())
        logged = wrapped.train_step(batch, OptimWrapper(torch.optim.SGD(wrapped.parameters(), lr=1)))
        (sample,) = wrapped.val_step(batch)
    finally:
        dist.destroy_process_group()
    # The loss is (0.2 f)², whose slope at f = 1 is 0.08.
    torch.testing.assert_close(logged["loss"], torch.tensor(0.04))
    torch.testing.assert_close(sample["forecast"], torch.full((1, 1, 1, 2, 2), 0.2 * 0.92))


def test_a_method_knows_its_device_without_storing_it():
    method = Fading().to("meta")
    assert method.device.type == "meta" and list(method.state_dict()) == ["factor"]
