import json
import struct

from tests.support.jobs import ONE_RANK


def logged_rows(folder):
    """A LevelDB log: blocks of 32 KiB hold pieces of records, each after a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, at, pieces, records = path.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or the last piece
            records, pieces = [*records, Record.FromString(pieces)], b""
        at += -at % 32768 if -at % 32768 < 7 else 0
    items = (record.history.item for record in records if record.HasField("history"))
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in logged} for logged in items]


def test_every_row_reaches_wandb(ranks, tiny_job, monkeypatch, tmp_path):
    for name, value in (("MODE", "offline"), ("ERROR_REPORTING", "false"), ("CACHE_DIR", str(tmp_path))):
        monkeypatch.setenv(f"WANDB_{name}", value)
    job = tiny_job()
    job.train_on(ranks(1), ONE_RANK, "train.steps=2", "rollout.max_new_tokens=2", "wandb.project=tests")
    mirrored = [{key: row[key] for key in row if not key.startswith("_")} for row in logged_rows(job.run.logs)]
    assert mirrored == job.run.read_metrics() and len(mirrored) == 3
