"""The steps that actions are made of."""

from __future__ import annotations

import enum


class Step(enum.StrEnum):
    """The names of steps, as plans, events and records have them.

    Attributes:
        EVICT: Stop a Ray, or remove a container, of someone else's that is in the node's place.
        INITIALIZE: Run the initialization commands.
        PULL: Fetch the image.
        BUILD: Build the Python environment, beside the one in use.
        DRAIN: Let the node's work end, and have Ray place no more there.
        PRE_STOP: Run the `pre_stop` hooks.
        STOP: Stop Ray.
        CONTAINER: Discard the node's container, if any, and start the wanted one, if any.
        RESUME: Start the node's stopped container.
        FILES: Make the mounts match their sources.
        SWITCH: Make the built Python environment the one in use.
        SETUP: Run the setup commands.
        COPY_FROM_HEAD: Fetch `cluster_synced_files`, just before a worker's start.
        START: Start Ray.
        SERVICES: Start, reload or remove the processes that run beside Ray.
        POST_START: Run the `post_start` hooks.
        SERVE: Deploy `serve.config`, and lead the front door to it.
        ON_READY: Run the `on_ready` hooks, on the head.
        REMOVE: Delete what the node has of the cluster.
        RETIRE: Delete one side of the node, and leave what it shares with the other.
        SAVE_FILES: Before a handover, save the mounted files that the new side will change.
        RESTORE_FILES: Put those back, for the old side.
        RESERVE_GPUS: Keep a new head's GPUs from all work while the old head runs, or free them.
        TRIAL: Try the setup in a throwaway container.
        HEALTH_CHECK: Run the `health_check` hooks, on the head.
        RELEASE: Give the node's machine back, or withdraw the request for one.
        ACQUIRE: Ask for a machine, and wait for it.
    """

    EVICT = "evict"
    INITIALIZE = "initialize"
    PULL = "pull"
    BUILD = "build"
    DRAIN = "drain"
    PRE_STOP = "pre_stop"
    STOP = "stop"
    CONTAINER = "container"
    RESUME = "resume"
    FILES = "files"
    SWITCH = "switch"
    SETUP = "setup"
    COPY_FROM_HEAD = "copy_from_head"
    START = "start"
    SERVICES = "services"
    POST_START = "post_start"
    SERVE = "serve"
    ON_READY = "on_ready"
    REMOVE = "remove"
    RETIRE = "retire"
    SAVE_FILES = "save_files"
    RESTORE_FILES = "restore_files"
    RESERVE_GPUS = "reserve_gpus"
    TRIAL = "trial"
    HEALTH_CHECK = "health_check"
    RELEASE = "release"
    ACQUIRE = "acquire"


# Steps that run a list of the user's commands, and the setting that holds the list.
COMMAND_SETTINGS = {
    Step.INITIALIZE: "initialization_commands",
    Step.SETUP: "setup_commands",
    Step.POST_START: "post_start",
    Step.ON_READY: "on_ready",
    Step.PRE_STOP: "pre_stop",
}
