"""Stored training curves as TensorBoard events."""

import io
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from urllib.parse import quote

from segrepro.errors import InputError
from segrepro.outputs import Outputs
from segrepro.reporting.profile.curves import Family
from segrepro.store.run_result import Stage

_FILE = "events.out.tfevents.segrepro"


def write_events(runs: Sequence[Family], out: Path) -> None:
    """A folder for each seed of each run, and within it one for each stage of a run that has several."""
    for run in runs:
        for seed in run.seeds:
            home = f"{quote(run.name, safe='@+').replace('.', '%2E')}/seed{seed.number}"
            for place, stage in enumerate(seed.stages, 1):
                folder = f"{home}/stage{place}" if len(seed.stages) > 1 else home
                Outputs(out).write({f"{folder}/{_FILE}": _events(stage)})


def _events(stage: Stage) -> bytes:
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError as error:
        raise InputError("--tensorboard needs TensorBoard: pip install 'segrepro[tensorboard]'.") from error

    # Wall time advances as the training clock did, so TensorBoard's relative axis shows training time.
    start = datetime.fromisoformat(stage.record.finished).timestamp() - stage.training.train_seconds
    file = io.BytesIO()
    writer = RecordWriter(file)
    writer.write(Event(wall_time=start, file_version="brain.Event:2").SerializeToString())
    for point in stage.training.curve:
        event = Event(wall_time=start + point.train_seconds, step=point.step)
        named = {f"losses/{name}": loss for name, loss in point.losses.items()}
        for tag, value in {"loss": point.loss, "held_out_score": point.score, **named}.items():
            if value is not None:
                event.summary.value.add(tag=tag, simple_value=value)
        writer.write(event.SerializeToString())
    return file.getvalue()
