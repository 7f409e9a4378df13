"""A Ray Train run that goes on from its last checkpoint: python train.py NAME STEPS WORKERS

It fits a line with numpy. TorchTrainer and the other trainers take the same arguments.
"""

import logging
import os
import sys
import tempfile
import time

import numpy as np
from ray import train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer


def fit_line(config):
    rank = train.get_context().get_world_rank()
    x = np.random.default_rng(rank).normal(size=1000)
    first, slope = 0, 0.0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder, np.load(f"{folder}/{rank}.npz") as saved:
            first, slope = int(saved["step"]) + 1, float(saved["slope"])
    logging.info("rank %d begins at step %d", rank, first)

    for step in range(first, config["steps"]):
        error = slope * x - 3 * x
        slope -= 0.05 * np.mean(error * x)
        time.sleep(1)  # stands in for real work
        with tempfile.TemporaryDirectory() as folder:
            np.savez(f"{folder}/{rank}.npz", step=step, slope=slope)
            metrics = {"step": step, "slope": float(slope)}
            train.report(metrics, checkpoint=train.Checkpoint.from_directory(folder))
        logging.info("rank %d saved step %d", rank, step)


if __name__ == "__main__":
    name, steps, workers = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    trainer = DataParallelTrainer(
        fit_line,
        train_loop_config={"steps": steps},
        scaling_config=train.ScalingConfig(num_workers=workers),
        run_config=train.RunConfig(
            name=name,
            storage_path=os.environ["RAY_SHARED_STORAGE"],
            failure_config=train.FailureConfig(max_failures=3),
            checkpoint_config=train.CheckpointConfig(num_to_keep=3),
        ),
    )
    print("finished:", trainer.fit().metrics)
