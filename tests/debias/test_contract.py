"""What every method must do, on a plain model and on an OccamNet."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import occamnets
from occamnets import debias
from tests.helpers import CLASSES, LAYERS, HostReads, images, tiny_occamnet, tiny_resnet

BATCH = images(8, 32)
TARGET = torch.tensor([0, 0, 0, 1, 1, 1, 2, 2])
GROUPS = torch.tensor([0, 1, 0, 0, 3, 1, 0, 0])
COUNTS = [50, 20, 0, 5, 7]  # one group is empty, and one is in no batch
METHODS = {
    "sd": lambda model, **options: debias.SpectralDecoupling([0.1, 0.01, 0, 0.01], **options),
    "upweight": lambda model, **options: debias.Upweighting(COUNTS, **options),
    "gdro": lambda model, **options: debias.GroupDRO(COUNTS, step_size=0.5, **options),
    "pgi": lambda model, **options: debias.PGI(model, 3, **options),
}
MODELS = {
    "plain": tiny_resnet,
    "occamnet": tiny_occamnet,
    "kept head": lambda: occamnets.wrap(tiny_resnet(), LAYERS, keep_head=True, example_input=BATCH),
}


@pytest.fixture(params=METHODS.values(), ids=METHODS)
def build(request):
    return request.param


@pytest.fixture(params=MODELS.values(), ids=MODELS)
def model(request):
    return request.param()


def step(model, method, rows=slice(None), target=TARGET, groups=GROUPS):
    model.zero_grad()
    loss = method(model(BATCH[rows]), target[rows], groups[rows])
    loss.backward()
    return loss.detach()


def test_one_backward_reaches_every_parameter_and_the_terms_sum_to_the_loss(model, build):
    method = build(model)
    for target in (TARGET, 0.9 * F.one_hot(TARGET, CLASSES) + 0.02):
        with torch.autocast("cpu"):
            output = model(BATCH)
        method(output, target, GROUPS).backward()
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    terms = method.eval().terms(model(BATCH), TARGET, GROUPS)
    assert list(terms) == ["output", "cam", "gate", "penalty"]
    assert_close(sum(terms.values()), method(model(BATCH), TARGET, GROUPS.tolist()))
    assert list(method.parameters()) == []


def test_state_resumes_and_validation_leaves_it_alone(model, build):
    method = build(model)
    step(model, method)
    torch.save(method.state_dict(), saved := io.BytesIO())
    twin = copy.deepcopy(pickle.loads(pickle.dumps(model)))
    resumed = build(twin)
    resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))

    with torch.no_grad():
        logits = model.eval()(BATCH)
        assert_close(method(logits, TARGET), F.cross_entropy(logits, TARGET))
        method(model.train()(BATCH), TARGET, GROUPS)
    step(model, method.eval())
    method.train()
    for _ in range(2):
        assert_close(step(twin, resumed), step(model, method))


def test_one_group_one_row_and_no_counted_row(model, build):
    method = build(model)
    assert step(model, method, groups=torch.zeros_like(GROUPS)) > 0
    assert method(model(images(1, 64)), TARGET[:1], GROUPS[:1]) > 0
    assert step(model, method, target=torch.full_like(TARGET, -100)) == 0
    assert all(not parameter.grad.any() for parameter in model.parameters())
    assert step(model, method, rows=slice(0)) == 0
    assert step(model, method).isfinite()


def test_ignored_rows_count_for_nothing(build):
    model = tiny_resnet().eval()
    first, second = (build(model, loss=occamnets.OccamLoss(ignore_index=2)) for _ in range(2))
    for _ in range(3):
        assert_close(step(model, first), step(model, second, rows=slice(6)))


def test_no_step_reads_from_the_device(build):
    model = tiny_occamnet().to("meta")
    method, (batch, target, groups) = build(model), (x.to("meta") for x in (BATCH, TARGET, GROUPS))
    with HostReads() as reads:
        method(model(batch), target, groups).backward()
    assert reads.operators == []


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (None, "needs each sample's group"),
        (GROUPS[:7], "must be 8 integers"),
        (GROUPS.float(), "must be 8 integers"),
        (GROUPS - 1, "group -1 is unknown"),
    ],
)
def test_bad_groups(build, groups, message):
    model = tiny_resnet()
    with pytest.raises(ValueError, match=message):
        build(model)(model(BATCH), TARGET, groups)


def train_on_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    results = {}
    for name, build in METHODS.items():
        for kind in ("plain", "occamnet"):
            torch.manual_seed(0)
            model = MODELS[kind]().train(kind == "occamnet")
            method, parallel = build(model), DistributedDataParallel(model)
            for _ in range(3):
                step(parallel, method, rows=slice(0, 5) if rank else slice(5, 8))
            results[name, kind] = method.state_dict(), [p.grad for p in model.parameters()]
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_ranks_agree_and_group_dro_sees_their_batches_as_one(tmp_path):
    torch.multiprocessing.spawn(train_on_rank, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close(first, second, rtol=0, atol=0)
    torch.manual_seed(0)
    model = tiny_resnet().eval()
    method = METHODS["gdro"](model)
    for _ in range(3):
        step(model, method)
    assert_close(
        first["gdro", "plain"], (method.state_dict(), [p.grad for p in model.parameters()])
    )


@pytest.mark.parametrize("name", ["gdro", "pgi"])
def test_batches_of_one_group_are_said_to_be_plain_training(name):
    model = torch.nn.Linear(3, CLASSES)

    def train(groups):
        method = METHODS[name](model)
        for step in range(25):
            method(model(torch.randn(8, 3)), TARGET, groups(step)).backward()

    with pytest.warns(UserWarning, match="has been plain training. Shuffle") as said:
        train(lambda step: torch.full((8,), step % 2))
    assert len(said) == 1
    train(lambda step: GROUPS * (step == 12))  # any warning would be an error
