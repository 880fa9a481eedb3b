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
    batch_size: common.BatchSize = 64,
    workers: common.Workers = default_workers(),
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Score a run on labelled images: overall, and by exit, class, group and factor."""
    run = open_run(run_folder, device)
    scored = job.evaluate(run, data, split, anomalies, batch_size, workers)
    if scored.split in ("all", "train"):
        common.note("Any of these images that the run was trained on will flatter the scores.")
    lines = [f"Split: {scored.split}", str(scored.evaluation)]
    if scored.majority_from:
        lines += [
            "",
            f"A majority is a class's commonest value in the {scored.majority_from} split.",
        ]
    common.show(scored.to_dict(), "\n".join(lines), as_json)
