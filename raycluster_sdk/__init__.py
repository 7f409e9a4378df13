"""Plan and apply changes to Ray clusters on your own machines."""

from typing import TYPE_CHECKING

from raycluster_sdk.cluster.cluster import Cluster
from raycluster_sdk.cluster.commands import CommandResult
from raycluster_sdk.cluster.finding import FoundCluster, find_clusters
from raycluster_sdk.cluster.jobs import Job, JobResult
from raycluster_sdk.cluster.run_job import run_job
from raycluster_sdk.cluster.updater import Updater
from raycluster_sdk.config.model import (
    AuthConfig,
    ClusterConfig,
    DockerConfig,
    FileMount,
    FromEnv,
    HeadConfig,
    Hooks,
    Host,
    InlineFile,
    ProviderConfig,
    PythonEnv,
    RayConfig,
    ServeConfig,
    SuperviseConfig,
    UpdateConfig,
    WorkerGroup,
)
from raycluster_sdk.errors import (
    ApplyError,
    ClusterBusyError,
    CommandError,
    CommandTimeoutError,
    ConfigError,
    ConfigWarning,
    ConflictError,
    DeadlineError,
    DisruptionError,
    EngineError,
    FormatError,
    JobError,
    LockLostError,
    NotRunningError,
    ProviderError,
    RayApiError,
    RayClusterError,
    ServeError,
    StalePlanError,
    UnreachableError,
    VersionMismatchError,
)
from raycluster_sdk.events import Event
from raycluster_sdk.model.check import CheckReport, Finding
from raycluster_sdk.model.handover import HandoverPhase, HandoverSide, HandoverStatus
from raycluster_sdk.model.history import History, HistoryEntry
from raycluster_sdk.model.kept import Kept
from raycluster_sdk.model.plan import Action, ActionKind, Change, Plan
from raycluster_sdk.model.ray_api import JobStatus
from raycluster_sdk.model.result import ApplyResult
from raycluster_sdk.model.serve import Application, Deployment
from raycluster_sdk.model.status import ClusterStatus, NodeCondition, NodeStatus
from raycluster_sdk.model.steps import Step
from raycluster_sdk.providers import registry as _registry
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.runners.protocol import CommandRunner

if TYPE_CHECKING:
    from raycluster_sdk.fake.provider import FakeProvider
    from raycluster_sdk.providers.docker import DockerProvider
    from raycluster_sdk.providers.local import LocalProvider
    from raycluster_sdk.providers.pool.provider import PoolProvider
    from raycluster_sdk.providers.slurm.provider import SlurmProvider
else:

    def __getattr__(name: str) -> object:
        for kind, (_, provider) in _registry.BUILT_IN.items():
            if provider == name:
                return _registry.built_in(kind)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__version__ = "0.2.0"

__all__ = [
    "Action",
    "ActionKind",
    "Application",
    "ApplyError",
    "ApplyResult",
    "AuthConfig",
    "Change",
    "CheckReport",
    "Cluster",
    "ClusterBusyError",
    "ClusterConfig",
    "ClusterStatus",
    "CommandError",
    "CommandResult",
    "CommandRunner",
    "CommandTimeoutError",
    "ConfigError",
    "ConfigWarning",
    "ConflictError",
    "DeadlineError",
    "Deployment",
    "DisruptionError",
    "DockerConfig",
    "DockerProvider",
    "EngineError",
    "Event",
    "FakeProvider",
    "FileMount",
    "Finding",
    "FormatError",
    "FoundCluster",
    "FromEnv",
    "HandoverPhase",
    "HandoverSide",
    "HandoverStatus",
    "HeadConfig",
    "History",
    "HistoryEntry",
    "Hooks",
    "Host",
    "InlineFile",
    "Job",
    "JobError",
    "JobResult",
    "JobStatus",
    "Kept",
    "LocalProvider",
    "LockLostError",
    "NodeCondition",
    "NodeStatus",
    "NotRunningError",
    "Plan",
    "PoolProvider",
    "Provider",
    "ProviderConfig",
    "ProviderError",
    "PythonEnv",
    "RayApiError",
    "RayClusterError",
    "RayConfig",
    "ServeConfig",
    "ServeError",
    "SlurmProvider",
    "StalePlanError",
    "Step",
    "SuperviseConfig",
    "UnreachableError",
    "UpdateConfig",
    "Updater",
    "VersionMismatchError",
    "WorkerGroup",
    "find_clusters",
    "run_job",
]
