import json
import re
import struct
import sys

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from hgr_lightning import run_experiment
from hgr_lightning.commands import dashboard
from hgr_lightning.reporting.tracking import is_online
from tests.helpers import Command, build_smoke_overrides, read_metrics

BLOCK, HEADER = 32768, 7


def read_records(path):
    """Parse a .wandb file: a header, then a LevelDB log whose chunks never cross a block boundary."""
    raw, position, pending = path.read_bytes(), HEADER, b""
    while position + HEADER <= len(raw):
        if (remaining := BLOCK - position % BLOCK) < HEADER:
            position += remaining
            continue
        _, length, kind = struct.unpack_from("<IHB", raw, position)
        pending += raw[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def read_offline_runs(output):
    runs = {}
    for path in output.glob("wandb/offline-run-*/*.wandb"):
        found = list(read_records(path))
        run = next(record.run for record in found if record.HasField("run"))
        items = [item for record in found for item in record.history.item]
        assert run.job_type not in runs
        runs[run.job_type] = (
            run,
            {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items},
        )
    return runs


def test_offline_runs_hold_every_metric_that_dashboard_names(data_directory, tmp_path, capsys):
    output = tmp_path / "out"
    for _ in range(2):
        run_experiment(*build_smoke_overrides(data_directory, output, "wandb.mode=offline"))
    runs = read_offline_runs(output)
    assert sorted(runs) == ["retrain", "rnet", "snet"] and capsys.readouterr().out.count("wandb sync") == 1
    assert not list(output.glob("wandb/*/files/media"))

    panels = [panel for section in dashboard.build_workspace("someone", "project").sections for panel in section.panels]
    named, settings, patterns = set(), set(), set()
    for panel in panels:
        axes = [column.metric for column in getattr(panel, "columns", [])] + list(getattr(panel, "metrics", []))
        for axis in (getattr(panel, "x", None), getattr(panel, "y", None)):
            axes += axis if isinstance(axis, list) else [axis] * (axis is not None)
        for axis in axes:
            (settings if type(axis).__name__ == "Config" else named).add(getattr(axis, "name", axis))
        patterns.add(getattr(panel, "metric_regex", None))
    assert len(named) > 10 and len(settings) == 4
    for phase, (run, logged) in runs.items():
        assert run.run_group == "lip_semi" and logged["val/miou"] == read_metrics(output)[phase]["miou"]
        assert named - logged.keys() == (set() if phase == "rnet" else set(dashboard.PSEUDO_LABELS))
        assert all(any(re.fullmatch(pattern, key) for key in logged) for pattern in patterns - {None})
        config = {item.key: json.loads(item.value_json) for item in run.config.update}
        for key in settings:
            group, _, name = key.partition(".")
            assert isinstance(config[group][name] if name else config[group], int | float)


def test_run_holds_no_host_name_system_statistics_or_paths(data_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_X_STATS_SAMPLING_INTERVAL", "0.1")
    wandb.teardown()
    run_experiment(*build_smoke_overrides(data_directory, tmp_path / "out", "wandb.mode=offline", "phase=snet"))
    (path,) = tmp_path.glob("out/wandb/offline-run-*/*.wandb")
    found = list(read_records(path))
    assert not any(record.HasField("stats") or record.run.host for record in found)
    assert not [record for record in found if tmp_path.name in str(record) or sys.executable in str(record)]


def test_malformed_key_falls_back_to_offline(data_directory, tmp_path, monkeypatch, capsys):
    wandb.teardown()
    monkeypatch.delenv("WANDB_MODE")
    isolated = {"WANDB_CONFIG_DIR": str(tmp_path), "WANDB_BASE_URL": "http://127.0.0.1:9", "WANDB_API_KEY": "bad key"}
    for name, value in isolated.items():
        monkeypatch.setenv(name, value)
    try:
        run_experiment(*build_smoke_overrides(data_directory, tmp_path / "out", "wandb.mode=auto", "phase=snet"))
    finally:
        wandb.teardown()
    assert "so it logs offline" in capsys.readouterr().out and list(read_offline_runs(tmp_path / "out")) == ["snet"]


def test_sweep_jobs_have_distinct_run_names_and_tags_and_print_no_tables(data_directory, tmp_path):
    overrides = ("wandb.mode=offline", "phase=snet", "wandb.tags=[baseline]", "seed=0,1")
    command = Command(
        "hgr_lightning.run",
        "-m",
        *build_smoke_overrides(data_directory, tmp_path / "out", *overrides),
        directory=tmp_path,
    )
    assert command.wait_for_exit() == 0 and len(command.text.splitlines()) < 30
    paths = sorted(tmp_path.glob("out/wandb/offline-run-*/*.wandb"))
    runs = [next(record.run for record in read_records(path) if record.HasField("run")) for path in paths]
    assert [re.fullmatch(r"snet .*seed=(\d)-\w+", run.display_name)[1] for run in runs] == ["0", "1"]
    assert all(list(run.tags) == ["baseline"] for run in runs)


def test_overlays_are_logged_when_enabled(data_directory, tmp_path):
    run_experiment(
        *build_smoke_overrides(
            data_directory, tmp_path / "out", "wandb.mode=offline", "wandb.overlays=true", "phase=snet"
        )
    )
    assert len(list((tmp_path / "out").glob("wandb/offline-run-*/files/media/images/*"))) == 3


@pytest.mark.parametrize(
    ("mode", "environment", "expected"),
    [
        ("auto", {}, False),
        ("auto", {"WANDB_API_KEY": "0" * 40}, True),
        ("auto", {"WANDB_API_KEY": "0" * 40, "WANDB_MODE": "offline"}, False),
        ("offline", {"WANDB_API_KEY": "0" * 40}, False),
    ],
)
def test_wandb_is_online_only_with_api_key(monkeypatch, tmp_path, mode, environment, expected):
    wandb.teardown()
    for name in ("WANDB_MODE", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    isolated = {"NETRC": str(tmp_path / "netrc"), "WANDB_CONFIG_DIR": str(tmp_path), "WANDB_ERROR_REPORTING": "false"}
    for name, value in (isolated | {"WANDB_BASE_URL": "http://127.0.0.1:9"} | environment).items():
        monkeypatch.setenv(name, value)
    try:
        assert is_online(mode) == expected
    finally:
        wandb.teardown()
