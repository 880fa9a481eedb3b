"""`occamnets evaluate`: score a run on labelled image files."""

from occamnets._common.devices import default_workers
from occamnets._common.display import note
from occamnets.commands import common
from occamnets.evaluation.photos import with_hashes
from occamnets.evaluation.scoring import EvaluationSet
from occamnets.serve.routers import Cascade
from occamnets.sources.opening import open_model


def evaluate(
    run_folder: common.ModelFolder,
    data: common.Data,
    split: common.Split = None,
    anomalies: common.Anomalies = None,
    train_data: common.TrainData = None,
    batch_size: common.BatchSize = 64,
    workers: common.Workers = default_workers(),
    device: common.Device = None,
) -> common.Result:
    """Score a run on labelled images: overall, and by exit, class, group and factor.

    A cascade is set beside its original: in speed, accuracy, changed answers and each class.
    """
    training = common.read_like(data, train_data)
    run = with_hashes(open_model(run_folder, device), run_folder, training, data)
    images = EvaluationSet({run_folder: run}, data, split, training, batch_size, workers)
    answers, evaluation = images.score(run, anomalies)
    if images.split in ("all", "train") and (split or not run.data_fingerprint):
        note("Any of these images that the run was trained on will flatter the scores.")
    if isinstance(run.model, Cascade) and not evaluation.original:
        note(f"{run_folder} lacks its original. To compare with that, run speed-up again.")
    text = "\n\n".join(filter(None, [f"Split: {images.split}\n{evaluation}", images.majority_note]))
    return images.to_dict(answers, evaluation), text
