"""The types that the author of a runner, a source of machines or a wrapped driver needs."""

from raycluster_sdk.config.hosts import Login
from raycluster_sdk.model.lease import Forecast
from raycluster_sdk.model.record import Record
from raycluster_sdk.model.requests import Sink
from raycluster_sdk.model.spec import NodeSpec, Settings
from raycluster_sdk.model.state import Node, NodeState
from raycluster_sdk.model.steps import Step
from raycluster_sdk.node.driver import NodeDriver
from raycluster_sdk.node.machine import Machine
from raycluster_sdk.node.steps import NodeStep, Reporter
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.providers.source import HostSource
from raycluster_sdk.providers.sourced import SourceProvider
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.runners.protocol import Address, CommandRunner

__all__ = [
    "Address",
    "CommandRunner",
    "Forecast",
    "HostSource",
    "Login",
    "Machine",
    "Node",
    "NodeDriver",
    "NodeSpec",
    "NodeState",
    "NodeStep",
    "ProcessRunner",
    "Provider",
    "Record",
    "Reporter",
    "Settings",
    "Sink",
    "SourceProvider",
    "Step",
]
