"""Make an `OccamOutput` from given class maps."""

import torch

from occamnets import OccamOutput


def output_of(cams, gate_logits):
    classes = cams[0].shape[1]
    exit_logits = torch.stack([cam.mean((2, 3)) for cam in cams], dim=1)
    weights = (torch.eye(classes)[None],) * len(cams)
    biases = (torch.zeros(1, classes),) * len(cams)
    return OccamOutput(exit_logits[:, -1], exit_logits, gate_logits, tuple(cams), weights, biases)


def random_output(rows, classes=3, exits=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    cams = [3 * torch.randn(rows, classes, 4 - j % 2, 2, generator=generator) for j in range(exits)]
    gates = torch.randn(rows, exits, generator=generator)
    return output_of([cam.requires_grad_() for cam in cams], gates.requires_grad_())


def rows_of(output, rows):
    return output_of([cam[rows] for cam in output.features], output.gate_logits[rows])


def gate_targets(criterion, predictions, target, index):
    """What the gates are taught when each exit gives these `(B, E)` classes."""
    one_hot = torch.nn.functional.one_hot(torch.tensor(predictions), 2).float()
    gates = torch.zeros(one_hot.shape[:2], requires_grad=True)
    output = output_of(one_hot[..., None, None].unbind(1), gates)
    criterion(output, torch.tensor(target), index=index).backward()
    return (gates.grad < 0).long().tolist()
