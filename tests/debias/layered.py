"""A network whose layers see known things, and images with a shortcut for it."""

import torch
import torch.nn.functional as F
from torch import nn

import occamnets
import occamnets.evaluation

CLASSES = 3


class Layered(nn.Module):
    """The cue is in channels 0 to 2, which every layer sees. The object is in the rest, as whether
    two rows of the image agree in sign, which no mean or deviation shows before `deep`."""

    def __init__(self, num_classes=CLASSES):
        super().__init__()
        self.first, self.second, self.third = (_passing() for _ in range(3))
        self.deep = nn.Sequential(nn.Conv2d(6, 6, 2, stride=2, bias=False), nn.ReLU())
        self.deep[0].weight.data = torch.eye(6)[..., None, None] * torch.tensor([[1, 0], [1, 0]])
        self.fc = nn.Linear(6, num_classes)

    def forward(self, x):
        return self.fc(self.deep(self.third(self.second(self.first(x)))).mean(dim=(2, 3)))


def _passing():
    layer = nn.Conv2d(6, 6, 1, bias=False)
    nn.init.dirac_(layer.weight)
    return layer


def photos(count, following, seed=0):
    """`(images, labels)` and the cues, of which that share is the label's."""
    draw = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % CLASSES
    others = (labels + torch.randint(1, CLASSES, (count,), generator=draw)) % CLASSES
    cues = labels.where(torch.rand(count, generator=draw) < following, others)
    agreeing = 0.5 + 0.2 * F.one_hot(labels) + 0.07 * torch.randn(count, 3, generator=draw)
    signs = torch.randn(count, 3, 16, 32, generator=draw).sign()
    agrees = torch.rand(count, 3, 16, 32, generator=draw) < agreeing[..., None, None]
    objects = torch.stack([signs, signs.where(agrees, -signs)], dim=3).flatten(2, 3)
    colours = 1 + F.one_hot(cues) + 0.1 * torch.randn(count, 3, generator=draw)
    colours = colours[..., None, None].expand(-1, -1, 32, 32)
    return (torch.cat([colours, objects], dim=1), labels), cues


(TRAINING, CUES), (SHIFTED, SHIFTED_CUES) = photos(600, 0.93), photos(300, 1 / 3, seed=1)
EXITS = ["first", "second", "third", "deep"]


def wrapped(**options):
    return occamnets.wrap(Layered(), EXITS, example_input=TRAINING[0][:1], **options)


def accuracy(model, batch=SHIFTED):
    return occamnets.evaluation.evaluate(model, [batch]).accuracy
