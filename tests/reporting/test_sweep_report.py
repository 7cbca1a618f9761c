import csv

import pytest

from hgr_lightning.evaluation.sweeps import SweepJob, aggregate_jobs
from hgr_lightning.reporting import charts
from hgr_lightning.reporting.sweep_report import report_sweep


def create_job(miou, **overrides):
    return SweepJob(overrides | {"name": "same"}, "results", {"snet_iou/hair": miou / 2, "snet_miou": miou})


@pytest.fixture
def figures(monkeypatch):
    saved = []
    monkeypatch.setattr(charts, "_save_figure", lambda figure, _: saved.append(figure))
    return saved


def test_jobs_are_grouped_over_seeds_with_mean_and_standard_deviation(tmp_path, capsys, figures):
    jobs = [create_job(miou, fraction="0.5", seed=str(seed)) for seed, miou in enumerate([10.0, 20.0, 30.0])]
    jobs += [
        create_job(50.0, fraction="1", seed="0"),
        SweepJob({"fraction": "1", "seed": "1", "name": "same"}, error="No."),
    ]
    report_sweep(aggregate_jobs(jobs), tmp_path)
    with (tmp_path / "sweep_summary.csv").open() as file:
        assert list(csv.reader(file)) == [
            ["fraction", "seeds", "snet_miou_mean", "snet_miou_std", "snet_iou/hair_mean", "snet_iou/hair_std"],
            ["0.5", "3", "20.0", "10.0", "10.0", "5.0"],
            ["1", "1", "50.0", "", "25.0", ""],
        ]
    assert "20.00 ± 10.00" in capsys.readouterr().out and "failed: No." in (tmp_path / "sweep.csv").read_text()
    (axes,) = figures[0].axes
    assert axes.get_xlabel() == "fraction" and axes.lines[0].get_ydata().tolist() == [20, 50]


def test_two_swept_keys_give_heat_map(tmp_path, figures):
    report_sweep(
        aggregate_jobs([create_job(10.0 * a + b, a=str(a), b=str(b)) for a in (1, 2) for b in (3, 4)]), tmp_path
    )
    (axes,) = figures[0].axes
    assert (axes.get_ylabel(), axes.get_xlabel()) == ("a", "b")
    assert axes.images[0].get_array().tolist() == [[13, 14], [23, 24]]
