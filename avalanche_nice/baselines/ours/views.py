"""Random views for x-DER's contrastive term: a whole batch at a time, each image with its own draw."""

from collections.abc import Sequence

from torch import Tensor
from torchvision.transforms import v2

from avalanche_nice.training.augmentation.batched import batched
from avalanche_nice.training.augmentation.pipeline import Augmentation


def random_crops(x: Tensor) -> Tensor:
    """20% to 100% of each image, with its proportions changed by up to 4:3, resized back.

    Anything but a batch of float images, (samples, channels, height, width), comes back as it is.
    """
    if x.ndim != 4 or not x.is_floating_point():
        return x
    return batched(v2.RandomResizedCrop(x.shape[2:], scale=(0.2, 1)))(x)


class ColourViews(Augmentation):
    """Mammoth's views for RGB images normalised by `mean` and `std`: flip, crop, colour jitter, greyscale."""

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        jitter = v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8)
        # As plain functions, the steps clip inputs beyond 0 and 1 instead of refusing them.
        super().__init__(["flip", random_crops, batched(jitter), batched(v2.RandomGrayscale(0.2))], mean, std)

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.shape[1] != 3:
            raise ValueError(
                f"ColourViews needs RGB images, not inputs of shape {tuple(x.shape[1:])}; leave `views` out."
            )
        return super().__call__(x)
