"""The paper's narrowed backbones, which neither timm nor torchvision lists."""

from torch import Tensor, nn
from torchvision.models import EfficientNet, mobilenet_v3_large
from torchvision.models.efficientnet import MBConvConfig
from torchvision.models.resnet import BasicBlock

# Kernel, stride and max-pool of the first convolution.
_STEMS = {"imagenet": (7, 2, True), "light": (3, 2, True), "small_images": (3, 1, False)}
# Expansion, kernel, stride, channels in and out, and blocks, before scaling.
_EFFICIENTNET_STAGES = (
    (1, 3, 1, 32, 16, 1),
    (6, 3, 2, 16, 24, 2),
    (6, 5, 2, 24, 40, 2),
    (6, 3, 2, 40, 80, 3),
    (6, 5, 1, 80, 112, 3),
    (6, 5, 2, 112, 192, 4),
    (6, 3, 1, 192, 320, 1),
)


class NarrowResNet(nn.Module):
    """torchvision's ResNet-18, with a choice of width, depth and stem."""

    def __init__(
        self, num_classes: int = 1000, width: int = 48, blocks: int = 2, stem: str = "imagenet"
    ) -> None:
        super().__init__()
        kernel, stride, pool = _STEMS[stem]
        self.conv1 = nn.Conv2d(3, width, kernel, stride, padding=kernel // 2, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1) if pool else nn.Identity()
        self.layer1 = _layer(width, width, blocks)
        self.layer2 = _layer(width, 2 * width, blocks)
        self.layer3 = _layer(2 * width, 4 * width, blocks)
        self.layer4 = _layer(4 * width, 8 * width, blocks)
        self.fc = nn.Linear(8 * width, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, images: Tensor) -> Tensor:
        features = self.maxpool(self.relu(self.bn1(self.conv1(images))))
        features = self.layer4(self.layer3(self.layer2(self.layer1(features))))
        return self.fc(features.mean(dim=(2, 3)))


def _layer(in_channels: int, channels: int, blocks: int) -> nn.Sequential:
    if in_channels == channels:
        first = BasicBlock(channels, channels)
    else:
        shortcut = nn.Sequential(
            nn.Conv2d(in_channels, channels, 1, stride=2, bias=False), nn.BatchNorm2d(channels)
        )
        first = BasicBlock(in_channels, channels, stride=2, downsample=shortcut)
    return nn.Sequential(first, *(BasicBlock(channels, channels) for _ in range(blocks - 1)))


def narrow_efficientnet_b2() -> nn.Module:
    stages = [MBConvConfig(*row, width_mult=0.88, depth_mult=1.2) for row in _EFFICIENTNET_STAGES]
    return EfficientNet(stages, dropout=0.3)


def narrow_mobilenet_v3() -> nn.Module:
    return mobilenet_v3_large(width_mult=0.95)
