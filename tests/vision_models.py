import torch
from support import randn
from torch import nn


def images(n=37, side=4):
    return randn(n, 2, side, side), torch.randint(3, (n,))


def cnn(norm=nn.BatchNorm2d, **options):
    body = [
        nn.Conv2d(2, 4, 3, padding=1, bias=False),
        norm(4, **options),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 4, 1, bias=False),
        norm(4, **options),
    ]
    head = [nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(4), nn.Linear(4, 3)]
    return nn.Sequential(*body, *head).double()
