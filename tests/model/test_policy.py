"""The default loss opens an exit only as far as its training batches show to be harmless."""

import copy
import pickle
import warnings

import pytest
import timm
import torch
import torch.nn.functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import occamnets
from occamnets import OccamLoss
from occamnets._common.answers import choose_exits, margin_logit
from tests.helpers import (
    CLASSES,
    LAYERS,
    HostReads,
    images,
    labels,
    tinted,
    tiny_occamnet,
    tiny_resnet,
    train,
)
from tests.loss.outputs import output_of

SHUT = [2.0, 2.0]


def answers(rows, skills, memorised=False):
    """Logits of four exits for class 0. All find the same images hard, with their own luck."""
    logits = torch.randn(rows, 4, CLASSES)
    logits[..., 0] += torch.tensor(skills) * 2 * torch.rand(rows, 1) + 8 * memorised
    return logits


def enter(model, logits, target=None, shares=(1,) * CLASSES):
    """Without a `target`, the logits are for class 0, and are dealt to classes by `shares`."""
    if target is None:
        target = torch.tensor(shares).float().multinomial(len(logits), replacement=True)
        columns = (torch.arange(CLASSES) - target[:, None, None]) % CLASSES
        logits = logits.take_along_dim(columns, dim=2)
    output = output_of(logits.requires_grad_()[..., None, None].unbind(1), logits[..., 0])
    OccamLoss(cam_weight=0)(output._replace(learners={model: ()}), target)


def on_unseen(model, skills):
    """The points lost against the last exit, and the share that leaves early."""
    logits = answers(40_000, skills)
    exits, right = choose_exits(margin_logit(logits), model.thresholds), logits.argmax(2) == 0
    lost = right[:, -1].float().mean() - right.gather(1, exits[:, None]).float().mean()
    return 100 * float(lost), float((exits < 3).float().mean())


@pytest.mark.parametrize(("rows", "steps"), [(4, 1500), (64, 200), (512, 30)])
def test_weaker_exits_take_what_costs_under_a_point_at_any_batch_size(model, rows, steps):
    for _ in range(steps):
        enter(model, answers(rows, [1, 2.5, 4, 6]))
    lost, early = on_unseen(model, [1, 2.5, 4, 6])
    assert lost < 1
    assert early > 0.5


def test_a_long_run_on_memorised_images_opens_no_further(model):
    for _ in range(60):
        enter(model, answers(64, [1, 2.5, 4, 6]))
    before = on_unseen(model, [1, 2.5, 4, 6])
    for _ in range(400):
        enter(model, answers(64, [1, 2.5, 4, 6], memorised=True))
    lost, early = on_unseen(model, [1, 2.5, 4, 6])
    assert lost < 0.1
    assert early < before[1]


def test_with_no_honest_visit_the_exits_stay_shut(model):
    for _ in range(200):
        enter(model, answers(64, [1, 2.5, 4, 6], memorised=True))
    assert model.thresholds[1:3].tolist() == SHUT


def test_an_exit_that_guesses_stays_shut(model):
    for _ in range(100):
        enter(model, answers(64, [0, 0, 4, 6]))
    assert model.thresholds[1] == 2 > model.thresholds[2]
    assert model.summary().endswith(
        "exit 1 (layer2): it loses too much accuracy, even on the images that it is most confident "
        "of."
    )


@pytest.mark.parametrize(
    ("keep_head", "last_share", "is_open"),
    [(True, 0, False), (True, 0.02, False), (True, 0.5, True), (False, 0, True)],
)
def test_exits_stay_shut_for_a_class_that_the_model_may_know_and_training_hides(
    keep_head, last_share, is_open
):
    model = tiny_occamnet(keep_head=keep_head)
    for _ in range(80):
        enter(model, answers(64, [1, 2.5, 4, 6]), shares=(1, 1, 1, 1, last_share))
    assert (model.thresholds[2] < 1) == is_open
    assert ("seldom or never showed class 4," in model.summary()) != is_open


def test_calibration_opens_no_exit_for_a_class_that_neither_it_nor_training_showed():
    model, (batch, target) = tiny_occamnet(keep_head=True), tinted(200)
    enter(model, answers(64, [1, 1, 1, 1]), shares=(1, 1, 1, 1, 0))
    options = {"max_accuracy_drop": 0.9, "shallowest": True}
    with pytest.warns(UserWarning, match="seldom showed class 4, and these images never do"):
        occamnets.calibrate(model, [(batch[target < 4], target[target < 4])], **options)
    assert model.thresholds[1:3].tolist() == SHUT
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")  # so tiny a model may be slower with its exits
        occamnets.calibrate(model, [(batch, target)], **options)
    assert model.thresholds[1] < 1


def test_a_rare_class_with_many_images_is_judged_by_them(model):
    for _ in range(60):
        enter(model, answers(512, [1, 2.5, 4, 6]), shares=(1, 1, 1, 1, 0.15))
    assert model.thresholds[1] < 1


def test_exits_shut_again_when_training_moves_on_to_some_classes(model):
    for _ in range(80):
        enter(model, answers(64, [1, 2.5, 4, 6]))
    assert model.thresholds[2] < 1
    for _ in range(3):
        enter(model, answers(64, [1, 2.5, 4, 6], memorised=True), shares=(1, 1, 1, 0, 0))
    assert model.thresholds[1:3].tolist() == SHUT
    assert "recent batches lacked classes 3, 4." in model.summary()


def test_batches_that_are_sorted_by_class_never_open_an_exit(model):
    for step in range(100):
        enter(model, answers(32, [1, 2.5, 4, 6]), shares=torch.eye(CLASSES)[step % 5].tolist())
        assert model.thresholds[1:3].tolist() == SHUT
    assert "Shuffle" in model.summary()


def test_an_exit_does_not_trade_one_class_for_the_others(model):
    for _ in range(80):
        target, logits = torch.randint(CLASSES, (64,)), torch.randn(64, 4, CLASSES)
        early, last = target.clamp(max=3), target.where(torch.rand(64) < 0.7, (target + 1) % 5)
        logits += 9 * F.one_hot(torch.stack([early, early, early, last], dim=1), CLASSES)
        enter(model, logits, target)
    assert model.thresholds[1:3].tolist() == SHUT
    assert model.summary().endswith("too much accuracy in class 4.")


@pytest.mark.parametrize(("keep_head", "takes_all"), [(False, True), (True, False)])
def test_only_against_a_new_head_do_corrections_count(keep_head, takes_all):
    model = tiny_occamnet(keep_head=keep_head)
    for _ in range(100):
        enter(model, answers(64, [1, 3, 3, 2]))
    assert (on_unseen(model, [1, 3, 3, 2])[1] > 0.99) == takes_all


def test_mixed_labels_count_an_answer_by_its_share(model):
    logits = 5 * F.one_hot(torch.tensor([[0, 1, 2, 0]]), CLASSES).float()
    enter(model, logits, torch.tensor([[0.7, 0.3, 0, 0, 0]]))
    assert_close(model.exit_policy.lost.sum(dim=1), torch.tensor([0, 0.4, 0.7, 0]))


def test_ignored_and_overflowed_rows_are_not_entered(model):
    logits = answers(3, [1, 1, 1, 1])
    logits[1, 2, 0] = torch.nan
    enter(model, logits, torch.tensor([0, 0, -100]))
    assert model.exit_policy.recent[0].sum(dim=1).tolist() == [1] * 4
    assert all(buffer.isfinite().all() for buffer in model.exit_policy.buffers())


@pytest.fixture(scope="module")
def _trained():
    torch.manual_seed(0)
    return train(tiny_occamnet(), OccamLoss(), steps=80)


@pytest.fixture
def trained(_trained):
    return copy.deepcopy(_trained)


def test_the_two_lines_send_easy_images_out_early_and_right(trained):
    batch, truth = tinted(200)
    logits, exits, _ = occamnets.EarlyExit(trained)(batch)
    assert_close(logits, trained.eval()(batch), rtol=1e-3, atol=1e-3)
    assert (logits.argmax(1) == truth).float().mean() > 0.98
    assert (exits < 3).float().mean() > 0.5


def test_the_summary_gives_shares_and_costs_only_for_the_policys_own_thresholds(trained):
    rows = [line.split()[1:] for line in trained.summary().splitlines()[1:4]]
    metrics = trained.exit_metrics()
    assert (len(metrics), set(map(type, metrics.values()))) == (8, {float})
    assert [f"{metrics[f'exit_share/{row[0]}']:.0%}" for row in rows] == [row[2] for row in rows]
    assert 100 * metrics["exit_cost/layer2"] == pytest.approx(float(rows[0][3]), abs=0.05)
    assert metrics["exit_cost/layer4"] == 0
    assert [row[0] for row in rows] == ["layer2", "layer3", "layer4"]
    assert float(rows[0][1]) == pytest.approx(float(trained.thresholds[1]), abs=1e-3)
    assert sum(int(row[2].rstrip("%")) for row in rows) == pytest.approx(100, abs=1)
    assert float(rows[0][3]) + float(rows[1][3]) <= 0.8
    assert "points lost" in str(trained)
    trained.thresholds[1] = 0.1
    assert trained.summary().split("\n")[1].split() == ["1", "layer2", "0.100"]
    assert list(trained.exit_metrics()) == ["exit_threshold/layer2", "exit_threshold/layer3"]


def test_only_a_training_step_overwrites_thresholds(trained):
    trained.thresholds.fill_(0.25)
    criterion, batch = OccamLoss(), images()
    torch.optim.swa_utils.update_bn([batch], trained)
    with torch.no_grad():
        criterion(trained.train()(batch), labels())
    criterion(trained.eval().forward_exits(batch), labels()).backward()
    assert trained.thresholds.tolist() == [0.25] * 4
    criterion(trained.train()(batch), labels())
    assert 0.25 not in trained.thresholds[1:3]


def test_every_way_of_keeping_a_model_goes_on_alike(trained, tmp_path):
    with pytest.warns(UserWarning, match="backbone="):
        occamnets.save(trained, tmp_path)
    resumed = tiny_occamnet()
    resumed.load_state_dict(trained.state_dict())
    copies = [resumed, occamnets.load(tmp_path, tiny_resnet()), pickle.loads(pickle.dumps(trained))]
    for each in (trained, *copies):
        OccamLoss()(each.train()(images()), labels())
    for each in copies:
        assert_close(each.state_dict(), trained.state_dict())


def test_averaged_copies_route_safely(model):
    timms = timm.utils.ModelEmaV3(model, decay=0.7)
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7), use_buffers=True)
    skipping = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    updates = (timms.update, ema.update_parameters, skipping.update_parameters)
    train(model, OccamLoss(), steps=80, after_step=lambda: [each(model) for each in updates])
    batch, truth = tinted(200)
    for average in (timms, ema, skipping):
        logits, exits, _ = occamnets.EarlyExit(average.module)(batch)
        assert (logits.argmax(1) == truth).float().mean() > 0.98
        assert (exits < 3).float().mean() > 0.3


def averaged_with_timm(model):
    ema = timm.utils.ModelEmaV3(model, decay=0.9)
    return ema.module, ema.update


def averaged_with_torch(model):
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True).eval()
    return ema.module, ema.update_parameters


@pytest.mark.parametrize("averaged", [averaged_with_timm, averaged_with_torch])
def test_an_average_leaves_out_the_steps_at_which_an_exit_was_shut(model, averaged):
    average, update = averaged(model)
    update(model)
    for step in range(12):
        model.set_gates(
            torch.tensor([2 if step == 8 else 0.8, 0.6 if step > 9 else 2]), read_margin=True
        )
        update(model)
        if step % 3 == 0:
            average(images())  # reading them in between changes nothing
    resumed = tiny_occamnet()
    resumed.load_state_dict(average.state_dict())
    for each in (resumed.eval(), average):
        assert each.thresholds[1:3].tolist() == pytest.approx([0.8, 2], abs=1e-5)
    average.thresholds[1] = 0.9
    assert average.eval().thresholds[1] == pytest.approx(0.9)


def test_dropout_in_the_last_exit_does_not_flatter_the_others():
    original = tiny_resnet()
    original.fc = torch.nn.Sequential(torch.nn.Dropout(0.9), original.fc)
    model, (batch, _) = occamnets.wrap(original, LAYERS, example_input=images(1)), tinted(64)
    output = model(batch)
    clean = output.cam(3).mean(dim=(2, 3)).argmax(1)
    assert (output.exit_logits[:, 3].argmax(1) != clean).any()
    OccamLoss()(output, clean)
    assert model.exit_policy.mistakes[3] == 0


def test_a_cast_leaves_the_counts_exact(trained):
    before = copy.deepcopy(trained.exit_policy.state_dict())
    assert_close(trained.bfloat16().exit_policy.state_dict(), before, rtol=0, atol=0)


def test_a_step_reads_nothing_back(trained):
    output, target = trained.train()(images()), F.one_hot(labels(), CLASSES).float()
    criterion = OccamLoss()
    criterion(output, target)  # its first batch of soft labels is checked on the host
    with HostReads() as reads:
        criterion(output, target).backward()
    assert reads.operators == []


@pytest.mark.parametrize("by_hand", [False, True])
def test_new_classifiers_shut_the_exits(trained, by_hand):
    if by_hand:
        for head in trained.exits:
            head.classifier = torch.nn.Linear(head.classifier.in_features, 3)
        trained(images())
    else:
        trained.reset_classifier(3)
    assert trained.thresholds[1:3].tolist() == SHUT
    assert not any(buffer.any() for buffer in trained.exit_policy.buffers())


def test_a_checkpoint_for_other_classes_loads_without_its_classifiers(trained):
    model = tiny_occamnet(num_classes=3)
    state = {key: value for key, value in trained.state_dict().items() if "classifier" not in key}
    model.load_state_dict(state, strict=False)
    OccamLoss()(model(images()), labels() % 3)
    assert model.thresholds[1:3].tolist() == SHUT


@pytest.mark.parametrize(("options", "index"), [({"tau_0": 0.5}, None), ({}, range(8))])
def test_learned_gates_take_over_at_one_half(trained, options, index):
    for _ in range(2):
        trained.zero_grad()
        OccamLoss(**options)(trained.train()(images()), labels(), index=index).backward()
    assert trained.thresholds[1:3].tolist() == [0.5, 0.5]
    assert trained.exits[1].gate[-1].bias.grad.any()


def test_from_scratch_with_a_shortcut_the_shallowest_exit_gets_the_whole_budget(model):
    for _ in range(40):
        logits = answers(512, [1, 1, 1, 1], memorised=True)
        wrong = torch.rand(512, 1) < torch.tensor([0.05, 0.036, 0.036, 0.03])
        enter(model, logits.roll(1, dims=2).where(wrong[..., None], logits))
    assert (choose_exits(margin_logit(logits), model.thresholds) == 1).float().mean() > 0.8
    assert model.thresholds[2] == 2


def test_exits_do_not_give_away_the_few_images_that_go_against_a_shortcut():
    def shortcut(rows):
        """The early exits are wrong, if less sure, on one image in 40. The last exit is right."""
        against, logits = torch.rand(rows) < 1 / 40, torch.zeros(rows, 4, CLASSES)
        logits[..., 0] = 4 * torch.rand(rows, 4) + 0.1
        logits[against, :3] = 0.5 * logits[against, :3].roll(1, dims=2)
        return logits, against

    model = occamnets.wrap(tiny_resnet(), LAYERS, keep_head=True, example_input=images(1, 32))
    for _ in range(150):
        enter(model, shortcut(64)[0])
    logits, against = shortcut(40_000)
    leaves = choose_exits(margin_logit(logits), model.thresholds) < 3
    assert leaves[against].float().mean() < 0.05
    assert leaves.float().mean() > 0.5
