"""Conformance suites for providers and runners. They need no particular test framework."""

from raycluster_sdk.testing.provider_suite import check_provider
from raycluster_sdk.testing.report import CheckResult, Report
from raycluster_sdk.testing.runner_suite import check_runner
from raycluster_sdk.testing.scripts import SCRIPTS, Script, script_fake

__all__ = [
    "SCRIPTS",
    "CheckResult",
    "Report",
    "Script",
    "check_provider",
    "check_runner",
    "script_fake",
]
