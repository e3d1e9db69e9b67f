"""Plots take a second for each report, so only the tests that ask for `plots` draw them."""

import os

import pytest


@pytest.fixture(autouse=True)
def _no_wait_for_the_disk(monkeypatch):
    """Results are saved after every run, and no test here cuts the power."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def plots():
    pytest.importorskip("matplotlib")


@pytest.fixture
def few_plots(request, monkeypatch):
    if "plots" not in request.fixturenames:
        monkeypatch.setattr("glmpatch.evaluation.benchmark.plots.draw", lambda results: [])
