from occamnets.cli import common
from occamnets.jobs import evaluate as job
from occamnets.jobs.opening import open_run
from occamnets.training.devices import default_workers


@common.reads_data
def evaluate(
    run_folder: common.ModelFolder,
    data: common.Data,
    split: common.Split = None,
    anomalies: common.Anomalies = None,
    train_data: common.TrainData = None,
    batch_size: common.BatchSize = 64,
    workers: common.Workers = default_workers(),
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Score a run on labelled images: overall, and by exit, class, group and factor."""
    run = open_run(run_folder, device)
    training = common.read_like(data, train_data)
    scored = job.evaluate(run, data, split, anomalies, batch_size, workers, training)
    if scored.split in ("all", "train"):
        common.note("Any of these images that the run was trained on will flatter the scores.")
    lines = [f"Split: {scored.split}", str(scored.evaluation)]
    if scored.majority_note:
        lines += ["", scored.majority_note]
    common.show(scored.to_dict(), "\n".join(lines), as_json)
