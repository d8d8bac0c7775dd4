"""The report that `winordx.explain` returns."""

from winordx.report.report import Report

__all__ = ["Report"]
