"""A task on which size matters, and a model that solves it."""

import torch
from torch import nn

SIDE = 32
CHECKER = ((torch.arange(SIDE)[:, None] + torch.arange(SIDE)) % 2 * 2 - 1).float()


def patterns(count, seed=0, hard_share=0.25):
    """The class is a channel: a bright one if the image is easy, else one with a fine checker.

    Also returns which are hard. Halving the size wipes the checker out, and leaves a wrong tint.
    """
    generator = torch.Generator().manual_seed(seed)
    images = 0.02 * torch.randn(count, 3, SIDE, SIDE, generator=generator)
    labels = torch.randint(3, (count,), generator=generator)
    hard = torch.rand(count, generator=generator) < hard_share
    strength = 0.5 + torch.rand(count, 1, 1, generator=generator)
    images[torch.arange(count), labels] += strength * torch.where(hard[:, None, None], CHECKER, 1)
    images[torch.arange(count), (labels + 1) % 3] += 0.15 * hard[:, None, None]
    return images, labels, hard


class PatternNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 6, 2, bias=False), nn.BatchNorm2d(6)
        self.fc = nn.Linear(6, 3)
        filters = torch.tensor([[[1.0, 1], [1, 1]], [[1, -1], [-1, 1]]])
        self.conv.weight.data = torch.einsum("fhw,oi->foihw", filters, torch.eye(3)).flatten(0, 1)
        self.fc.weight.data, self.fc.bias.data = torch.eye(3).repeat(1, 2), torch.zeros(3)

    def forward(self, images):
        return self.fc(self.norm(self.conv(images)).relu().mean(dim=(2, 3)))


def colours(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(count, 3, 1, 1, generator=generator).repeat(1, 1, SIDE, SIDE)


def scenes(count, side=SIDE):
    """Smooth random pictures."""
    return nn.functional.interpolate(torch.rand(count, 3, 10, 10), side, mode="bicubic")


class Tinted(nn.Module):
    """Finds the brightest channel. A small image looks redder to it, which teaching can undo."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)
        self.fc.weight.data, self.fc.bias.data = 10 * torch.eye(3), torch.full((3,), 100.0)

    def forward(self, images):
        tint = images.new_tensor([0.4, 0, 0]) * (1 - images.shape[-1] / SIDE)
        return self.fc(images.mean(dim=(2, 3)) + tint).log_softmax(dim=1)


def batched(*tensors, size=32):
    return list(zip(*(tensor.split(size) for tensor in tensors), strict=True))
