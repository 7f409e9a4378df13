"""Conformance suites for runners, sources and providers. They need no test framework."""

from raycluster_sdk.testing.provider_suite import check_provider
from raycluster_sdk.testing.report import Report
from raycluster_sdk.testing.runner_suite import check_runner
from raycluster_sdk.testing.scripts import SCRIPTS, script_fake
from raycluster_sdk.testing.source_suite import check_source

__all__ = [
    "SCRIPTS",
    "Report",
    "check_provider",
    "check_runner",
    "check_source",
    "script_fake",
]
