"""benchmarks/reproduce.py, on a few images."""

import json
import shutil
from dataclasses import replace

import pytest
import reproduce
import torch
from common import RESULTS
from paper import networks
from paper.experiment import SCALES, Experiment
from paper.results import markdown, read_runs, with_current_tables
from paper.tables import TABLES, Cell

from occamnets.data import biased_mnist
from occamnets.paper.demo import write_archive
from tests.helpers import images, labels, write_class_folders, write_coco_on_places

SMALL = SCALES["small"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Two epochs of a table, in a folder of that name. Gives the exit status and the runs."""
    recipes = {
        name: replace(recipe, schedule=replace(recipe.schedule, epochs=2), batch_size=8, size=32)
        for name, recipe in SMALL.recipes.items()
    }
    monkeypatch.setitem(SCALES, "small", replace(SMALL, recipes=recipes, seeds=1))

    def run(table, *options, folder="runs"):
        where = ["--work", tmp_path / folder, "--results", tmp_path / folder]
        status = reproduce.main(list(map(str, [table, "--scale", "small", *options, *where])))
        return status, read_runs(tmp_path / folder, SMALL)

    return run


@pytest.fixture
def archive(tmp_path):
    splits = {s: biased_mnist(None, s, size=32, count=30) for s in ("train", "val", "test")}
    write_archive(tmp_path / "digits", splits, SMALL.p_bias)
    return tmp_path / "digits"


def test_a_run_cut_into_pieces_equals_an_unbroken_one(run, archive, capsys, tmp_path):
    options = ["table_a9", "--archive", archive]
    assert run(*options, "--minutes", 0) == (reproduce.UNFINISHED, {})
    assert "1 of 1 runs are unfinished" in capsys.readouterr().out
    (progress,) = tmp_path.glob("runs/unfinished-*.json")
    assert len(json.loads(progress.read_bytes())["losses"]) == 1
    (status, pieces), (_, whole) = run(*options), run(*options, folder="whole")
    assert not progress.exists()
    ((first,),), ((second,),) = pieces.values(), whole.values()
    assert status == 0
    assert first | {"seconds": 0} == second | {"seconds": 0}
    leaving = 100 * first["scores"]["test"]["exit_rates"][1]
    assert f"| Exit 1, leaving | {leaving:.1f} (n=1) [59.8] |" in capsys.readouterr().out
    shutil.rmtree(tmp_path / "whole/small")  # its checkpoints, as if only the JSON had been kept
    assert run(*options, "--only-missing", "--minutes", 0, folder="whole") == (0, whole)

    recipes = SCALES["small"].recipes
    recipes["biased_mnist"] = replace(recipes["biased_mnist"], batch_size=4)
    with pytest.raises(ValueError, match="another --work"):
        run(*options)


def test_every_split_of_coco_on_places_is_scored(run, tmp_path, capsys):
    folder = write_coco_on_places(tmp_path)
    assert run("table5", "--coco-on-places", folder, "--methods", "pgi")[0] == 0
    rows = [row for row in capsys.readouterr().out.splitlines() if "PGI" in row]
    assert [row.count("(n=1)") for row in rows] == [4, 4]


def test_photos_get_their_groups_from_jtt(run, tmp_path, monkeypatch):
    for split in ("train", "test"):
        write_class_folders(tmp_path / "bar" / split, 5, ["red", "green"])
    monkeypatch.setattr(
        networks,
        "_pretrained",
        lambda e, classes, size: torch.nn.Sequential(
            torch.nn.Flatten(), torch.nn.Linear(3 * size**2, classes)
        ),
    )
    only = {"row": {"column": Cell(Experiment("bar", "resnet18", "gdro"), None)}}
    monkeypatch.setitem(TABLES, "table1", only)
    assert run("table1", "--bar", tmp_path / "bar")[0] == 0
    (checkpoint,) = tmp_path.glob("runs/small/*/seed0/checkpoint.pt")
    assert torch.load(checkpoint)["hard"].sum() == 2


def test_the_papers_comparison_comes_first_and_pretraining_before_bar(tmp_path):
    def planned(*sources):
        options = [part for name in sources for part in (f"--{name}", str(tmp_path))]
        jobs = reproduce.plan(reproduce.parse(["table1", "--scale", "paper", *options]))
        return [
            (job.experiment.data, job.experiment.network, job.experiment.method) for job in jobs
        ]

    digits, bar = planned("mnist"), planned("bar", "imagenet100")
    assert len(digits) == 2 * 5 * 5
    assert [job[1:] for job in digits[:2]] == [("resnet18", "erm"), ("occam_resnet18", "erm")]
    assert [data for data, *_ in bar[:4]] == ["imagenet100", "bar"] * 2
    assert len(bar) == len(digits) + 2


def test_the_headline_is_three_runs_less_those_on_record(tmp_path):
    def planned(*options):
        jobs = reproduce.plan(reproduce.parse(["headline", "--mnist", str(tmp_path), *options]))
        return [(job.experiment.network, job.experiment.ablation, job.seed) for job in jobs]

    assert planned("--scale", "small") == [
        ("resnet18", None, 0),
        ("occam_resnet18", None, 0),
        ("occam_resnet18", "no_cam", 0),
    ]
    assert planned("--scale", "small", "--only-missing") == []
    assert len(planned("--scale", "tiny", "--only-missing")) == 3


@pytest.mark.parametrize("cells", TABLES["table3"].values())
def test_each_ablation_changes_the_loss_as_it_says(cells):
    experiment = cells["Biased MNIST"].experiment
    model = networks.build_network(experiment, SMALL, 10, 64)
    output, target = model(images(6)), labels(6)
    terms = networks.build_loss(experiment, 0.5).terms(output, target)
    plain = sum(torch.nn.functional.cross_entropy(z, target) for z in output.exit_logits.unbind(1))
    assert terms["output"].isclose(plain) == (experiment.ablation in ("one_exit", "equal_weights"))
    assert (terms["cam"] == 0) == (experiment.ablation == "no_cam")
    assert len(model.exits) - 1 == (1 if experiment.ablation == "one_exit" else 3)


def test_a_cell_has_the_mean_spread_seeds_and_published_figure():
    experiment = Experiment("bar", "resnet18")
    runs = {experiment.name: [{"scores": {"test": {"accuracy": a}}} for a in (0.4, 0.5, 0.6)]}
    table = {
        "a": {"x": Cell(experiment, 51.3)},
        "b": {"x": Cell(replace(experiment, share=0.5), 1)},
    }
    assert markdown(table, SMALL, runs).splitlines()[2:] == [
        "| a | 50.0 ± 10.0 (n=3) [51.3] |",
        "| b | not run [1] |",
    ]


def test_the_docs_show_the_recorded_runs():
    page = reproduce.PAGE.read_text("utf-8")
    assert "(n=3)" in page
    assert with_current_tables(page, RESULTS) == page


def test_the_small_scale_takes_the_pgi_weights_that_validate_best():
    runs, tried = read_runs(RESULTS, SMALL), {}
    for cells in TABLES["pgi_weights"].values():
        for experiment, *_ in cells.values():
            accuracy = runs[experiment.name][0]["scores"]["val"]["accuracy"]
            tried.setdefault(replace(experiment, strength=None), {})[experiment.strength] = accuracy
    assert len(tried) == 2
    for experiment, scores in tried.items():
        assert SMALL.method(experiment).strength == max(scores, key=scores.get)
