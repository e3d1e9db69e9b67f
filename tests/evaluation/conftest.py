"""Plots take a second for each report, so only the tests that ask for `plots` draw them."""

import pytest


@pytest.fixture
def plots():
    pytest.importorskip("matplotlib")


@pytest.fixture
def few_plots(request, monkeypatch):
    if "plots" not in request.fixturenames:
        monkeypatch.setattr("glmpatch.evaluation.benchmark.plots.draw", lambda results: [])
