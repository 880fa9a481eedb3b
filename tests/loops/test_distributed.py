import copy

import torch
import torch.distributed as dist
from torch.distributed.algorithms import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from occamnets import OccamLoss
from tests.helpers import images, labels, tinted, tiny_occamnet

SAMPLES = 23  # odd, so that the sampler repeats one


class ModelWithLoss(torch.nn.Module):
    """As Lightning holds them, so that DDP also sees the record's growing buffers."""

    def __init__(self, criterion):
        super().__init__()
        self.model, self.criterion = tiny_occamnet(), criterion

    def forward(self, x, y, index):
        return self.criterion(self.model(x), y, index=index)


def with_the_default_loss(rank):
    """Gradients are accumulated, so DDP does not pass the buffers round at every step."""
    model, criterion = DistributedDataParallel(tiny_occamnet()), OccamLoss()
    compiled = torch.compile(model, backend="eager")
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(30):
        (first, target), (second, other) = tinted(16), tinted(16)
        with model.no_sync():
            criterion(model(first), target).backward()
        criterion((model if step else compiled)(second), other).backward()
        optimizer.step()
        optimizer.zero_grad()
    shared = model.module.exit_policy.state_dict() | {"change": model.module.thresholds - 2}
    shared = copy.deepcopy(shared)
    with Join([model]):  # in which one rank has more batches, and must not wait for the other
        for _ in range(1 + rank):
            criterion(model(first), target).backward()
    return shared


def sharded(rank):
    """With FSDP, old and new. Each rank has other images, and the exit policy counts them all."""
    in_16_bits = MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)
    first, second, results = tiny_occamnet(), tiny_occamnet(), []
    for model, wrapped in (
        (first, fully_shard(first, mesh=init_device_mesh("cpu", (2,)))),
        (second, FSDP(second, device_id=torch.device("cpu"), mixed_precision=in_16_bits)),
    ):
        for step in range(3):
            OccamLoss()(wrapped(images(seed=2 * step + rank)), labels(seed=rank)).backward()
        results.append(copy.deepcopy(dict(model.exit_policy.named_buffers())))
    return results


def train_on_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    dataset = TensorDataset(images(SAMPLES), labels(SAMPLES), torch.arange(SAMPLES))
    results = {}
    for variant in ("no index", "index", "loss inside"):
        torch.manual_seed(rank)
        criterion, inside = OccamLoss(tau_0=0.1), variant == "loss inside"
        model = DistributedDataParallel(ModelWithLoss(criterion) if inside else tiny_occamnet())
        before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        optimizer, sampler = torch.optim.Adam(model.parameters(), 0.01), DistributedSampler(dataset)
        for epoch in range(3):
            sampler.set_epoch(epoch)
            for x, y, index in DataLoader(dataset, 5, sampler=sampler):
                optimizer.zero_grad()
                index = None if variant == "no index" else index
                (model(x, y, index) if inside else criterion(model(x), y, index=index)).backward()
                optimizer.step()
        change = torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before
        results[variant] = {"change": change, **criterion.state_dict()}
    results["default"] = with_the_default_loss(rank)
    results["sharded"] = sharded(rank)
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_ranks_keep_the_same_weights_and_share_the_record(tmp_path):
    torch.multiprocessing.spawn(train_on_rank, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close(first, second, rtol=0, atol=0)
    assert [each["classes.shown"].sum() for each in first.pop("sharded")] == [48, 48]
    assert all(result["change"].any() for result in first.values())
    assert torch.equal(first["index"]["record.classes"], labels(SAMPLES))
    assert_close(first["loss inside"], first["index"])
    assert len(first["no index"]["record.classes"]) == 0
